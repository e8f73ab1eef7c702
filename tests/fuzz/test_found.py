"""The smallest program of each kind of fault that has been found, with its neighbours."""

import pytest
import torch

import fuser

HALVES = (torch.float16, torch.bfloat16)


def assert_matches_eager(function, *inputs, **tolerances):
    actual = fuser.compile(function)(*inputs)
    torch.testing.assert_close(actual, function(*inputs), equal_nan=True, **tolerances)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_half_is_true_unless_it_is_a_zero(dtype):
    x = torch.tensor([0.0, -0.0, 0.25, -3, torch.nan], dtype=dtype)
    assert_matches_eager(lambda x: (x.bool(), (x * x).bool()), x)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("extreme", [torch.amax, torch.amin])
@pytest.mark.parametrize("producer", [torch.matmul, lambda x, w: x * w[0]], ids=["matmul", "mul"])
def test_a_value_computed_in_two_kernels_agrees_with_its_own_extreme(producer, extreme, dtype):
    def function(x, w):
        y = producer(x, w)
        z = y * 3.3
        top = extreme(z, -1, keepdim=True)
        beyond = (top - z if extreme is torch.amax else z - top).sqrt().sum(0)
        return y, top, (z == top).sum(0), beyond

    *_, found, beyond = fuser.compile(function)(*torch.randn(2, 40, 40, dtype=dtype))
    assert found.sum() >= 40
    assert not beyond.isnan().any()


@pytest.mark.parametrize("between", [lambda x: x, torch.sin], ids=["views", "views and maps"])
@pytest.mark.parametrize("start", [torch.clone, lambda x: x @ x.T @ x], ids=["input", "epilogue"])
def test_a_long_chain_of_views_that_divide_is_planned_in_pieces(start, between):
    """Composed into one index, it would have some 3**25 terms."""

    def function(x):
        x = start(x)
        for _ in range(25):
            x = between(x.reshape(6, 10, 7).permute(2, 0, 1).reshape(15, 28).T)
        return x * 2

    assert_matches_eager(function, torch.randn(20, 21) / 4)


FAR_APART = {
    "pointwise": lambda w, ids: w + 1,
    "rows": lambda w, ids: w.sum(0),
    "matmul": lambda w, ids: w.half() @ w.half().T,
    "gather": lambda w, ids: w[ids],
}


@pytest.mark.parametrize("name", FAR_APART)
def test_offsets_past_32_bits(name):
    """Of the weight's 4 GiB, only three pages are ever touched."""
    weight = torch.empty_strided((3, 16), ((1 << 31) - 16, 1), dtype=torch.int8).random_(8)
    assert_matches_eager(lambda ids: FAR_APART[name](weight, ids), torch.tensor([2, 0]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64, torch.bool], ids=str)
def test_every_bit_is_inverted(dtype):
    assert_matches_eager(torch.bitwise_not, torch.tensor([0, 1, 127, -1]).to(dtype))


def test_an_empty_value_is_not_frozen_if_it_follows_from_an_argument():
    kernel = torch.randn(1, 0, 2, 2)

    def function(x, bias):
        return torch.conv2d(x, kernel, bias, padding=1)

    inputs = torch.randn(6, 0, 0, 4), torch.randn(1)
    torch.testing.assert_close(fuser.compile(function, freeze=True)(*inputs), function(*inputs))


def two_halves_changed(scores, grid):
    flat = scores.sigmoid()
    boxes = flat.view(5, 3, 4)
    boxes[..., :2] += grid
    boxes[..., 2:] = boxes[..., 2:].exp()
    return boxes[..., :2] - boxes[..., 2:] / 2, flat


def joined_and_sliced_again(x):
    y = x.tanh()
    a, b, c = y.view(3, 12, 3).chunk(3, 1)
    z = torch.cat([a * 2, b.exp(), c.exp()], 1).reshape(9, 12) * 3
    a, b, _ = z.view(3, 12, 3).chunk(3, 1)
    return (b * a).sum(-1), z, y


def test_a_value_read_out_of_range_under_a_mask_is_not_stored_from_there():
    assert_matches_eager(two_halves_changed, torch.randn(5, 12), torch.randn(5, 1, 2))
    assert_matches_eager(joined_and_sliced_again, torch.randn(9, 12))


@pytest.mark.parametrize(
    "reader",
    [lambda x, w: x @ w, lambda x, w: x.softmax(-1), lambda x, w: (x @ w) * (x @ w.T)],
    ids=["matmul", "softmax", "gate"],
)
def test_a_reader_of_one_part_of_a_concatenation_does_not_compute_the_others(reader):
    def function(x, y, w):
        return reader(torch.cat([x, y @ w.T]).tanh()[:8], w)

    assert_matches_eager(function, *torch.randn(3, 16, 16) / 4)
