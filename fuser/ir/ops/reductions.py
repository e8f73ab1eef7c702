"""Reductions, and the norms and softmax that are spelled with them."""

import math
from collections.abc import Callable, Sequence

import torch

from fuser.ir.bounds import at_least
from fuser.ir.index import axes
from fuser.ir.nodes import Node, Reduce
from fuser.ir.ops.elementwise import add, apply, cast, div, mul, sub, where, widen
from fuser.ir.ops.leaves import full, iota
from fuser.ir.ops.views import narrow, pad, reshape, transpose, view, windows
from fuser.ir.scalar import FLOATS, reduction_identity

_LONGEST_DIRECT_SCAN, _SCAN_BLOCK = 4096, 32


def reduce(op: str, x: Node, over: Sequence[int], *, keepdim: bool = False) -> Node:
    """sum, prod, max, min, mean or var (biased), in `x`'s type. On bools, max is any, min all."""
    if x.dtype == torch.bool:
        return cast(reduce(op, cast(x, torch.uint8), over, keepdim=keepdim), torch.bool)
    if x.dtype == torch.uint64 and op in ("max", "min"):  # which PyTorch cannot reduce
        ordered = cast(apply("xor", x, 1 << 63), torch.int64)
        return apply("xor", cast(reduce(op, ordered, over, keepdim=keepdim), x.dtype), 1 << 63)
    over = tuple(sorted({axis % x.rank for axis in over})) if x.rank else ()
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in over)
    if not x.numel:
        empty = math.nan if op in ("mean", "var") else reduction_identity(op, x.dtype)
        result = full(shape, empty, x.dtype)
    elif x.numel == math.prod(shape):
        result = reshape(sub(x, x) if op == "var" else x, shape)
    else:
        result = Reduce(shape=shape, dtype=x.dtype, operands=(x,), op=op, axes=over)
    if keepdim:
        return reshape(result, [1 if axis in over else n for axis, n in enumerate(x.shape)])
    return result


def from_blocks(op: str, merged: Callable[[str, str], Node]) -> Node:
    """A mean or a variance from equal blocks. `merged(a, b)` is the `a` of the blocks' `b`s."""
    return (
        merged("mean", "mean")
        if op == "mean"
        else add(merged("mean", "var"), merged("var", "mean"))
    )


def arg_reduce(op: str, x: Node, axis: int, *, keepdim: bool = False) -> Node:
    """The first position, as int64, of the max or min along `axis`. A NaN counts as either."""
    found = apply("eq", x, reduce(op, x, [axis], keepdim=True))
    if x.dtype in FLOATS:
        found = apply("or", found, apply("ne", x, x))
    positions = where(found, iota(x.shape, axis), x.shape[axis] - 1)
    return reduce("min", positions, [axis], keepdim=keepdim)


def cumulative(op: str, x: Node, axis: int) -> Node:
    """A running sum, prod, max or min. Along a short axis it is one kernel of quadratic work."""
    axis %= x.rank
    if x.shape[axis] > _LONGEST_DIRECT_SCAN:
        return transpose(scan_in_blocks(op, transpose(x, axis, -1)), axis, -1)
    shape = (*x.shape, x.shape[axis])
    *at, earlier = axes(shape)
    reached = at_least(at[axis] - earlier, 0)
    at[axis] = earlier
    return reduce(op, view(x, shape, at, reached, reduction_identity(op, x.dtype)), [-1])


def scan_in_blocks(op: str, x: Node) -> Node:
    """`cumulative` along the last axis in linear work: within blocks, then over their totals."""
    *outer, length = x.shape
    if length <= 8 * _SCAN_BLOCK:
        return cumulative(op, x, -1)
    identity, count = reduction_identity(op, x.dtype), -(-length // _SCAN_BLOCK)
    padded = pad(widen(x), [(0, -length % _SCAN_BLOCK)], identity)
    blocks = reshape(padded, (*outer, count, _SCAN_BLOCK))
    before = pad(scan_in_blocks(op, reduce(op, blocks, [-1])), [(1, -1)], identity)
    combine = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}[op]
    running = apply(combine, reshape(before, (*outer, count, 1)), cumulative(op, blocks, -1))
    return cast(narrow(reshape(running, padded.shape), -1, 0, length), x.dtype)


def pool(
    op: str,
    x: Node,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int] | None = None,
) -> Node:
    """The sum, prod, max or min of windows over the last axes. Padding takes no part."""
    padded = pad(x, padding, reduction_identity(op, x.dtype))
    return reduce(op, windows(padded, size, stride, dilation), range(-len(size), 0))


def softmax(x: Node, axis: int, *, zero_empty_rows: bool = False) -> Node:
    """With `zero_empty_rows`, a row of nothing but -inf gives zeros in place of NaN."""
    wide = widen(x)
    top = reduce("max", wide, [axis], keepdim=True)
    raised = apply("exp", sub(wide, top))
    result = div(raised, reduce("sum", raised, [axis], keepdim=True))
    if zero_empty_rows:
        result = where(apply("eq", top, -math.inf), 0, result)
    return cast(result, x.dtype)


def log_softmax(x: Node, axis: int) -> Node:
    wide = widen(x)
    shifted = sub(wide, reduce("max", wide, [axis], keepdim=True))
    total = reduce("sum", apply("exp", shifted), [axis], keepdim=True)
    return cast(sub(shifted, apply("log", total)), x.dtype)


def standardise(x: Node, over: Sequence[int], epsilon: float) -> Node:
    """`(x - mean) / sqrt(var + epsilon)`, left in fp32 or wider for the affine that follows."""
    wide = widen(x)
    mean, var = (reduce(op, wide, over, keepdim=True) for op in ("mean", "var"))
    return mul(sub(wide, mean), apply("rsqrt", add(var, epsilon)))
