"""Normalisation layers."""

import math
from collections.abc import Sequence

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.norms import (
    batch_norm,
    group_norm,
    grouped,
    layer_norm,
    rms_norm,
    statistics,
)
from fuser.frontends.oplib.reductions import vector_norm
from fuser.ir import ops
from fuser.ir.nodes import Node

lowers("layer_norm")(layer_norm)
lowers("rms_norm")(rms_norm)
lowers("group_norm")(group_norm)


@lowers("native_layer_norm")
def native_layer_norm(
    x: Node, shape: Sequence[int], scale: Node | None, shift: Node | None, epsilon: float
) -> tuple[Node, ...]:
    result = layer_norm(x, shape, scale, shift, epsilon)
    return result, *statistics(x, range(-len(shape), 0), epsilon)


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
    moments = statistics(grouped(x, groups), range(2, x.rank + 1), epsilon)
    result = group_norm(x, groups, scale, shift, epsilon)
    return result, *(ops.reshape(statistic, (batch, groups)) for statistic in moments)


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
