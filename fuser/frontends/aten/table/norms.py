"""Normalisation layers."""

import math
from collections.abc import Sequence

import torch

from fuser.frontends.aten.table.arguments import along
from fuser.frontends.aten.table.reductions import vector_norm
from fuser.frontends.aten.table.registry import lowers, require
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


def _statistics(x: Node, over: Sequence[int], epsilon: float) -> tuple[Node, Node]:
    """The mean and the reciprocal deviation, which the `native` forms also return."""
    mean, var = (ops.reduce(op, ops.widen(x), over, keepdim=True) for op in ("mean", "var"))
    return mean, ops.apply("rsqrt", ops.add(var, epsilon))


@lowers("layer_norm")
def layer_norm(
    x: Node,
    shape: Sequence[int],
    scale: Node | None,
    shift: Node | None,
    epsilon: float,
    cudnn: bool = False,
) -> Node:
    return _affine(ops.standardise(x, range(-len(shape), 0), epsilon), scale, shift, x.dtype)


@lowers("native_layer_norm")
def native_layer_norm(
    x: Node, shape: Sequence[int], scale: Node | None, shift: Node | None, epsilon: float
) -> tuple[Node, ...]:
    result = layer_norm(x, shape, scale, shift, epsilon)
    return result, *_statistics(x, range(-len(shape), 0), epsilon)


@lowers("rms_norm")
def rms_norm(
    x: Node, shape: Sequence[int], scale: Node | None = None, epsilon: float | None = None
) -> Node:
    wide = ops.widen(x)
    epsilon = torch.finfo(wide.dtype).eps if epsilon is None else epsilon
    square = ops.reduce("mean", ops.mul(wide, wide), range(-len(shape), 0), keepdim=True)
    return _affine(
        ops.mul(wide, ops.apply("rsqrt", ops.add(square, epsilon))), scale, None, x.dtype
    )


def _grouped(x: Node, groups: int) -> Node:
    return ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@lowers("group_norm")
def group_norm(
    x: Node,
    groups: int,
    scale: Node | None,
    shift: Node | None,
    epsilon: float,
    cudnn: bool = False,
) -> Node:
    standard = ops.standardise(_grouped(x, groups), range(2, x.rank + 1), epsilon)
    return _channel_affine(ops.reshape(standard, x.shape), scale, shift, x.dtype)


@lowers("native_group_norm")
def native_group_norm(
    x: Node,
    scale: Node | None,
    shift: Node | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    epsilon: float,
) -> tuple[Node, ...]:
    statistics = _statistics(_grouped(x, groups), range(2, x.rank + 1), epsilon)
    result = group_norm(x, groups, scale, shift, epsilon)
    return result, *(ops.reshape(statistic, (batch, groups)) for statistic in statistics)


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


@lowers("batch_norm")
def updating_batch_norm(
    x: Node,
    scale: Node | None,
    shift: Node | None,
    mean: Node | None,
    var: Node | None,
    training: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool = False,
) -> tuple[Node, ...]:
    updated = _updated(x, [0, *range(2, x.rank)], mean, var, momentum) if training else []
    return batch_norm(x, scale, shift, mean, var, training, momentum, epsilon), *updated


def _updated(
    x: Node, over: Sequence[int], mean: Node | None, var: Node | None, momentum: float
) -> list[Node]:
    """Running statistics, moved toward those along `over`, which are averaged over the batch."""
    count, updated = math.prod(x.shape[axis] for axis in over), []
    for op, running in (("mean", mean), ("var", var)):
        if running is not None:
            require(count > 1 and x.numel, "it has too few elements for statistics")
            own = ops.reduce(op, ops.widen(x), over)
            own = ops.reduce("mean", own, [0]) if own.rank > 1 else own
            step = ops.mul(own, momentum * (count / (count - 1) if op == "var" else 1))
            kept = ops.mul(ops.cast(running, own.dtype), 1 - momentum)
            updated.append(ops.cast(ops.add(kept, step), running.dtype))
    return updated


@lowers("native_batch_norm _native_batch_norm_legit.default")
def native_batch_norm(
    x: Node,
    scale: Node | None,
    shift: Node | None,
    mean: Node | None,
    var: Node | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Node | None, ...]:
    result, *updated = updating_batch_norm(x, scale, shift, mean, var, training, momentum, epsilon)
    return result, None, None, *updated


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_no_training(
    x: Node,
    scale: Node | None,
    shift: Node | None,
    mean: Node,
    var: Node,
    momentum: float,
    epsilon: float,
) -> tuple[Node | None, ...]:
    return native_batch_norm(x, scale, shift, mean, var, False, momentum, epsilon)


@lowers("instance_norm")
def instance_norm(
    x: Node,
    scale: Node | None,
    shift: Node | None,
    mean: Node | None,
    var: Node | None,
    own_statistics: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool,
) -> tuple[Node, ...]:
    if own_statistics or (mean is None and var is None):
        updated = _updated(x, range(2, x.rank), mean, var, momentum)
        return group_norm(x, x.shape[1], scale, shift, epsilon), *updated
    return (batch_norm(x, scale, shift, mean, var, False, momentum, epsilon),)


@lowers("_weight_norm")
def weight_norm(direction: Node, magnitude: Node, dim: int) -> Node:
    wide = ops.widen(direction)
    # -1 is not the last axis here: it asks for the norm of the whole tensor.
    over = [axis for axis in range(wide.rank) if dim == -1 or axis != dim % wide.rank]
    require(math.prod(wide.shape) and over, "it normalises single elements")
    gain = ops.div(ops.cast(magnitude, wide.dtype), vector_norm(wide, 2, over, keepdim=True))
    return ops.cast(ops.mul(wide, gain), direction.dtype)
