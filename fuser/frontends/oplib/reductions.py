"""Reductions and running totals."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import Axes, at_least_1d, axes_of, float_type
from fuser.frontends.oplib.arithmetic import power
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import FLOATS, Scalar


def _accumulated(x: Node, dtype: torch.dtype | None) -> Node:
    return ops.cast(x, dtype or (x.dtype if x.dtype in FLOATS else torch.int64))


def total(
    op: str, x: Node, dims: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Node:
    require(dtype != torch.bool, "it accumulates in bool")
    return ops.reduce(op, _accumulated(x, dtype), axes_of(x, dims), keepdim=keepdim)


def extreme(op: str, x: Node, dims: Axes = None, keepdim: bool = False) -> Node:
    return ops.reduce(op, x, axes_of(x, dims), keepdim=keepdim)


def running(op: str, x: Node, dim: int, *, dtype: torch.dtype | None = None) -> Node:
    require(dtype != torch.bool, "it accumulates in bool")
    row = at_least_1d(_accumulated(x, dtype))
    return ops.reshape(ops.cumulative(op, row, dim), x.shape)


def vector_norm(
    x: Node,
    order: Scalar | None = None,
    dims: Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Node:
    order, dtype = 2 if order is None else order, dtype or x.dtype
    wide = ops.widen(ops.cast(x, dtype))
    magnitude = wide if order == 2 else ops.apply("abs", wide)
    if math.isinf(order):
        result = extreme("max" if order > 0 else "min", magnitude, dims, keepdim)
    elif order == 0:
        result = total("sum", ops.apply("ne", wide, 0), dims, keepdim)
    else:
        result = power(total("sum", power(magnitude, order), dims, keepdim), 1 / order)
    return ops.cast(result, dtype)


def logsumexp(x: Node, dims: Axes, keepdim: bool) -> Node:
    dtype = float_type(x)
    wide = ops.widen(ops.cast(x, dtype))
    top = extreme("max", wide, dims, keepdim=True)
    top = ops.where(ops.apply("eq", ops.apply("abs", top), math.inf), 0, top)
    logarithm = ops.apply("log", total("sum", ops.apply("exp", ops.sub(wide, top)), dims, keepdim))
    return ops.cast(ops.add(logarithm, ops.reshape(top, logarithm.shape)), dtype)


def scan(op: str, x: Node, axis: int, exclusive: bool, reverse: bool) -> Node:
    """A running sum or product, which may leave out each element itself, or start from the end."""
    flipped = [axis] * reverse
    x = ops.flip(x, flipped)
    if exclusive:
        x = ops.pad(x, [(1, -1)] + [(0, 0)] * (x.rank - axis - 1), op == "prod")
    return ops.flip(ops.cumulative(op, x, axis), flipped)


def _same(x: Node) -> Node:
    return x


def _square(x: Node) -> Node:
    return ops.mul(x, x)


# The reduction, what is done to each element first, and what is done to the total.
NAMED: dict[str, tuple[str, Callable[[Node], Node], Callable[[Node], Node]]] = {
    **{op: (op, _same, _same) for op in ("sum", "prod", "max", "min", "mean")},
    "sum_square": ("sum", _square, _same),
    "l1_norm": ("sum", partial(ops.apply, "abs"), _same),
    "l2_norm": ("sum", _square, partial(ops.apply, "sqrt")),
    "log_sum": ("sum", _same, partial(ops.apply, "log")),
}


def named(name: str, x: Node, over: Sequence[int], keepdim: bool) -> Node:
    """One of `NAMED`, in the type of `x`."""
    op, before, after = NAMED[name]
    terms = x if before is _same and after is _same else ops.widen(x)
    if not x.dtype.is_floating_point and (op == "mean" or after is not _same):
        terms = ops.cast(x, torch.float64)
    return ops.cast(after(ops.reduce(op, before(terms), over, keepdim=keepdim)), x.dtype)
