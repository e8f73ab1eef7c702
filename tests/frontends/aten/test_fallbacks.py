"""Ops outside the table: decomposed where that works, and otherwise left to PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from fuser.frontends.aten import capture
from fuser.ir.nodes import Opaque
from tests.frontends.aten.checking import assert_same, check, fallbacks, run


@torch.library.custom_op("fuser_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.cosine_similarity(x, x + 1),
        lambda x: F.softshrink(x),
        lambda x: torch.logaddexp(x, x * 2),
        lambda x: torch.hstack(x.tensor_split(3)[:1] * 2),
        lambda x: x.clone().xlogy_(x.abs()),
    ],
)
def test_decomposed(fn):
    captured = check(fn, torch.randn(4, 6))
    assert not any(node.origin.op.startswith("prims") for node in captured.graph)


@pytest.mark.parametrize(
    ("fn", "name", "reason"),
    [
        (lambda x: x.t().sort(0), "aten.sort", "no lowering"),
        (lambda x: x.topk(2).indices + 1, "aten.topk", "no lowering"),
        (lambda x: torch.fft.rfft(x).abs(), "aten.abs", "complex"),
        (lambda x: torch.view_as_complex(x.view(4, 3, 2)).conj(), "aten.complex", "complex"),
        (lambda x: x.to(torch.float8_e4m3fn).float(), "aten.to", "float8"),
        (torch.nn.LSTM(6, 3).requires_grad_(False), "aten.lstm", "no lowering"),
        (lambda x: F.dropout(x.t()), "aten.dropout", "eval()"),
        (lambda x: x + torch.randn(6), "aten.randn", ""),
        (lambda x: x.clone().uniform_(), "aten.uniform_", ""),
    ],
)
def test_left_to_pytorch(fn, name, reason):
    x = torch.randn(4, 6)
    captured = capture(fn, (x,), {})
    assert reason in dict(fallbacks(captured))[name]
    torch.manual_seed(1)
    expected = fn(x)
    torch.manual_seed(1)
    assert_same(run(captured, x.t().contiguous().t()), expected)


def test_the_results_of_one_call_share_it():
    captured = capture(lambda x: x.sort(), (torch.randn(5),), {})
    first, second = (node for node in captured.graph if isinstance(node, Opaque))
    assert first.call is second.call


def test_a_fallback_that_works_in_place_leaves_its_operands_alone():
    def fn(x):
        total = x * 2
        accumulate(total[0], x[1])
        return total

    x = torch.randn(2, 3)
    captured = capture(fn, (x,), {})
    assert_same(run(captured, x), fn(x))
    [node] = (node for node in captured.graph if isinstance(node, Opaque))
    total = torch.zeros(3)
    node.call.run(total, torch.ones(3))
    assert not total.any()
