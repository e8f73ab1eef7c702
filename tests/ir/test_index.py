import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fuser.ir import ops
from fuser.ir.bounds import at_least, below
from fuser.ir.index import as_index, axes, ravel, unravel, variable
from fuser.ir.inverse import invert
from fuser.ir.reference import evaluate_nodes

SHAPE = (6, 4, 15)
GRID = {f"i{axis}": values for axis, values in enumerate(np.indices(SHAPE))}
DIVISORS = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 15, 60])


def _digits(pair, by):
    return tuple(x // by * by + x % by for x in pair)


def _grow(pairs):
    return st.one_of(
        st.builds(lambda a, b: (a[0] + b[0], a[1] + b[1]), pairs, pairs),
        st.builds(lambda a, n: (a[0] * n, a[1] * n), pairs, DIVISORS | st.integers(-4, 0)),
        st.builds(lambda a, n: (a[0] // n, a[1] // n), pairs, DIVISORS),
        st.builds(lambda a, n: (a[0] % n, a[1] % n), pairs, DIVISORS),
        st.builds(_digits, pairs, DIVISORS),
    )


# Each example is an expression beside its values, as NumPy computes them.
EXPRESSIONS = st.recursive(
    st.sampled_from([*zip(axes(SHAPE), GRID.values(), strict=True)])
    | st.integers(-9, 9).map(lambda n: (as_index(n), np.full(SHAPE, n))),
    _grow,
    max_leaves=12,
)


@settings(max_examples=1500)
@given(EXPRESSIONS, st.integers(-20, 60))
def test_expressions_and_bounds_agree_with_numpy(pair, limit):
    index, values = pair
    assert (index.evaluate(GRID) == values).all()
    assert index.low <= values.min() and values.max() <= index.high
    for mask, expected in [
        (below(index, limit), values < limit),
        (at_least(index, limit), values >= limit),
    ]:
        holds = np.full(SHAPE, True)
        for bound in mask:
            holds &= bound.evaluate(GRID)
        assert (holds == expected).all()


@given(st.lists(st.integers(1, 9), max_size=5).map(tuple))
def test_ravel_undoes_unravel(shape):
    flat = variable("flat", math.prod(shape))
    assert ravel(unravel(flat, shape), shape) == flat
    assert unravel(ravel(axes(shape), shape), shape) == axes(shape)


@settings(max_examples=300)
@given(st.data())
def test_chains_of_views_agree_with_numpy_and_invert(data):
    start = expected = np.arange(360).reshape(SHAPE)
    x = node = ops.argument("x", SHAPE, torch.int64)
    for _ in range(data.draw(st.integers(1, 4))):
        shape = data.draw(st.sampled_from([(360,), (2, 3, 4, 15), (24, 3, 5), (10, 36), (8, 45)]))
        order = data.draw(st.permutations(range(len(shape))))
        node = ops.permute(ops.reshape(node, shape), order)
        expected = expected.reshape(shape).transpose(order)
    (got,) = evaluate_nodes([node], {x: torch.from_numpy(start)})
    assert (got.numpy() == expected).all()
    if node is not x and node.source is x:
        assert (expected[tuple(i.evaluate(GRID) for i in node.inverse)] == start).all()


@pytest.mark.parametrize(
    "index", [lambda i: i // 2, lambda i: i % 3, lambda i: i * 0, lambda i: i % 2 * 2 + i // 4]
)
def test_a_view_that_repeats_elements_has_no_inverse(index):
    assert invert((index(axes((6,))[0]),), (6,), (6,)) is None


def test_a_point_that_depends_on_data_has_no_inverse():
    assert invert((variable("gathered", 6),), (6,), (6,)) is None


def _values(point, shape):
    grid = {f"i{axis}": values for axis, values in enumerate(np.indices(shape))}
    return tuple(np.broadcast_to(index.evaluate(grid), shape) for index in point)


@st.composite
def displaced_points(draw):
    """A rearrangement, with carries between its axes that leave the flat offset as it was."""
    shapes = st.sampled_from([(24,), (2, 12), (4, 6), (3, 2, 4), (2, 1, 3, 4), (6, 2, 2)])
    shape, source = draw(shapes), draw(shapes)
    order = draw(st.permutations(range(len(shape))))
    flat = ravel([axes(shape)[a] for a in order], [shape[a] for a in order])
    point = list(unravel(flat, source))
    for axis in range(1, len(source)):
        carry = draw(st.sampled_from([0, 0, 1, -1, point[axis - 1], *axes(shape)]))
        point[axis - 1] -= carry
        point[axis] += carry * source[axis]
    point[-1] += draw(st.sampled_from([0, 0, 0, 1, -1]))
    return tuple(point), shape, source


@settings(max_examples=400)
@given(displaced_points())
def test_only_a_point_that_stays_inside_its_source_has_an_inverse(drawn):
    point, shape, source = drawn
    values = _values(point, shape)
    in_range = all(v.min() >= 0 and v.max() < n for v, n in zip(values, source, strict=True))
    inverse = invert(point, shape, source)
    if inverse is not None:
        assert in_range
        back = _values(inverse, source)
        assert (np.stack([v[back] for v in values]) == np.indices(source)).all()


@given(st.lists(st.tuples(st.integers(-2, 2), st.integers(-2, 2)), min_size=2, max_size=2))
def test_a_padded_view_has_an_inverse_only_if_nothing_is_padded_or_cropped(padding):
    x = ops.argument("x", (6, 6), torch.float32)
    padded = ops.pad(ops.transpose(x), padding)
    inverse = invert(padded.index, padded.shape, x.shape)
    assert (inverse is not None) == (padding == [(0, 0), (0, 0)])


def test_the_first_part_of_a_concatenation_read_past_its_end_has_no_inverse():
    row, column = axes((2, 6))
    assert invert((row * 2, column), (2, 6), (4, 3)) is None
