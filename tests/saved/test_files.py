"""Files that are damaged, forged or newer, and saves that fail."""

import ast
import json
import os
import random
import re
import stat
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fuser
from tests.saved import version1
from tests.saved.editing import VERSION_1, edited


@pytest.fixture(scope="module")
def fast():
    return fuser.compile(nn.Linear(4, 4), (torch.ones(2, 4),))


def refusal(path, message):
    return pytest.raises(fuser.FuserError, match=f"(?s)^{re.escape(str(path))}: .*{message}")


def called(path):
    args, kwargs = version1.call(2)
    return fuser.load(path)(*args, **kwargs)


def test_saving_twice_gives_the_same_bytes(fast, path):
    fast.save(path)
    fast.save(other := path.with_name("other"))
    assert path.read_bytes() == other.read_bytes()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(fast, path, monkeypatch):
    def full_disk(_, draft, __):
        draft.write_text("half")
        raise OSError(28, "No space left on device")

    path.write_text("earlier")
    monkeypatch.setattr("fuser.frontends.saved.container.save_file", full_disk)
    with refusal(path, "No space left"):
        fast.save(path)
    assert (path.read_text(), [*path.parent.iterdir()]) == ("earlier", [path])


def test_permissions_and_links_are_as_for_any_file(fast, path):
    (ordinary := path.with_name("ordinary")).touch()
    fast.save(path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    ordinary.chmod(0o640)
    (link := path.with_name("link")).symlink_to(ordinary)
    fast.save(link)
    assert link.is_symlink() and stat.S_IMODE(ordinary.stat().st_mode) == 0o640
    assert ordinary.read_bytes() == path.read_bytes()


def test_only_an_ordinary_file_is_replaced(fast, path):
    os.mkfifo(path)
    for wrong in (path, path.parent, path.with_name("absent") / "model.fuser"):
        with refusal(wrong, "cannot be written"):
            fast.save(wrong)


def test_what_is_loaded_does_not_depend_on_the_file(fast, path):
    fast.save(path)
    loaded, x = fuser.load(path), torch.randn(2, 4)
    path.write_bytes(b"")
    assert torch.equal(loaded(x), fast(x))


def test_other_files_are_refused(path):
    with refusal(path, "No such file"):
        fuser.load(path)
    for write in (path.touch, lambda: save_file({"w": torch.ones(2)}, path)):
        write()
        with refusal(path, "not a saved build"):
            fuser.load(path)


def test_a_newer_file_is_refused_as_such(path):
    save_file({"unheard of": torch.ones(2)}, path, {"fuser": "2"})
    with refusal(path, "version 2, which is newer.*Upgrade"):
        fuser.load(path)


def test_damage_anywhere_is_refused(path):
    whole, dice = VERSION_1.read_bytes(), random.Random(0)
    header = 8 + int.from_bytes(whole[:8], "little")
    _, *blocks = json.loads(whole[8:header]).values()
    damaged = [whole + b"\n", whole.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + whole]
    damaged += [whole[:end] for end in (7, 40, header, header + 100, len(whole) - 1)]
    inside = [header + dice.randrange(*block["data_offsets"]) for block in blocks]
    for at in dice.sample(range(header), 60) + inside:
        damaged.append(whole[:at] + bytes([whole[at] ^ 1 << dice.randrange(8)]) + whole[at + 1 :])
    for data in damaged:
        path.write_bytes(data)
        with refusal(path, "damaged|newer"):
            fuser.load(path)


@pytest.mark.parametrize(
    "op",
    [
        "aten.save.default",
        "aten.from_file.default",
        "aten.from_file.out",
        "aten._print.default",
        "aten.set_.source_Tensor_storage_offset",
        "aten._reshape_alias.default",
        "aten.add.int",
        "aten.sort",
        "aten.sort.overloads",
        "aten.sort.default.overloadpacket",
        "prim.Print.default",
        "debugprims.load_tensor.default",
        "os.path.exists",
        "unregistered.custom.default",
    ],
)
def test_a_fallback_can_name_only_a_tensor_op(op, path):
    with edited(VERSION_1, path) as (manifest, _):
        manifest["ops"] = [op]
    with refusal(path, "only ops that compute tensors|not a registered op"):
        fuser.load(path)


def first(computation, kind):
    return next(node for node in computation["nodes"] if node["kind"] == kind)


def unmasked_view(computation):
    views = (node for node in computation["nodes"] if node["kind"] == "view")
    return next(view for view in views if view["index"] and "mask" not in view)


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (lambda m, c: m["tensors"][0].update(offset=4), "overruns its data"),
        (lambda m, c: m["tensors"][0]["strides"].__setitem__(0, 999), "overruns its data"),
        (lambda m, c: m["tensors"][0]["strides"].__setitem__(0, -1), "greater than or equal to 0"),
        (lambda m, c: m["tensors"][0].update(dtype="Tensor"), "has no 'Tensor'"),
        (lambda m, c: m["tensors"][1].update(name=m["tensors"][0]["name"]), "one name"),
        (lambda m, c: m.update(source="import os"), "source: Extra inputs"),
        (lambda m, c: m.update(state=[]), "not its state"),
        (lambda m, c: first(c, "weight").update(dtype="float64"), "does not fit its data"),
        (lambda m, c: first(c, "input")["shape"].append(2), "malformed|outside|not those"),
        (lambda m, c: first(c, "map").update(op="exit"), "no exit takes these"),
        (lambda m, c: first(c, "map").update(operands=[10**6]), "does not hold"),
        (lambda m, c: first(c, "fill").update(value="0)\nimport os\n("), "fill.value"),
        (lambda m, c: first(c, "fill").update(shape=[1 << 62, 4]), "too large"),
        (lambda m, c: first(c, "iota")["index"].update(terms=[[1, "os"]]), "iota.index"),
        (lambda m, c: first(c, "reduce")["axes"].append(9), "axes are not its source's"),
        (lambda m, c: first(c, "concat").update(axis=9), "no such axis"),
        (lambda m, c: unmasked_view(c)["index"][0].update(constant=99), "outside its source"),
        (lambda m, c: c["result_strides"][0].__setitem__(0, 0), "strides overlap"),
    ],
)
def test_a_forged_record_is_refused(forge, message, path):
    with edited(VERSION_1, path) as records:
        forge(*records)
    with refusal(path, f"damaged.*({message})"):
        called(path)


def test_an_op_of_a_later_release_is_refused_with_the_releases_that_saved_it(fast, path):
    fast.save(path)
    with edited(path, path) as (_, computation):
        first(computation, "map").update(op="unheard_of")
    with refusal(path, f"no unheard_of.*saved with fuser .* and torch {version('torch')[:4]}"):
        fuser.load(path)(torch.ones(2, 4))


def test_a_fallback_must_still_give_the_shapes_that_it_gave(path):
    with edited(VERSION_1, path) as (manifest, computation):
        manifest["ops"], (sort,) = ["aten.max.dim"], computation["fallbacks"]
        sort["arguments"] = {"self": sort["arguments"]["self"], "dim": 1, "keepdim": True}
    with pytest.raises(fuser.FuserError, match="other shapes than when the build was saved"):
        called(path)


def test_no_text_of_a_file_becomes_code(path):
    nasty = "\"\"\"\nimport marker\n\r#'''{{marker}}"
    with edited(VERSION_1, path) as (manifest, computation):
        computation["origins"] = [[nasty, nasty]] * len(computation["origins"])
        first(computation, "input")["name"] = manifest["tensors"][0]["name"] = nasty
        computation["fallbacks"][0].update(name=nasty, reason=nasty)
    fast, (args, kwargs) = fuser.load(path), version1.call(2)
    torch.testing.assert_close(fast(*args, **kwargs).logits, called(VERSION_1).logits)
    for node in ast.walk(ast.parse("\n".join(fast.plan.sources().values()))):
        assert "marker" not in (getattr(node, "name", None), getattr(node, "id", None))


def places(record):
    for key, value in record.items() if isinstance(record, dict) else enumerate(record):
        yield record, key
        if isinstance(value, dict | list):
            yield from places(value)


def mutate(records, dice):
    """Mostly to a value of the same type, which gets past the schema."""
    everywhere = [place for record in records for place in places(record)]
    owner, key = dice.choice(everywhere)
    value = owner[key]
    alike = [o[k] for o, k in everywhere if k == key and not isinstance(o[k], dict | list)]
    near = [value + 1, value - 1, value * 2, 0] if type(value) is int else alike
    if dice.random() < 0.1:
        del owner[key]
    else:
        owner[key] = dice.choice(near if near and dice.random() < 0.9 else [None, "", [], -1, 0.5])


@pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_mutated_file_runs_inside_its_memory_or_is_refused_by_name(count, path):
    """The interpreter checks each access, and its complaint would be no plain refusal."""
    ran, faults = 0, {}
    for seed in range(count):
        with edited(VERSION_1, path) as records:
            mutate(records, random.Random(seed))
        try:
            called(path)
            ran += 1
        except fuser.FuserError as error:
            of_the_call = re.search("failed in PyTorch|out of range in|in place, but", error.cause)
            if error.place != str(path) and not of_the_call:
                faults[seed] = str(error)
    assert faults == {} and 0 < ran < count
