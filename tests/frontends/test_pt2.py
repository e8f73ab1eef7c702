"""A .pt2 gives what PyTorch's own loader gives, and nothing in it is ever run."""

import io
import json
import os
import zipfile
from collections import namedtuple

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import fuser
from fuser.frontends.pt2 import load_exported

Pair = namedtuple("Pair", "first second")
pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")
# Python that makes the folder `ran`, written without quotes.
PAYLOAD = "exec(bytes({}))".format(list(b"import os; os.mkdir('ran')"))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleDict(
            {"a-1": torch.nn.Linear(4, 4), "b": torch.nn.Linear(4, 4)}
        )
        self.layers["b"].weight = self.layers["a-1"].weight
        self.register_buffer("shift", torch.randn(4), persistent=False)
        self.gain = torch.randn(4).bfloat16()

    def forward(self, x, mode, *, extra):
        y = self.layers["b"](self.layers["a-1"](x) + self.shift) * self.gain
        with torch.no_grad():
            y = torch.einsum("ij->ij", y) + extra["bias"]
        return Pair(y.reshape(x.shape[0] // 2, 8), y.sum() if mode == "sum" else y)


def call(rows):
    return (torch.randn(rows, 4), "sum"), {"extra": {"bias": torch.randn(4)}}


@pytest.fixture(scope="module")
def saved():
    model, sizes = Model(), {"x": {0: Dim.AUTO}, "mode": None, "extra": {"bias": None}}
    exported = torch.export.export(model, *call(6), dynamic_shapes=sizes)
    torch.export.save(exported, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        return model, {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def load(saved, tmp_path, monkeypatch):
    """Loads the archive with some members replaced, and with `edit` applied to its program."""
    monkeypatch.chdir(tmp_path)

    def loaded(edit=lambda program: None, **replaced):
        edit(program := json.loads(saved[1]["models/model.json"]))
        members = saved[1] | {"models/model.json": json.dumps(program)} | replaced
        with zipfile.ZipFile("model", "w") as archive:
            for name, content in members.items():
                archive.writestr(f"archive/{name}", content)
        return load_exported(tmp_path / "model")

    yield loaded
    assert not os.path.exists("ran")


def test_it_computes_what_the_model_does_and_keeps_its_guards(saved, load):
    exported = load()
    fast, (args, kwargs) = fuser.compile(exported), call(10)
    torch.testing.assert_close(fast(*args, **kwargs), tuple(saved[0](*args, **kwargs)))
    tied = (exported.state_dict[f"layers.{name}.weight"].data_ptr() for name in ("a-1", "b"))
    assert len(set(tied)) == 1
    args, kwargs = call(7)
    with pytest.raises(fuser.FuserError):
        fast(*args, **kwargs)


def test_arguments_may_have_the_names_of_the_format_s_fields(tmp_path):
    class Named(torch.nn.Module):
        def forward(self, nodes, device, metadata):
            return nodes + device * metadata

    x = torch.randn(3)
    torch.export.save(torch.export.export(Named(), (x, x + 1, x + 2)), tmp_path / "model.pt2")
    fast = fuser.compile(tmp_path / "model.pt2")
    torch.testing.assert_close(fast(x, x, x), x + x * x)
    with pytest.raises(fuser.FuserError, match="would replace the input"):
        fast.save(tmp_path / "model.pt2")


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("folder", ["sample_inputs", "weights", "constants"])
def test_a_pickle_is_refused(load, folder):
    with pytest.raises(fuser.FuserError, match=r"a pickle that needs `posix.mkdir`"):
        load(**{f"data/{folder}/model.pt": pickled({"w": Marker()})})


@pytest.mark.parametrize("kind", ["weights", "constants"])
@pytest.mark.parametrize(("member", "meta"), [("tensor_9", {}), ("opaque_obj_0", None)])
def test_a_pickled_entry_is_refused(load, kind, member, meta):
    entry = {"path_name": member, "is_param": False, "use_pickle": True, "tensor_meta": meta}
    config = json.dumps({"config": {"w": entry}})
    members = {f"model_{kind}_config.json": config, member: pickled(Marker())}
    with pytest.raises(fuser.FuserError, match="pickle"):
        load(**{f"data/{kind}/{name}": content for name, content in members.items()})


def replacing(key, text):
    """An edit that puts `text` in place of the first string, or list of strings, under `key`."""

    def edit(value):
        if isinstance(value, dict) and isinstance(value.get(key), str | list):
            value[key] = text if isinstance(value[key], str) else [text]
            return True
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, dict | list) and any(map(edit, items))

    return edit


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("expr_str", PAYLOAD),
        ("expr_str", f"Add({PAYLOAD!r})"),
        ("expr_str", "Symbol('s0').__class__"),
        ("guards_code", PAYLOAD),
        ("guards_code", "torch.os.mkdir('ran')"),
        ("guards_code", f"L['\" + {PAYLOAD} + \"']"),
        ("guards_code", "max(('import os',), key=exec)"),
        ("target", "torch.os.mkdir"),
        ("target", "torch.ops.aten.from_file.default"),
        ("target", "torch.ops.aten._reshape_alias.default"),
        ("target", "torch.ops.aten.save.default"),
        ("target", "torch.ops.aten.__class__.__init__"),
        ("target", "_operator.call"),
        ("name", f"x={PAYLOAD}"),
        ("forward_arg_names", f"x={PAYLOAD}"),
        ("parameter_name", f'w") or {PAYLOAD} or ("'),
        ("parameter_name", "__class__.forward"),
        ("as_string", f"' or {PAYLOAD} or '"),
    ],
)
def test_text_that_pytorch_would_run_is_refused(load, key, text):
    with pytest.raises(fuser.FuserError, match="runs no code from a file"):
        load(replacing(key, text))


def test_no_module_is_imported_and_no_library_loaded(load, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(PAYLOAD)
    monkeypatch.syspath_prepend(tmp_path)
    leaf = {"type": None, "context": None, "children_spec": []}
    factory = {"default_factory_module": "planted", "default_factory_name": "f", "dict_context": []}
    member = json.dumps([{"__enum__": True, "fqn": "planted:E", "name": "A"}] * 2)
    for kind, context in (("collections.defaultdict", factory), ("builtins.dict", member)):
        structure = json.dumps([1, {"type": kind, "context": context, "children_spec": [leaf] * 2}])
        exported = load(replacing("out_spec", structure), **{"data/aotinductor/model/m.so": "text"})
        assert exported.call_spec.out_spec == pytree.tree_structure((0, 0))


def test_a_damaged_archive_is_refused(load):
    for member, content in (("data/weights/weight_0", b"1234"), ("models/model.json", b"{}")):
        with pytest.raises(fuser.FuserError, match="damaged"):
            load(**{member: content})
