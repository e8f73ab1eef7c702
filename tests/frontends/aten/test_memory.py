"""In-place ops and aliasing."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fuser.errors import FuserError
from fuser.frontends.aten import capture
from tests.frontends.aten.checking import assert_same, check, fallbacks, run

VIEWS = {
    "transpose": lambda x: x.transpose(0, -1),
    "drop_first": lambda x: x[1:],
    "every_other": lambda x: x[..., 1::2],
    "every_third": lambda x: x[::3],
    "last": lambda x: x[-1:].squeeze(0),
    "flatten": lambda x: x.flatten(),
    "contiguous": lambda x: x.contiguous(),
    "pairs": lambda x: x.unflatten(-1, (-1, 2 - x.shape[-1] % 2)) if x.numel() else x,
    "diagonal": lambda x: x.diagonal(1) if x.ndim > 1 else x,
    "chunk": lambda x: x.chunk(2, -1)[-1],
    "same_type": lambda x: x.float(),
}
chains = st.lists(st.sampled_from(list(VIEWS)), max_size=3)


def viewed(x, chain):
    for name in chain:
        x = VIEWS[name](x[None] if x.ndim == 0 else x)
    return x


def check_changes(fn, *inputs):
    captured = capture(fn, inputs, {})
    assert fallbacks(captured) == []
    eager_inputs = [x.clone() for x in inputs]
    assert_same(run(captured, *inputs), fn(*eager_inputs))
    assert_same(list(inputs), eager_inputs)
    return captured


@settings(max_examples=80)
@given(written=chains, watched=chains, order=st.permutations(range(3)))
def test_a_write_through_any_view_reaches_any_other(written, watched, order):
    def fn(x):
        watcher = viewed(x, watched)
        before = watcher + 0
        viewed(x, written).mul_(-2)
        return before, watcher + 0

    check_changes(fn, torch.randn(3, 4, 6).permute(order))


def assignments(x, y):
    z = torch.zeros(4, 6)
    z[1:3, ::2] = x[:2, :3]
    z[0] = 7
    z[:, -1] += y
    z[z > 1] = -1
    z[[0, 2], [1, 1]] = y[:2]
    z[3].masked_fill_(x[0] > 0, 9).clamp_(max=8)
    return z


def out_arguments(x, y):
    z = torch.empty(0)
    torch.add(x, 1, out=z)
    torch.mul(y, 2, out=x[:, 0])
    return z


def narrowing(x, y):
    z = x.half()
    z += y[:, None]
    flags = x > 0
    flags &= z < 1
    return z, flags


def reshaping_in_place(x, y):
    z = x + 1
    row = z[0]
    z.t_().unsqueeze_(0).mul_(2)
    return z, row + 0


def changed_literal(x, y):
    z = torch.tensor([1.0, 2.0, 3.0, 4.0])
    z += y
    return z


def inside_grad_mode(x, y):
    z = x + 1
    with torch.enable_grad():
        z[0].zero_()
        x.add_(1)
    return z


def through_data(x, y):
    x.data.mul_(2)
    x.detach()[0].view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return x + 1


@pytest.mark.parametrize(
    "fn",
    [
        assignments,
        out_arguments,
        narrowing,
        reshaping_in_place,
        changed_literal,
        inside_grad_mode,
        through_data,
    ],
)
def test_in_place_programs(fn):
    check_changes(fn, torch.randn(4, 6), torch.randn(4))


def test_a_0d_tensor_as_an_index():
    def fn(x, step):
        x[1:, step] = 5
        x[step] = torch.arange(6)
        return x[step], x[None, 1:, step], x[step, step]

    check_changes(fn, torch.randn(4, 6), torch.tensor(-2))
    with pytest.raises(FuserError, match="0-d tensor"):
        capture(lambda x, step: x[step].zero_(), (torch.ones(4, 6), torch.tensor(1)), {})


def test_results_alias_as_in_eager():
    def fn(x, y):
        z = x + y
        return x, y.add_(1), z, z, x.clone()

    x, y = torch.randn(3), torch.randn(3)
    captured = check_changes(fn, x, y)
    assert captured.writes == (1,)
    results = run(captured, x, y)
    assert results[0] is x and results[1] is y and results[2] is results[3] and results[4] is not x


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.register_buffer("cache", torch.zeros(4, 3))
        self.register_buffer("total", torch.zeros(3))
        self.plain, self.last = torch.zeros(3), torch.zeros(3)

    def forward(self, x):
        self.cache.index_copy_(0, self.steps[None], x[:1])
        self.steps += 1
        self.total += x.sum(0)
        self.plain.sub_(1)
        previous = self.last.clone()
        self.last.add_(x[0])
        return x + self.cache.sum(0) + self.total + self.plain, previous


@pytest.mark.parametrize(
    ("model", "writes"),
    [
        (Counter(), {"steps", "cache", "total", "plain", "last"}),
        (nn.BatchNorm1d(3), {"running_mean", "running_var", "num_batches_tracked"}),
    ],
)
def test_buffers_change_as_in_eager(model, writes):
    eager, x = copy.deepcopy(model), torch.randn(5, 3)
    captured = capture(model, (x,), {})
    assert set(captured.writes) == writes
    for _ in range(2):
        assert_same(run(captured, x), eager(x))
        assert_same(model.state_dict(), eager.state_dict())


def test_a_write_to_overlapping_elements_is_refused():
    with pytest.raises(FuserError, match="overlap"):
        capture(lambda x: x.unfold(0, 3, 1).add_(1), (torch.ones(6),), {})


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.unfold(1, 3, 2).abs_(),
        lambda y: y.t().unfold(0, 4, 3).clamp_(-0.5, 0.5),
        lambda y: y[1:].unfold(1, 2, 1)[:, 1::2].fill_(3),
        lambda y: y.as_strided((2, 3), (3, 2)).add_(torch.arange(3)),  # interleaved, but apart
    ],
)
def test_a_write_to_windows_that_has_one_right_result(change):
    check_changes(lambda x: (change(y := x + x), y), torch.randn(3, 8))


WIDTHS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float64)


@pytest.mark.parametrize("viewed_as", [*WIDTHS[:-1], torch.bool], ids=str)
@pytest.mark.parametrize("stored", [*WIDTHS, torch.float32, torch.bfloat16], ids=str)
def test_a_write_through_a_view_of_another_width(stored, viewed_as):
    def fn(x, y):
        view, watcher = x.view(viewed_as), x.view(torch.uint8)[:, 3::2]
        view[1:, ::2] = y.view(viewed_as)[1:, ::2]
        return watcher + 0, y.view(torch.bool).view(torch.int16) + 0

    check_changes(fn, *(torch.rand(3, 16).mul(100).to(stored) for _ in range(2)))


def test_bytes_written_into_a_bool_tensor_are_refused():
    with pytest.raises(FuserError, match="viewed as uint8"):
        capture(lambda x: x.view(torch.uint8).fill_(5), (torch.ones(4, dtype=torch.bool),), {})


def test_state_that_grows_is_refused():
    class History(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.zeros(3)

        def forward(self, x):
            self.last = torch.cat([self.last, x])
            return self.last * 2

    with pytest.raises(FuserError, match="last"):
        capture(History(), (torch.ones(3),), {})


@pytest.mark.parametrize(
    "idle",
    [
        lambda x: nn.functional.dropout(x, training=False),
        lambda x: nn.functional.dropout(x, 0.0),
        lambda x: torch.dropout(x[1:], 0.5, False),
        nn.Dropout2d().eval(),
        nn.AlphaDropout().eval(),
        nn.ChannelShuffle(1),
        lambda x: x.unsafe_chunk(2)[0],
        lambda x: nn.functional.interpolate(x, scale_factor=1.0),
    ],
)
def test_an_op_with_nothing_to_do_returns_its_input_only_where_eager_does(idle):
    def function(x):
        idle(x).mul_(2)
        return x + 1

    ours = torch.randn(2, 3, 4, 4)
    theirs = ours.clone()
    assert_same((run(capture(function, (ours,), {}), ours), ours), (function(theirs), theirs))


def written_through_a_window(x):
    y = x.sin()
    y[1].as_strided((2, 2), (1, 7)).mul_(2)
    return y


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[1].as_strided((2, 2), (1, 7)) + 1,
        lambda x: x.sin()[1].as_strided((2, 2), (1, 13), 2) + 1,
        lambda x: x.sin()[1].as_strided_((2, 2), (1, 7)) + 1,
        lambda x: torch.as_strided_copy(x.sin()[1:], (2, 2), (1, 3), 8),
        lambda x: torch.as_strided_scatter(x.sin()[1:], x[:2, :2], (2, 2), (1, 3), 8),
        written_through_a_window,
    ],
)
def test_as_strided_sees_the_whole_of_a_tensors_memory(fn):
    check(fn, torch.randn(6, 6)[2:])


@pytest.mark.parametrize(
    ("x", "offset", "message"),
    [
        (torch.ones(6, 6)[2:], 13, "storage_offset"),
        (torch.ones(6, 6)[:, ::2], None, "outside its tensor"),
        (torch.ones(6, 6)[0], None, "outside its tensor"),
        (torch.ones(6, 6, dtype=torch.complex64)[0], None, "outside its tensor"),
    ],
)
def test_as_strided_is_refused_the_memory_that_a_plan_lacks(x, offset, message):
    with pytest.raises(FuserError, match=message):
        capture(lambda x: x.as_strided((2, 2), (1, 7), offset) + 1, (x,), {})
