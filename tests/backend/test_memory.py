import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import graph_break

from tests.backend.checking import check, compiled


def test_an_input_is_changed_once(device):
    check(lambda x, y: x.mul_(2).add_(y).sum(), lambda: torch.randn(2, 3, 4).to(device).unbind())


def test_batch_norm_in_training_keeps_its_statistics(device, runs):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU()).to(device)
    with torch.no_grad():
        check(model, lambda: (torch.randn(3, 2, 4, 4, device=device),), calls=3)
    assert runs[-1].to_dict()["fallbacks"] == []


def test_a_static_cache_is_written_where_it_lies(device, traces):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(6, 4))
            self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

        def forward(self, x):
            self.keys.index_copy_(0, self.position, x)
            self.position += 1
            return F.softmax(x @ self.keys.T, -1)

    fast = check(Cached().to(device), lambda: (torch.randn(1, 4, device=device),), calls=5)
    assert fast.position.item() == 5 and len(traces) == 1


def views_of_an_input(x):
    row, flat, y = x[1], x.view(-1), x + 1
    graph_break()
    row.add_(10)
    return flat * 2, row, y


def views_of_each_other(x):
    y = x.sin()
    a, b = y.t(), y[1:, ::2]
    graph_break()
    b.mul_(3)
    return a + 1, a, b


def chunks(x):
    q, k = (x * 2).chunk(2, -1)
    graph_break()
    q.relu_()
    k.add_(q)
    return q, k


def the_input_itself(x):
    y = F.dropout(x.contiguous().float(), training=False).mul_(2)
    graph_break()
    y.add_(1)
    return y


def equal_but_apart(x):
    a, b, c = x.sin(), x.sin(), x.clone()
    graph_break()
    a.add_(1)
    c.zero_()
    return a, b, c


def expanded(x):
    column = x.sum(1, keepdim=True)
    wide = column.expand(-1, 5)
    graph_break()
    column.add_(1)
    return wide.exp(), wide.stride()


def detached(x):
    y = x.sin()
    z = y.detach()
    graph_break()
    z.mul_(2)
    return y + z


def other_type(x):
    y = x.abs()
    bits = y.view(torch.int32)
    graph_break()
    bits.add_(1 << 23)
    return y + 1


ACROSS_BREAKS = [
    views_of_an_input,
    views_of_each_other,
    chunks,
    the_input_itself,
    equal_but_apart,
    expanded,
    detached,
    other_type,
]


@pytest.mark.parametrize("model", ACROSS_BREAKS)
def test_tensors_share_memory_across_a_break_as_in_eager(model, device, runs):
    check(model, lambda: (torch.randn(3, 4, device=device),))
    assert runs


@pytest.mark.parametrize("model", [views_of_an_input, views_of_each_other, the_input_itself])
def test_so_do_their_gradients(model):
    weighted = nn.Linear(4, 4)
    weighted.register_forward_hook(lambda module, inputs, y: model(y * 2))
    check(weighted, lambda: (torch.randn(3, 4),), backward=True)


def test_inputs_may_overlap_in_one_call_and_not_in_the_next(device):
    def update(a, b):
        a.add_(1)
        return a * b

    fast = compiled(update)
    for first, second in [(0, 4), (0, 2), (3, 1), (4, 0), (2, 2)]:
        x = torch.randn(8, device=device)
        y = x.clone()
        actual = fast(x[first : first + 4], x[second : second + 4])
        expected = update(y[first : first + 4], y[second : second + 4])
        torch.testing.assert_close((actual, x), (expected, y))


def test_an_argument_may_be_a_view_of_a_buffer(nothing_runs):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.arange(4.0))

        def forward(self, x):
            self.counts += 1
            return x * 2

    model = Counter()
    assert compiled(model)(model.counts[1:3]).tolist() == [4, 6]
    assert model.counts.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("offset", [None, 1, 13])
def test_as_strided_reads_the_memory_around_an_input(offset, device):
    def window(x):
        return x.as_strided((2, 2), (1, 9), offset).sin()

    fast, whole = compiled(window), torch.randn(5, 8, device=device)
    for row in range(3):
        torch.testing.assert_close(fast(whole[row, ::2]), window(whole[row, ::2]))


def test_a_foreach_op_changes_overlapping_inputs_one_after_another(nothing_runs):
    x = torch.zeros(2, 2)
    compiled(lambda a, b: torch._foreach_add_([a, b], 1.0))(x, x[0])
    assert x.tolist() == [[2, 2], [1, 1]]
