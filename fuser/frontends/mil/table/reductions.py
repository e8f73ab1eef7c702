"""Reductions, norms and softmax."""

from collections.abc import Callable
from functools import partial

import torch

from fuser.frontends.mil.table.registry import axes_of, axis_of, chosen, lowers, require
from fuser.frontends.oplib import norms, reductions
from fuser.frontends.oplib.activations import rounded_once
from fuser.ir import ops
from fuser.ir.nodes import Node

Step = Callable[[Node], Node]


def _same(x: Node) -> Node:
    return x


def _square(x: Node) -> Node:
    return ops.mul(x, x)


# The reduction, what is done to each element first, and what is done to the total.
_REDUCTIONS: dict[str, tuple[str, Step, Step]] = {
    **{op: (op, _same, _same) for op in ("sum", "prod", "max", "min", "mean")},
    "sum_square": ("sum", _square, _same),
    "l1_norm": ("sum", partial(ops.apply, "abs"), _same),
    "l2_norm": ("sum", _square, partial(ops.apply, "sqrt")),
    "log_sum": ("sum", _same, partial(ops.apply, "log")),
}


def _reduce(name: str, x: Node, axes: list[int] | None = None, keep_dims: bool = False) -> Node:
    op, before, after = _REDUCTIONS[name]
    terms = x if before is _same and after is _same else ops.widen(x)
    if not x.dtype.is_floating_point and (op == "mean" or after is not _same):
        terms = ops.cast(x, torch.float64)
    total = ops.reduce(op, before(terms), axes_of(x.rank, axes), keepdim=keep_dims)
    return ops.cast(after(total), x.dtype)


def _position(
    op: str, x: Node, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Node:
    dtype = chosen(output_dtype, {"int32": torch.int32, "uint16": torch.uint16})
    return ops.cast(ops.arg_reduce(op, x, axis_of(x.rank, axis), keepdim=keep_dims), dtype)


for _name in _REDUCTIONS:
    lowers(f"reduce_{_name}")(partial(_reduce, _name))
for _name in ("max", "min"):
    lowers(f"reduce_arg{_name}")(partial(_position, _name))


@lowers("reduce_log_sum_exp")
def log_sum_exp(x: Node, axes: list[int] | None = None, keep_dims: bool = False) -> Node:
    return ops.cast(reductions.logsumexp(x, axes_of(x.rank, axes), keep_dims), x.dtype)


@lowers("cumsum")
def cumsum(x: Node, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Node:
    axis = axis_of(x.rank, axis)
    flipped = [axis] * reverse
    x = ops.flip(x, flipped)
    if exclusive:
        x = ops.pad(x, [(1, -1)] + [(0, 0)] * (x.rank - axis - 1))
    return ops.flip(ops.cumulative("sum", x, axis), flipped)


@lowers("softmax")
def softmax(x: Node, axis: int = -1) -> Node:
    return ops.softmax(x, axis_of(x.rank, axis))


@lowers("layer_norm")
def layer_norm(
    x: Node,
    axes: list[int] | None = None,
    gamma: Node | None = None,
    beta: Node | None = None,
    epsilon: float = 1e-5,
) -> Node:
    over = sorted(axes_of(x.rank, axes))
    result = ops.standardise(x, over, epsilon)
    for combine, vector in ((ops.mul, gamma), (ops.add, beta)):
        if vector is not None:
            result = combine(result, ops.broadcast(ops.cast(vector, result.dtype), x.shape, over))
    return ops.cast(result, x.dtype)


@lowers("batch_norm")
def batch_norm(
    x: Node,
    mean: Node,
    variance: Node,
    gamma: Node | None = None,
    beta: Node | None = None,
    epsilon: float = 1e-5,
) -> Node:
    return norms.batch_norm(x, gamma, beta, mean, variance, False, 0, epsilon)


@lowers("instance_norm")
def instance_norm(
    x: Node, gamma: Node | None = None, beta: Node | None = None, epsilon: float = 1e-5
) -> Node:
    return norms.group_norm(x, x.shape[1], gamma, beta, epsilon)


@lowers("l2_norm")
@rounded_once
def l2_norm(x: Node, epsilon: float = 1e-6) -> Node:
    total = ops.reduce("sum", _square(x), axes_of(x.rank, [-3, -2, -1]), keepdim=True)
    return ops.mul(x, ops.apply("rsqrt", ops.add(total, epsilon)))


@lowers("local_response_norm")
@rounded_once
def local_response_norm(
    x: Node, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Node:
    require(size > 0, "its size is not positive")
    squares = ops.transpose(_square(x), 1, -1)
    nearby = ops.pool("sum", squares, [size], [1], [(size // 2, (size - 1) // 2)])
    scale = ops.add(ops.mul(ops.transpose(nearby, 1, -1), alpha / size), k)
    return ops.div(x, ops.apply("pow", scale, beta))
