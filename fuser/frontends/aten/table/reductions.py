"""Reductions and running totals."""

import math
from functools import partial

import torch

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib.arguments import Axes, axes_of, axis_of
from fuser.frontends.oplib.reductions import extreme, logsumexp, running, total, vector_norm
from fuser.frontends.oplib.shapes import flatten
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import Scalar

lowers("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")(vector_norm)
lowers("logsumexp")(logsumexp)


def position_of(op: str, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    if dim is None or not x.rank:
        return ops.reshape(ops.arg_reduce(op, flatten(x), 0), (1,) * x.rank * keepdim)
    return ops.arg_reduce(op, x, axis_of(x, dim), keepdim=keepdim)


def extreme_and_position(op: str, x: Node, dim: int, keepdim: bool) -> tuple[Node, Node]:
    return extreme(op, x, dim, keepdim), position_of(op, x, dim, keepdim)


def truth(op: str, x: Node, dims: Axes = None, keepdim: bool = False) -> Node:
    over = [] if dims in ([], ()) else axes_of(x, dims)
    result = ops.reduce(op, ops.cast(x, torch.bool), over, keepdim=keepdim)
    if not x.numel:
        result = ops.full(result.shape, op == "min", torch.bool)
    return ops.cast(result, torch.uint8) if x.dtype == torch.uint8 else result


for _op in ("sum", "prod", "mean"):
    lowers(_op)(partial(total, _op))
for _op in ("max", "min"):
    lowers(f"a{_op} {_op}.default")(partial(extreme, _op))
    lowers(f"arg{_op}")(partial(position_of, _op))
    lowers(f"{_op}.dim")(partial(extreme_and_position, _op))
lowers("any")(partial(truth, "max"))
lowers("all")(partial(truth, "min"))
lowers("cumsum")(partial(running, "sum"))
lowers("cumprod")(partial(running, "prod"))


def spread(
    name: str, x: Node, dims: Axes = None, *, correction: Scalar = 1, keepdim: bool = False
) -> Node | tuple[Node, Node]:
    """var, std, var_mean or std_mean."""
    over, wide = axes_of(x, dims), ops.widen(x)
    count = math.prod(x.shape[axis] for axis in over)
    result = ops.reduce("var", wide, over, keepdim=keepdim)
    if correction:
        result = ops.mul(result, count / (count - correction) if count > correction else math.inf)
    result = ops.cast(ops.apply("sqrt", result) if name.startswith("std") else result, x.dtype)
    if not name.endswith("mean"):
        return result
    return result, ops.cast(ops.reduce("mean", wide, over, keepdim=keepdim), x.dtype)


def spread_along(
    name: str, x: Node, dims: Axes, unbiased: bool, keepdim: bool
) -> Node | tuple[Node, Node]:
    return spread(name, x, dims, correction=unbiased, keepdim=keepdim)


def spread_of_all(name: str, x: Node, unbiased: bool) -> Node | tuple[Node, Node]:
    return spread(name, x, correction=unbiased)


for _op in ("var", "std", "var_mean", "std_mean"):
    lowers(f"{_op}.correction")(partial(spread, _op))
    lowers(f"{_op}.dim")(partial(spread_along, _op))
    lowers(f"{_op}.default")(partial(spread_of_all, _op))
