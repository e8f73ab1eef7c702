import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import graph_break

from tests.backend.checking import CLOSE, compiled


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_new_sizes_reuse_the_trace(dynamic, device, traces):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)

        def forward(self, x):
            batch, length, _ = x.shape
            heads = self.linear(x).view(batch, length, 2, 4).transpose(1, 2)
            return heads.reshape(batch * 2, -1).softmax(-1) / length, length * 2, heads.shape

    model = Heads().to(device)
    fast = compiled(model, dynamic=dynamic)
    for length in (5, 6, 7, 9, 12):
        x = torch.randn(3, length, 8, device=device)
        torch.testing.assert_close(fast(x), model(x), **CLOSE)
    assert len(traces) == (1 if dynamic else 2)


def test_a_length_that_is_added_to_is_fused_if_it_is_that_of_the_work(runs):
    def prefixed(prefix, x):
        return torch.cat([prefix, x]).sin().softmax(0)

    fast = compiled(prefixed, dynamic=True)
    for rows in (3, 4):
        prefix, x = torch.randn(1, 5), torch.randn(rows, 5)
        torch.testing.assert_close(fast(prefix, x), prefixed(prefix, x), **CLOSE)
    assert len(runs) == 2


def test_a_size_crosses_a_graph_break_without_its_tensor():
    def pooled(x):
        count = torch.cat([x, x]).sin().shape[0]
        total = x.sum(0)
        graph_break()
        return total.expand(count, -1).tril() / count

    fast = compiled(pooled, dynamic=True)
    for rows in (3, 4, 7):
        x = torch.randn(rows, 5)
        torch.testing.assert_close(fast(x), pooled(x), **CLOSE)


def scaled_in_place(x, n):
    x = x.clone()
    x *= n
    return x.sub_(n)


AS_VALUES = {
    "arithmetic": lambda x, n: (n - x * n + 1 / (n * n + 1)) / (n + 0.25),
    "functions": lambda x, n: x * math.sqrt(abs(n)),
    "comparison": lambda x, n: torch.where(x > n, x, n),
    "clamp": lambda x, n: x.clamp(-1, max=n).masked_fill(x == 2, n),
    "division": lambda x, n: (x // n, x % n),
    "half": lambda x, n: x.half() / 4096 * (n * 20000),
    "scalar": lambda x, n: x.sum().half() * n,
    "factory": lambda x, n: x + torch.full((6,), n, device=x.device),
    "in place": lambda x, n: scaled_in_place(x.float(), n),
}


@pytest.mark.parametrize("numbers", [(2, 3, -4, 7), (0.5, 1.5, -2.25, 3.0)], ids=["int", "float"])
@pytest.mark.parametrize("name", AS_VALUES)
def test_a_number_that_varies_costs_no_compile(name, numbers, device, traces):
    fast, x = compiled(AS_VALUES[name], dynamic=True), torch.arange(6, device=device) - 2
    for number in numbers:
        torch.testing.assert_close(fast(x, number), AS_VALUES[name](x, number))
    assert len(traces) == 1


def test_an_int_that_places_a_slice_reuses_the_trace(device, traces):
    def step(cache, x, position):
        cache[position : position + 1] = x + torch.arange(position, position + 4, device=device)
        return cache[: position + 1].sum(0)

    fast = compiled(step, dynamic=True)
    cache, x = torch.zeros(9, 4, device=device), torch.randn(1, 4, device=device)
    eager_cache = cache.clone()
    for position in range(2, 7):
        expected = step(eager_cache, x, position), eager_cache
        torch.testing.assert_close((fast(cache, x, position), cache), expected, **CLOSE)
    assert len(traces) == 1


def test_a_number_that_no_tensor_can_stand_for_is_still_right():
    def leaky(x, slope, shift):
        return F.leaky_relu(x, slope).roll(shift).add(x, alpha=slope)

    fast, x = compiled(leaky), torch.randn(7)
    for numbers in [(0.1, 1), (0.2, -2), (0.3, 3), (0.2, -2)]:
        torch.testing.assert_close(fast(x, *numbers), leaky(x, *numbers))
