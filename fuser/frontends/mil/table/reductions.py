"""Reductions, norms and softmax."""

from functools import partial

import torch

from fuser.frontends.mil.table.registry import lowers, require
from fuser.frontends.oplib import norms, reductions
from fuser.frontends.oplib.activations import rounded_once
from fuser.frontends.oplib.attributes import checked_axes, checked_axis, chosen
from fuser.ir import ops
from fuser.ir.nodes import Node


def _reduce(name: str, x: Node, axes: list[int] | None = None, keep_dims: bool = False) -> Node:
    return reductions.named(name, x, checked_axes(x.rank, axes), keep_dims)


def _position(
    op: str, x: Node, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Node:
    dtype = chosen(output_dtype, {"int32": torch.int32, "uint16": torch.uint16})
    return ops.cast(ops.arg_reduce(op, x, checked_axis(x.rank, axis), keepdim=keep_dims), dtype)


for _name in reductions.NAMED:
    lowers(f"reduce_{_name}")(partial(_reduce, _name))
for _name in ("max", "min"):
    lowers(f"reduce_arg{_name}")(partial(_position, _name))


@lowers("reduce_log_sum_exp")
def log_sum_exp(x: Node, axes: list[int] | None = None, keep_dims: bool = False) -> Node:
    return ops.cast(reductions.logsumexp(x, checked_axes(x.rank, axes), keep_dims), x.dtype)


@lowers("cumsum")
def cumsum(x: Node, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Node:
    return reductions.scan("sum", x, checked_axis(x.rank, axis), exclusive, reverse)


@lowers("softmax")
def softmax(x: Node, axis: int = -1) -> Node:
    return ops.softmax(x, checked_axis(x.rank, axis))


@lowers("layer_norm")
def layer_norm(
    x: Node,
    axes: list[int] | None = None,
    gamma: Node | None = None,
    beta: Node | None = None,
    epsilon: float = 1e-5,
) -> Node:
    over = sorted(checked_axes(x.rank, axes))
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
    total = ops.reduce("sum", ops.mul(x, x), checked_axes(x.rank, [-3, -2, -1]), keepdim=True)
    return ops.mul(x, ops.apply("rsqrt", ops.add(total, epsilon)))


@lowers("local_response_norm")
def local_response_norm(
    x: Node, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Node:
    require(size > 0, "its size is not positive")
    return norms.local_response_norm(x, (size // 2, (size - 1) // 2), alpha, beta, k)
