"""Normalisation layers. Statistics are always in fp32 or wider, whatever `stash_type` asks."""

import torch

from fuser.frontends.onnx.table.registry import RUNTIME, Site, lowers
from fuser.frontends.onnx.tensors import dtype_of
from fuser.frontends.oplib import norms, reductions, require
from fuser.frontends.oplib.attributes import checked_axis
from fuser.frontends.oplib.shapes import flatten, movedim
from fuser.ir import ops
from fuser.ir.nodes import Node


@lowers("LayerNormalization")
def layer_norm(
    x: Node,
    scale: Node,
    shift: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    axis = checked_axis(x.rank, axis)
    statistics = norms.statistics(x, range(axis, x.rank), epsilon)
    result = norms.layer_norm(x, x.shape[axis:], scale, shift, epsilon)
    return [result, *(ops.cast(each, dtype_of(stash_type)) for each in statistics)]


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    shape = x.shape[checked_axis(x.rank, axis) :]
    return ops.cast(norms.rms_norm(ops.widen(x), shape, scale, epsilon), scale.dtype)


@lowers("BatchNormalization")
def batch_norm(
    x: Node,
    scale: Node,
    shift: Node,
    mean: Node,
    var: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
    site: Site,
) -> Node:
    require(not training_mode and not any(site.outputs[1:]), "it is in training mode")
    return norms.batch_norm(x, scale, shift, mean, var, False, 0, epsilon)


@lowers("InstanceNormalization")
def instance_norm(x: Node, scale: Node, shift: Node, *, epsilon: float = 1e-5) -> Node:
    return norms.group_norm(x, x.shape[1], scale, shift, epsilon)


@lowers("GroupNormalization")
def group_norm(
    x: Node,
    scale: Node,
    shift: Node,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:
    """Before opset 21 there is one scale for each group."""
    channels = (scale.numel, x.shape[1] // scale.numel)
    scale, shift = (flatten(ops.broadcast(each, channels, [0])) for each in (scale, shift))
    return norms.group_norm(x, num_groups, scale, shift, epsilon)


@lowers("LRN")
def local_response_norm(
    x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    require(size > 0, "its size is not positive")
    return norms.local_response_norm(x, ((size - 1) // 2, size // 2), alpha, beta, bias)


@lowers("LpNormalization")
def lp_norm(x: Node, *, axis: int = -1, p: int = 2) -> Node:
    wide = ops.widen(x)
    norm = reductions.vector_norm(wide, p, [checked_axis(x.rank, axis)], keepdim=True)
    return ops.cast(ops.where(ops.apply("eq", norm, 0), 0, ops.div(wide, norm)), x.dtype)


def _with_skip(x: Node, skip: Node, bias: Node | None) -> Node:
    return ops.add(ops.add(x, bias) if bias else x, skip)


_NO_STATISTICS = ("the statistics of a fused layer norm are not supported",) * 2


@lowers(RUNTIME + "SkipLayerNormalization")
def skip_layer_norm(
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node | str]:
    total = _with_skip(x, skip, bias)
    return [norms.layer_norm(total, x.shape[-1:], scale, shift, epsilon), *_NO_STATISTICS, total]


@lowers(RUNTIME + "SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node | str]:
    total = _with_skip(x, skip, bias)
    return [norms.rms_norm(total, x.shape[-1:], scale, epsilon), *_NO_STATISTICS, total]


@lowers(RUNTIME + "EmbedLayerNormalization")
def embed_layer_norm(
    ids: Node,
    segment_ids: Node | None = None,
    words: Node | None = None,
    positions: Node | None = None,
    segments: Node | None = None,
    scale: Node | None = None,
    shift: Node | None = None,
    mask: Node | None = None,
    position_ids: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Node]:
    """Its second result is the length of each sequence, for `Attention`."""
    tables = (
        (words, ids),
        (positions, position_ids or ops.iota(ids.shape, 1)),
        (segments, segment_ids),
    )
    total, *others = (ops.take(table, 0, at) for table, at in tables if table and at)
    for other in others:
        total = ops.add(total, other)
    kept = ops.apply("eq", mask, 1) if mask else ops.full(ids.shape, False, torch.bool)
    lengths = ops.reduce("sum", ops.cast(kept, torch.int32), [1])
    return [norms.layer_norm(total, total.shape[-1:], scale, shift, epsilon), lengths, total]


@lowers(RUNTIME + "GroupNorm")
def activated_group_norm(
    x: Node,
    scale: Node,
    shift: Node,
    *,
    activation: bool,
    groups: int,
    epsilon: float = 1e-5,
    channels_last: bool = True,
) -> Node:
    channels = -1 if channels_last else 1
    result = norms.group_norm(movedim(x, channels, 1), groups, scale, shift, epsilon)
    return movedim(ops.silu(result) if activation else result, 1, channels)
