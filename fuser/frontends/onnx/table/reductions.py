"""Reductions, running totals and softmax."""

import math
from collections.abc import Callable
from functools import partial

import torch

from fuser.frontends.onnx.table.registry import Site, lowers
from fuser.frontends.oplib import reductions
from fuser.frontends.oplib.attributes import checked_axes, checked_axis
from fuser.ir import ops
from fuser.ir.nodes import Node

_NAMED = {
    **{name: name.lower() for name in ("Sum", "Prod", "Max", "Min", "Mean")},
    "SumSquare": "sum_square",
    "L1": "l1_norm",
    "L2": "l2_norm",
    "LogSum": "log_sum",
}


def _reduce(
    function: Callable[[Node, list[int], bool], Node],
    x: Node,
    axes: list[int] | None = None,
    *,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Node:
    return function(
        x, checked_axes(x.rank, axes or ([] if noop_with_empty_axes else None)), keepdims
    )


def _log_sum_exp(x: Node, over: list[int], keepdims: bool) -> Node:
    return ops.cast(reductions.logsumexp(x, over, keepdims), x.dtype) if over else x


def _position(
    op: str, x: Node, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Node:
    axis = checked_axis(x.rank, axis)
    found = ops.arg_reduce(op, ops.flip(x, [axis] * select_last_index), axis, keepdim=keepdims)
    return ops.sub(x.shape[axis] - 1, found) if select_last_index else found


def _scan(op: str, x: Node, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Node:
    return reductions.scan(op, x, checked_axis(x.rank, axis), exclusive, reverse)


def _hardmax(x: Node, axis: int) -> Node:
    first = ops.arg_reduce("max", x, axis, keepdim=True)
    return ops.cast(ops.apply("eq", ops.iota(x.shape, axis, torch.int64), first), x.dtype)


def _along_rows(
    function: Callable[[Node, int], Node], x: Node, *, axis: int | None = None, site: Site
) -> Node:
    """Before opset 13 a row is all the axes from `axis` on."""
    if site.opset >= 13:
        return function(x, checked_axis(x.rank, -1 if axis is None else axis))
    axis = checked_axis(x.rank, 1 if axis is None else axis)
    rows = ops.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return ops.reshape(function(rows, axis), x.shape)


for _name, _kind in _NAMED.items():
    lowers(f"Reduce{_name}")(partial(_reduce, partial(reductions.named, _kind)))
lowers("ReduceLogSumExp")(partial(_reduce, _log_sum_exp))
lowers("ArgMax")(partial(_position, "max"))
lowers("ArgMin")(partial(_position, "min"))
lowers("CumSum")(partial(_scan, "sum"))
lowers("CumProd")(partial(_scan, "prod"))
lowers("Softmax")(partial(_along_rows, ops.softmax))
lowers("LogSoftmax")(partial(_along_rows, ops.log_softmax))
lowers("Hardmax")(partial(_along_rows, _hardmax))
