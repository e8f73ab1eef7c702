import importlib.util
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import fuser
from fuser.errors import FuserError
from tests.cli.test_commands import fuser as command
from tests.frontends.onnx import node_tests
from tests.frontends.onnx.building import agrees, model_of, parsed, randn

CONTROL = """
graph (float[n, 4] x) => (float[?, ?] y, float[?] sums) {
  two = Constant<value_int = 2>()
  sizes = Shape(x)
  first = Constant<value_int = 0>()
  rows = Gather(sizes, first)
  many = Greater(rows, two)
  y = If(many) <
    then_branch = a () => (float[?, ?] t) { t = local.scaled<by = 3.0>(x) },
    else_branch = b () => (float[?, ?] e) { s = local.scaled(x)  e = Transpose(s) }>
  go = Constant<value = bool {1}>()
  last, sums = Loop(two, go, x) <body = c (int64 i, bool on, float[?, 4] v)
      => (bool still, float[?, 4] w, float total) {
    still = Identity(on)
    w = Add(v, x)
    total = ReduceSum<keepdims = 0>(w)
  }>
}
<domain: "local", opset_import: ["": 21]>
scaled <by: float = 0.5> (a) => (b) { c = Constant<value_float: float = @by>()  b = Mul(a, c) }
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def layer(weight):
    nodes = [
        helper.make_node("MatMul", ["in/x", "w"], ["p"]),
        helper.make_node("Relu", ["p"], ["y"]),
    ]
    return model_of(nodes, {"in/x": randn(1, 32)}, {"w": weight}, open_axes=[0])


def save_apart(model, path="m.onnx", location="m.data"):
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)


def test_functions_branches_and_loops_follow_the_sizes():
    agrees(parsed(CONTROL), Path("m"), [randn(2, 4)], [randn(3, 4)])


def test_sequences_inside_a_graph():
    text = """g (float[2, 5] x) => (float[2, 1] last, float[5, 2] turned) {
      two = Constant<value_int = 2>()
      back = Constant<value_int = -1>()
      pairs = SplitToSequence<axis = 1>(x, two)
      last = SequenceAt(pairs, back)
      columns = SplitToSequence<axis = -1, keepdims = 0>(x)
      turned = ConcatFromSequence<axis = 0, new_axis = 1>(columns)
    }"""
    agrees(parsed(text), Path("m"), [randn(2, 5)])


def test_every_command_takes_it_and_arrays_go_by_its_names():
    x, w = randn(3, 32), randn(32, 40)
    onnx.save(layer(w), "m.mlir")
    np.savez("in.npz", **{"in/x": x})
    for name in ("explain", "check"):
        command(name, "m.mlir", "--inputs", "in.npz")
    command("build", "m.mlir", "--inputs", "in.npz", "-o", "built")
    for file in ("m.mlir", "built"):
        command("run", file, "--inputs", "in.npz", "--output", "out.npz")
        np.testing.assert_allclose(np.load("out.npz")["y"], np.maximum(x @ w, 0), atol=1e-4)


@pytest.mark.parametrize("save", [onnx.save, save_apart])
def test_weights_are_read_once_by_the_first_call_and_never_by_explain(save):
    x, w = torch.randn(3, 32), torch.randn(32, 40)
    save(layer(w.numpy()), "m.onnx")
    program = fuser.read("m.onnx")
    fuser.explain(program, (x,))
    assert not program.loaded
    fast = fuser.compile(program, (x[:1],))
    for path in Path().iterdir():
        path.write_bytes(b"")
    torch.testing.assert_close(fast(x), (x @ w).relu())


def test_a_weight_of_a_branch_not_yet_taken_is_read_with_the_rest():
    model = parsed(
        CONTROL.replace("t = local.scaled<by = 3.0>(x)", "t = MatMul(x, big)").replace(
            "Add(v, x)", "Add(v, row)"
        )
    )
    big, row, x = randn(4, 99), randn(4), randn(3, 4)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (big, row), ("big", "row")))
    save_apart(model)
    fast = fuser.compile("m.onnx", (x[:1],))
    Path("m.data").write_bytes(b"")
    np.testing.assert_allclose(fast(x)[0], x @ big, atol=1e-5)


def test_external_data_may_be_missing_or_moved_but_stays_in_its_folder():
    x, w = torch.randn(3, 32), torch.randn(32, 40)
    Path("model").mkdir()
    save_apart(layer(w.numpy()), "model/m.onnx")
    np.save("x.npy", x)
    refusal = command("run", "model/m.onnx", "--inputs=x.npy", "--output=model/m.data", status=2)
    assert "would replace the input" in refusal.stderr
    Path("model/m.data").rename("m.data")
    with pytest.raises(FuserError, match=r"missing: there is no file .*model/m.data"):
        fuser.compile("model/m.onnx")(x)
    for weights in ("m.data", "."):
        program = fuser.read("model/m.onnx", weights=weights)
        torch.testing.assert_close(fuser.compile(program)(x), (x @ w).relu())
    Path("model/link").symlink_to("../m.data")
    for location in ("../m.data", str(Path("m.data").resolve()), "link"):
        model = onnx.load("model/m.onnx", load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        Path("model/m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(FuserError, match="leads out of"):
            fuser.read("model/m.onnx")


def test_all_that_is_unsupported_is_named_at_once():
    text = CONTROL.replace("Mul(a, c)", "NonZero(a)").replace("Transpose(s)", "local.absent(s)")
    onnx.save(
        parsed(text.replace("Add(", "Add<broadcast = 1>(").replace("float[n", "string[n")), "m"
    )
    with pytest.raises(FuserError) as raised:
        fuser.read("m")
    for what in ("NonZero, first at m, node `b`", "local.absent", "`broadcast` of Add", "STRING"):
        assert what in str(raised.value)


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("y = Reshape(x, x)", 21, "node `y`: Reshape: its `shape` is known only at run time"),
        ("y = Add(x, z)", 21, "`z` is not defined"),
        ("y = Cast<to = 1>(x)", 21, "not of the type INT64"),
        ("y = Slice<starts = [0], ends = [1]>(x)", 9, "Slice as opset 9 defines it"),
        ("y = Abs(x)", 999, "newer than the installed onnx"),
        ('y = local.f(x) } <domain: "local"> f (a) => (b) { b = local.f(a)', 21, "limit of 64"),
    ],
)
def test_refusals(nodes, opset, message):
    onnx.save(parsed(f"g (int64[2] x) => (int64[2] y) {{ {nodes} }}", opset), "m")
    with pytest.raises(FuserError, match=message):
        fuser.explain("m")


def test_an_endless_loop_is_refused():
    onnx.save(parsed(CONTROL.replace("Loop(two,", 'Loop("",')), "m")
    with pytest.raises(FuserError, match="limit of 4096"):
        fuser.explain("m", (torch.ones(2, 4),))


def test_without_the_package_the_error_says_how_to_install_it(monkeypatch):
    onnx.save(parsed(CONTROL), "m")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(FuserError, match=r"pip install 'fuser\[onnx\]'"):
        fuser.read("m")


def test_a_file_that_is_cut_off_is_refused():
    whole = layer(randn(32, 40)).SerializeToString()
    for length in range(1, len(whole) - 40, 53):
        Path("m").write_bytes(whole[:length])
        with pytest.raises(FuserError, match="damaged or cut off"):
            fuser.read("m")


def with_bytes_changed(model, rng):
    data = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(1, len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return data


def with_meaning_changed(model, rng):
    """Still well-formed protobuf, so that it reaches the lowerings."""
    node, odd = (
        rng.choice(model.graph.node),
        rng.choice([-(2**40), -3, -1, 0, 1, 2, 5, 2**31, 2**62]),
    )
    tensor_type = rng.choice([*model.graph.input, *model.graph.output]).type.tensor_type
    match rng.randrange(6):
        case 0 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i, attribute.ints[: rng.randint(0, 1)] = odd, [odd] * rng.randint(0, 1)
        case 1 if node.attribute:
            del node.attribute[rng.randrange(len(node.attribute))]
        case 2 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
        case 3 if tensor_type.shape.dim:
            rng.choice(tensor_type.shape.dim).dim_value = odd
        case 4 if tensor_type.shape.dim:
            del tensor_type.shape.dim[0]
        case _:
            tensor_type.elem_type = rng.choice([1, 2, 6, 7, 9, 10])
    return model.SerializeToString()


@pytest.mark.parametrize("count", [400, pytest.param(20_000, marks=pytest.mark.slow)])
def test_damaged_models_raise_only_fuser_errors(count):
    rng, cases = random.Random(0), list(node_tests.cases().values())
    own = [parsed(CONTROL.replace("[n,", "[3,")), layer(randn(32, 9))]
    read = 0
    for _ in range(count):
        model = onnx.ModelProto()
        model.CopyFrom(
            rng.choice(own) if rng.random() < 0.1 else node_tests.bound(rng.choice(cases))[0]
        )
        Path("m").write_bytes(rng.choice([with_bytes_changed, with_meaning_changed])(model, rng))
        try:
            dict(fuser.read("m").capture().weights)
            read += 1
        except FuserError:
            pass
    assert 0.1 * count < read < 0.9 * count
