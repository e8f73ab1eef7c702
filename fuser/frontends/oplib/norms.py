"""Normalisation layers."""

from collections.abc import Sequence

import torch

from fuser.frontends.oplib.activations import rounded_once
from fuser.frontends.oplib.arguments import along
from fuser.ir import ops
from fuser.ir.nodes import Node


def _affine(wide: Node, scale: Node | None, shift: Node | None, dtype: torch.dtype) -> Node:
    if scale is not None:
        wide = ops.mul(wide, ops.cast(scale, wide.dtype))
    if shift is not None:
        wide = ops.add(wide, ops.cast(shift, wide.dtype))
    return ops.cast(wide, dtype)


def _channel_affine(wide: Node, scale: Node | None, shift: Node | None, dtype: torch.dtype) -> Node:
    scale, shift = (v and along(ops.cast(v, wide.dtype), 1, wide.rank) for v in (scale, shift))
    return _affine(wide, scale, shift, dtype)


def layer_norm(
    x: Node,
    shape: Sequence[int],
    scale: Node | None,
    shift: Node | None,
    epsilon: float,
    cudnn: bool = False,
) -> Node:
    return _affine(ops.standardise(x, range(-len(shape), 0), epsilon), scale, shift, x.dtype)


def rms_norm(
    x: Node, shape: Sequence[int], scale: Node | None = None, epsilon: float | None = None
) -> Node:
    wide = ops.widen(x)
    epsilon = torch.finfo(wide.dtype).eps if epsilon is None else epsilon
    square = ops.reduce("mean", ops.mul(wide, wide), range(-len(shape), 0), keepdim=True)
    return _affine(
        ops.mul(wide, ops.apply("rsqrt", ops.add(square, epsilon))), scale, None, x.dtype
    )


def grouped(x: Node, groups: int) -> Node:
    return ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def group_norm(
    x: Node,
    groups: int,
    scale: Node | None,
    shift: Node | None,
    epsilon: float,
    cudnn: bool = False,
) -> Node:
    standard = ops.standardise(grouped(x, groups), range(2, x.rank + 1), epsilon)
    return _channel_affine(ops.reshape(standard, x.shape), scale, shift, x.dtype)


def batch_norm(
    x: Node,
    scale: Node | None,
    shift: Node | None,
    mean: Node | None,
    var: Node | None,
    training: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool = False,
) -> Node:
    """Without the new values of its running statistics."""
    if training or mean is None or var is None:
        standard = ops.standardise(x, [0, *range(2, x.rank)], epsilon)
        return _channel_affine(standard, scale, shift, x.dtype)
    wide = ops.widen(x)
    gain = ops.apply("rsqrt", ops.add(ops.cast(var, wide.dtype), epsilon))
    gain = _affine(gain, scale, None, wide.dtype)
    offset = ops.mul(ops.cast(mean, wide.dtype), gain)
    offset = ops.sub(ops.cast(shift, wide.dtype) if shift else 0, offset)
    return _channel_affine(wide, gain, offset, x.dtype)


@rounded_once
def local_response_norm(
    x: Node, neighbours: tuple[int, int], alpha: float, beta: float, bias: float
) -> Node:
    """`neighbours` counts the channels before and after each one that share its statistic."""
    size, squares = sum(neighbours) + 1, ops.transpose(ops.mul(x, x), 1, -1)
    nearby = ops.transpose(ops.pool("sum", squares, [size], [1], [neighbours]), 1, -1)
    return ops.div(x, ops.apply("pow", ops.add(ops.mul(nearby, alpha / size), bias), beta))


def statistics(x: Node, over: Sequence[int], epsilon: float) -> tuple[Node, Node]:
    """The mean and the reciprocal deviation."""
    mean, var = (ops.reduce(op, ops.widen(x), over, keepdim=True) for op in ("mean", "var"))
    return mean, ops.apply("rsqrt", ops.add(var, epsilon))
