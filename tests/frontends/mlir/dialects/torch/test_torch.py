from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fuser.errors import FuserError
from fuser.frontends.read import read
from fuser.frontends.weights import Archive
from fuser.ir import ops
from fuser.ir.nodes import Contract
from tests.frontends.aten.checking import fallbacks, run

BLOCK = Path(__file__).parents[4] / "fixtures" / "torch_block.mlir"
T = "!torch.vtensor<[2,2],f32>"


def call(program, *inputs):
    return run(program.capture(inputs), *inputs)


@pytest.fixture
def program_of(tmp_path):
    def read_lines(*lines, argument=T, result=T):
        path = tmp_path / "program.mlir"
        header = f"func.func @main(%x: {argument}) -> {result} {{"
        path.write_text("\n".join([header, *lines, f"return %y : {result}", "}", ""]))
        return read(path)

    return read_lines


@pytest.mark.parametrize("tokens", [2, 5])
def test_a_block_with_dynamic_sizes_and_a_changed_argument(tokens):
    x, before = torch.randn(1, tokens, 4), torch.randn(4)
    gate, rest = (x * torch.tensor([1, -2, 0.5, 3]) - 2 * torch.arange(tokens)[:, None]).split(
        2, -1
    )
    heads = torch.stack([F.gelu(gate, approximate="tanh"), rest.clamp(max=1)], 1)
    attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    y = torch.logaddexp(attended.transpose(1, 2).flatten(2), x)
    after, total = before + y.sum((0, 1)), before.clone()
    torch.testing.assert_close(call(read(BLOCK), x, total), (y, before * after))
    torch.testing.assert_close(total, after)


def test_a_failed_assertion_gives_its_message():
    with pytest.raises(FuserError, match="two tokens at least"):
        call(read(BLOCK), torch.ones(1, 1, 4), torch.ones(4))


def test_a_product_may_be_wider_than_its_operands(program_of):
    narrow, wide = "!torch.vtensor<[2,2],si8>", "!torch.vtensor<[2,2],si32>"
    line = f"%y = torch.aten.mm %x, %x : {narrow}, {narrow} -> {wide}"
    x = torch.full((2, 2), 100, dtype=torch.int8)
    assert call(program_of(line, argument=narrow, result=wide), x).tolist() == [[20000] * 2] * 2


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolate_in_the_generic_form(program_of, mode):
    small, large = "!torch.vtensor<[1,1,4,5],f32>", "!torch.vtensor<[1,1,6,7],f32>"
    types = f"{small}, !torch.none, !torch.list<float>, !torch.str, !torch.none, !torch.none"
    program = program_of(
        '%none = "torch.constant.none"() : () -> !torch.none',
        '%no = "torch.constant.bool"() {value = false} : () -> !torch.bool',
        '%f = "torch.constant.float"() <{value = 1.5 : f64}> : () -> !torch.float',
        f'%mode = torch.constant.str "{mode}"',
        "%s = torch.prim.ListConstruct %f, %f : (!torch.float, !torch.float) -> !torch.list<float>",
        '%y = "torch.aten.__interpolate.size_list_scale_list"(%x, %none, %s, %mode, %none, %none, '
        f"%no) : ({types}, !torch.bool) -> {large}",
        argument=small,
        result=large,
    )
    x = torch.randn(1, 1, 4, 5)
    torch.testing.assert_close(call(program, x), F.interpolate(x, scale_factor=1.5, mode=mode))


def test_unknown_ops_are_named_at_once(program_of):
    with pytest.raises(FuserError) as caught:
        program_of(
            f"%a = torch.aten.no_such_op %x : {T} -> {T}",
            f"%b = torch.aten.relu_ %a : {T} -> {T}",
            f'%y = torch.operator "torch.custom.kernel"(%b) : ({T}) -> {T}',
        )
    for name in ("torch.aten.no_such_op", "torch.aten.relu_", "torch.custom.kernel"):
        assert name in str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"%y = torch.aten.dropout %x, %half, %yes : {T} -> {T}", "random"),
        (f"%y = torch.aten.relu %x, %half : {T} -> {T}", "takes 1 operands"),
        (f"%y = torch.aten.relu %half : {T} -> {T}", "malformed"),
        (f"%y = torch.aten.isnan %x : {T} -> {T}", "declared as"),
        (f"%y = torch.aten.item %x : {T} -> !torch.float", "depends on the values"),
    ],
)
def test_a_refusal_has_a_cause_and_a_place(program_of, line, message):
    program = program_of(
        "%half = torch.constant.float 0.5", "%yes = torch.constant.bool true", line
    )
    with pytest.raises(FuserError, match=message) as caught:
        program.capture()
    assert ":4:" in caught.value.place


@pytest.mark.parametrize("name", ["sdxl_torch", "sdxl_named_torch", "sdxl_decomposed_torch"])
def test_exported_unets(shared, name):
    folder = shared / "exports" / name
    inputs = [torch.from_numpy(x) for x in np.load(folder / "inputs.npz").values()]
    expected = torch.from_numpy(np.load(folder / "expected.npz")["arr_0"]).double()
    error = (call(read(folder / "program.mlir"), *inputs) - expected).norm() / expected.norm()
    assert error < float((folder / "tolerance").read_text())


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-5), ("bf16", 1e-3)])
def test_toy_clip(shared, dtype, tolerance):
    folder = shared / "corpus" / "torch" / "toy_clip"

    def only_entry(name, shape, dtype):
        return Archive(folder / f"forward_bs4_{name}.irpa")(ops.weight("", shape, dtype))

    ids = only_entry("arg0_input_ids", (4, 17), torch.int64)
    expected = only_entry("expected_result0_last_hidden_state_f32", (4, 17, 65), torch.float32)
    states, _ = call(read(folder / f"{dtype}.mlir", folder / f"{dtype}_parameters.irpa"), ids)
    assert (1 - F.cosine_similarity(states.float(), expected, -1)).abs().max() < tolerance


def test_the_cut_off_sdxl_program(shared):
    path = shared / "programs" / "sdxl_unet.torch.mlir"
    assert read(path, entry="run_initialize", partial=True).capture().graph.outputs
    captured = read(path, entry="run_forward", partial=True).capture()
    assert fallbacks(captured) == []
    assert sum(isinstance(node, Contract) and node.convolution for node in captured.graph) == 15


def test_the_corpus_of_single_ops(shared):
    for path in (shared / "corpus" / "torch").glob("*__*.mlir"):
        assert read(path).capture().graph.outputs


@pytest.mark.parametrize("entry", ["prefill_bs1", "decode_bs1"])
def test_toy_llama_lowers(shared, entry):
    program = read(shared / "corpus" / "torch" / "toy_llama_bs1.mlir", entry=entry)
    sizes = {"prefill_bs1": [64, 2, 3], "decode_bs1": [2, 3]}[entry]
    inputs = [
        torch.empty([size or sizes.pop(0) for size in argument.shape], dtype=argument.dtype)
        for argument in program.arguments
    ]
    assert program.capture(inputs).writes == (len(inputs) - 1,)
