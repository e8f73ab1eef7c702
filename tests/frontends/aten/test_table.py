"""Corners of the op table that OpInfo's samples miss, and the forms that fusion relies on."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fuser.errors import FuserError
from fuser.frontends.aten import capture
from fuser.frontends.oplib.arguments import result_type
from fuser.ir import ops
from fuser.ir.nodes import Contract, Gather, Map, View
from tests.frontends.aten.checking import check, fallbacks, run

TYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.half, torch.bfloat16, torch.double]


def test_promotion_is_pytorchs():
    operands = [torch.zeros(shape, dtype=dtype) for dtype in TYPES for shape in ((), (1,))]
    for pair in itertools.product([*operands, True, 1, 1.5], repeat=2):
        nodes = [ops.full(x.shape, 0, x.dtype) if torch.is_tensor(x) else x for x in pair]
        assert result_type(*nodes) == torch.result_type(*pair), pair


@pytest.mark.parametrize(
    "options",
    [
        *({"mode": mode} for mode in ("nearest", "nearest-exact", "area")),
        *(
            {"mode": mode, "align_corners": aligned, "antialias": antialias}
            for mode in ("bilinear", "bicubic")
            for aligned in (False, True)
            for antialias in (False, True)
        ),
    ],
    ids=str,
)
def test_interpolate(options):
    sizes = [(1, 1), (7, 33), (14, 22), (21, 5), (23, 41)]
    # PyTorch's CPU and GPU kernels disagree on a factor that only rounds to one or two times.
    factors = [2, 3, 0.5, 1.7, (0.3, 2.15)]

    def fn(x):
        by_size = [F.interpolate(x, size, **options) for size in sizes]
        return by_size + [F.interpolate(x, scale_factor=factor, **options) for factor in factors]

    check(fn, torch.randn(1, 2, 7, 11))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_that_also_crops(mode):
    check(lambda x: F.pad(x, (2, -1, -2, 3), mode), torch.randn(1, 2, 6, 5))


@pytest.mark.parametrize(
    "equation", ["bij,bjk,bkl->bil", "...ij,...ji,bii", "bij,bkl,bmn->in", "bii,bij,bij->bj"]
)
def test_einsum_of_three(equation):
    operands = torch.randn(2, 3, 3), torch.randn(1, 3, 3), torch.randn(2, 3, 3)
    check(lambda *xs: torch.einsum(equation, *xs), *operands)


@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_weight_norm(dim):
    conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2), dim=dim)
    check(conv, torch.randn(2, 3, 5))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_norm_in_a_hook_writes_nothing():
    conv = nn.utils.weight_norm(nn.Conv1d(3, 4, 2))
    assert check(conv, torch.randn(2, 3, 5)).writes == ()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[i],
        lambda x, i: F.one_hot(i, 3),
        lambda x, i: x.index_put((i,), x[:1]),
        lambda x, i: x.scatter(0, i, 1.0),
    ],
)
def test_an_index_out_of_range_is_an_error(fn):
    inputs = torch.ones(3), torch.tensor([3])
    with pytest.raises(FuserError, match="out of range"):
        run(capture(fn, inputs, {}), *inputs)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, (12, 18), mode="nearest-exact"),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: x.flip(1, 3).roll((1, -2), (2, 3)),
        lambda x: x.repeat(1, 2, 1, 3),
        lambda x: x.repeat_interleave(2, 1),
        lambda x: x.unfold(2, 2, 1),
        lambda x: x.tril(1),
    ],
)
def test_static_resampling_is_one_view(fn):
    [result] = check(fn, torch.randn(1, 4, 4, 6)).graph.outputs
    assert isinstance(result, View) and not result.source.operands


@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(6, 5),
        nn.Conv2d(4, 3, 3),
        nn.BatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(6),
        nn.RMSNorm(6),
        nn.Hardswish(),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_half_precision_rounds_once(layer):
    graph = check(layer.half().eval(), torch.randn(2, 4, 4, 6).half(), tolerance=1e-2).graph
    computed = [node for node in graph if isinstance(node, Map | Contract)]
    assert [node for node in computed if node.dtype == torch.half] == list(graph.outputs)


def test_per_channel_and_per_axis_maths_stays_small():
    x = torch.randn(2, 4, 5, 6)
    graph = check(nn.BatchNorm2d(4).eval(), x).graph
    assert [n.op for n in graph if isinstance(n, Map) and n.shape == x.shape] == ["mul", "add"]
    graph = check(nn.Upsample(scale_factor=2, mode="bilinear"), x).graph
    assert {n.op for n in graph if isinstance(n, Map) and n.rank > 1} == {"mul", "add"}
    assert all(n.source is graph.inputs[0] for n in graph if isinstance(n, Gather))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_in_training_updates_its_running_statistics(norm, dtype):
    model, eager = (norm(3, momentum=0.3, affine=True, track_running_stats=True) for _ in range(2))
    x = (torch.randn(2, 3, 2, 2) * 3 + 1).to(dtype)
    captured = capture(model, (x,), {})
    assert fallbacks(captured) == []
    close = {"rtol": 1e-2, "atol": 1e-2} if dtype == torch.bfloat16 else {}
    for _ in range(2):
        torch.testing.assert_close(run(captured, x), eager(x), **close)
        torch.testing.assert_close(model.state_dict(), eager.state_dict(), **close)
