"""The `onnx` package's node tests, and the ops that they do not cover."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.frontends.onnx import node_tests
from tests.frontends.onnx.building import RUNTIME, agrees, model_of, randn

SAMPLE = (
    "attention_3d_gqa_causal averagepool_2d_ceil convtranspose_output_shape gathernd_example_int32 "
    "gemm_all_attributes layer_normalization_3d_axis1_epsilon lstm_with_peepholes "
    "quantizelinear_axis reflect_pad resize_upsample_scales_cubic scatternd_add selu top_k "
    "max_uint64 div_uint64"
)


@pytest.mark.parametrize("name", SAMPLE.split())
def test_a_sample_through_kernels(name, tmp_path, device):
    run = partial(node_tests.by_kernels, device=device)
    node_tests.check(node_tests.cases()[f"test_{name}"], tmp_path / "m", run)


@pytest.mark.slow
@pytest.mark.parametrize("run", [node_tests.by_reference, node_tests.by_kernels])
def test_most_pass_and_none_is_wrong(run, tmp_path):
    found = node_tests.verdicts(tmp_path / "m", run=run)
    assert not found["wrong"]
    assert len(found["passed"]) >= 0.85 * len(node_tests.cases())


def ints(*values):
    return np.array(values, np.int32)


def octets(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


X, ROW = randn(2, 5, 16), randn(16)
PADDING = ints([1, 1, 1, 1, 1], [1, 1, 1, 0, 0])
PROJECTION = [X, randn(16, 48) / 4, randn(48)]
HEADS = {"num_heads": 2}
NBITS = {"K": 40, "N": 6, "block_size": 16}
# The op, its inputs, its attributes, and which of its results to compare.
FUSED = [
    ("Attention", [*PROJECTION, PADDING], HEADS, "y"),
    ("Attention", [*PROJECTION, ints(5, 3), None, randn(1, 2, 5, 5)], HEADS | {"scale": 0.3}, "y"),
    ("Attention", [*PROJECTION, ints(5, 4, 1, 0)], HEADS, "y"),
    ("Attention", [*PROJECTION, None, randn(2, 2, 2, 3, 8)], HEADS | {"unidirectional": 1}, "y z"),
    ("Attention", PROJECTION, HEADS | {"qkv_hidden_sizes": [12, 12, 24], "unidirectional": 1}, "y"),
    ("MultiHeadAttention", [X, -X, X * 2, randn(48), PADDING], HEADS, "y"),
    ("MultiHeadAttention", [X, randn(2, 2, 7, 8), randn(2, 2, 7, 8), randn(48)], HEADS, "y"),
    (
        "MultiHeadAttention",
        [X, -X, X, *[None] * 3, *randn(2, 2, 2, 3, 8)],
        HEADS | {"unidirectional": 1},
        "y k v",
    ),
    ("RotaryEmbedding", [X, np.array([2]), *randn(2, 9, 4)], {}, "y"),
    (
        "RotaryEmbedding",
        [X, PADDING.astype(np.int64), *randn(2, 9, 2)],
        HEADS | {"interleaved": 1, "rotary_embedding_dim": 4},
        "y",
    ),
    ("SkipLayerNormalization", [X, X[:1] * 2, ROW, -ROW, ROW], {"epsilon": 0.1}, "y - - sum"),
    ("SkipSimplifiedLayerNormalization", [X, X * X, ROW], {"epsilon": 0.1}, "y - - sum"),
    (
        "EmbedLayerNormalization",
        [PADDING * 3, 1 - PADDING, *randn(3, 6, 16), ROW, ROW, PADDING],
        {},
        "y n",
    ),
    ("Gelu", [X], {}, "y"),
    ("BiasGelu", [X, ROW], {}, "y"),
    ("FastGelu", [X, ROW], {}, "y"),
    ("QuickGelu", [X], {"alpha": 1.5}, "y"),
    ("FusedMatMul", [X, -X], {"alpha": 0.5, "transB": 1}, "y"),
    ("MatMulNBits", [randn(3, 40), octets(6, 3, 8), randn(6, 3)], NBITS | {"bits": 4}, "y"),
    (
        "MatMulNBits",
        [randn(3, 40), octets(6, 3, 8), randn(18), octets(6, 2), None, randn(6)],
        NBITS | {"bits": 4},
        "y",
    ),
    (
        "MatMulNBits",
        [randn(3, 40), octets(6, 3, 8), randn(6, 3), randn(6, 3)],
        NBITS | {"bits": 4},
        "y",
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "results"), FUSED)
def test_onnx_runtime_s_fused_ops(op, inputs, attributes, results, tmp_path):
    names = ["" if array is None else f"x{n}" for n, array in enumerate(inputs)]
    outputs = [name.strip("-") for name in results.split()]
    node = helper.make_node(op, names, outputs, domain=RUNTIME, **attributes)
    weights = {name: array for name, array in zip(names[1:], inputs[1:], strict=True) if name}
    model = model_of([node], {"x0": inputs[0]}, weights, " ".join(outputs))
    agrees(model, tmp_path / "m", inputs[:1])


def test_a_quantised_layer_with_four_bit_weights(tmp_path):
    packed = helper.make_tensor("w", TensorProto.INT4, [64, 40], octets(1280).tobytes(), raw=True)
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "step", "zero"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "step", "zero"], ["a"]),
        helper.make_node("DequantizeLinear", ["w", "scales"], ["b"], axis=0, block_size=32),
        helper.make_node("MatMul", ["a", "b"], ["y"]),
    ]
    weights = {"step": np.float32(0.013), "zero": np.int8(-3), "w": packed, "scales": randn(2, 40)}
    agrees(model_of(nodes, {"x": (x := randn(3, 64))}, weights), tmp_path / "m", [x])


def test_opset_11(tmp_path):
    nodes = [
        helper.make_node("Unsqueeze", ["x"], ["u"], axes=[1]),
        helper.make_node("Softmax", ["u"], ["s"], axis=2),
        helper.make_node("Split", ["s"], ["a", "b"], axis=-1, split=[4, 12]),
        helper.make_node("ReduceSum", ["b"], ["y"], axes=[-1], keepdims=0),
    ]
    agrees(model_of(nodes, {"x": X}, opset=11), tmp_path / "m", [X])


def test_a_large_scatter_runs_in_pytorch(tmp_path):
    x, at = np.arange(5000.0), np.arange(4999, -1, -1)[:, None] - 5000
    nodes = [
        helper.make_node("ScatterND", ["x", "at", "x"], ["s"]),
        helper.make_node("CumSum", ["s", "axis"], ["y"], reverse=1),
    ]
    fast = agrees(model_of(nodes, {"x": x}, {"at": at, "axis": 0}), tmp_path / "m", [x])
    assert [each["op"] for each in fast.plan.to_dict()["fallbacks"]] == ["index_put"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_attention_as_pytorch_exports_it_is_one_kernel(dtype, tmp_path):
    nodes = [
        helper.make_node("Transpose", ["x"], ["k"], perm=[0, 2, 1]),
        helper.make_node("MatMul", ["x", "k"], ["product"]),
        helper.make_node("Add", ["product", "mask"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["soft"]),
        helper.make_node("IsNaN", ["soft"], ["empty"]),
        helper.make_node("Where", ["empty", "zero", "soft"], ["weights"]),
        helper.make_node("MatMul", ["weights", "x"], ["y"]),
    ]
    mask = np.where(np.tri(5, k=-1), 0, -np.inf).astype(dtype)
    inputs = {"x": (X / 4).astype(dtype), "mask": mask}
    model = model_of(nodes, inputs, {"zero": dtype(0)})
    plan = agrees(model, tmp_path / "m", list(inputs.values())).plan
    assert [group["template"] for group in plan.to_dict()["groups"]] == ["attention"]
