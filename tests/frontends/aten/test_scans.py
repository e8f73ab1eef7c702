"""Running sums along long axes, and `masked_scatter`, which is built on them."""

import pytest
import torch

import fuser
from tests.frontends.aten.checking import check


@pytest.mark.parametrize("length", [4097, 20_000])
def test_a_long_scan(length):
    def function(x, counts):
        return x.cumsum(0), (1 + x.T / 100).cumprod(1), counts.cumsum(0)

    inputs = torch.randn(length, 2, dtype=torch.float64), torch.randint(9, (length,))
    captured = check(function, *inputs, tolerance=1e-9)
    assert max(node.numel for node in captured.graph) < 200 * length


@pytest.mark.parametrize("mask_shape", [(2, 7, 1), (2, 7, 24), (24,), (2, 1, 1), ()], ids=str)
def test_masked_scatter(mask_shape, device):
    def function(x, mask, source):
        return x.masked_scatter(mask.expand_as(x), source) * 2

    mask = (torch.rand(mask_shape) > 0.5).to(device)
    inputs = torch.randn(2, 7, 24, device=device), mask, torch.randn(15, 24, device=device)
    fast = fuser.compile(function)
    torch.testing.assert_close(fast(*inputs), function(*inputs))
    assert fast.plan.to_dict()["fallbacks"] == []


def test_a_source_with_too_few_elements_is_an_error():
    fast = fuser.compile(torch.masked_scatter)
    x, source = torch.zeros(6), torch.ones(2)
    assert fast(x, torch.arange(6) > 3, source).sum() == 2
    with pytest.raises(fuser.FuserError, match="out of range"):
        fast(x, torch.arange(6) > 2, source)
