"""Ops that only rearrange elements."""

import itertools
import math
from collections.abc import Sequence

import torch

from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import (
    LONGEST_LOOP,
    axis_of,
    per_axis,
)
from fuser.frontends.oplib.attributes import checked_axes
from fuser.ir import ops
from fuser.ir.bounds import at_least
from fuser.ir.index import axes
from fuser.ir.nodes import Node
from fuser.ir.scalar import Scalar, compute_type


def _with_inferred_size(sizes: Sequence[int], numel: int) -> list[int]:
    known = math.prod(size for size in sizes if size != -1)
    return [numel // max(known, 1) if size == -1 else size for size in sizes]


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return ops.reshape(x, _with_inferred_size(shape, x.numel))


def flatten(x: Node, first: int = 0, last: int = -1) -> Node:
    first, end = axis_of(x, first), axis_of(x, last) + 1
    return ops.reshape(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))


def unflatten(x: Node, dim: int, sizes: Sequence[int]) -> Node:
    axis = axis_of(x, dim)
    sizes = _with_inferred_size(sizes, x.shape[axis])
    return ops.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def squeeze(x: Node, dims: int | Sequence[int] | None = None) -> Node:
    chosen = {axis_of(x, dim) for dim in (range(x.rank) if dims is None else per_axis(dims, 1))}
    return ops.reshape(x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in chosen])


def movedim(x: Node, sources: int | Sequence[int], targets: int | Sequence[int]) -> Node:
    pairs = zip(per_axis(targets, 1), per_axis(sources, 1), strict=True)
    moved = {axis_of(x, target): axis_of(x, source) for target, source in pairs}
    order = [axis for axis in range(x.rank) if axis not in moved.values()]
    for target in sorted(moved):
        order.insert(target, moved[target])
    return ops.permute(x, order) if x.rank else x


def split(x: Node, sizes: int | Sequence[int], dim: int) -> list[Node]:
    length = x.shape[dim]
    if isinstance(sizes, int):
        require(length <= LONGEST_LOOP * sizes, "it has too many results")
        sizes = [min(sizes, length - start) for start in range(0, length, sizes or 1)] or [0]
    starts = itertools.accumulate(sizes, initial=0)
    return [ops.narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


def repeat(x: Node, counts: Sequence[int]) -> Node:
    x = ops.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    counts = [1] * (x.rank - len(counts)) + list(counts)
    shape = tuple(size * count for size, count in zip(x.shape, counts, strict=True))
    return ops.view(x, shape, [i % max(n, 1) for i, n in zip(axes(shape), x.shape, strict=True)])


def tril(x: Node, offset: int) -> Node:
    *_, row, column = at = axes(x.shape)
    return ops.view(x, x.shape, at, at_least(row - column, -offset))


def triu(x: Node, offset: int) -> Node:
    *_, row, column = at = axes(x.shape)
    return ops.view(x, x.shape, at, at_least(column - row, offset))


def pixel_shuffle(x: Node, factor: int) -> Node:
    *batch, channels, height, width = x.shape
    channels //= factor**2
    blocks = ops.reshape(x, (*batch, channels, factor, factor, height, width))
    blocks = movedim(blocks, [-4, -3], [-3, -1])
    return ops.reshape(blocks, (*batch, channels, height * factor, width * factor))


def pixel_unshuffle(x: Node, factor: int) -> Node:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = ops.reshape(x, (*batch, channels, height, factor, width, factor))
    blocks = movedim(blocks, [-3, -1], [-4, -3])
    return ops.reshape(blocks, (*batch, channels * factor**2, height, width))


def channel_shuffle(x: Node, groups: int) -> Node:
    return ops.reshape(ops.transpose(unflatten(x, 1, (groups, -1)), 1, 2), x.shape)


def pad(x: Node, amounts: Sequence[int], mode: str, value: Scalar = 0) -> Node:
    sides = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode == "constant":
        return ops.pad(x, sides, value)
    for axis, (before, after) in enumerate(sides, x.rank - len(sides)):
        x = _pad_from_inside(x, axis, before, after, mode)
    return x


def _pad_from_inside(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    length, cut_before, cut_after = x.shape[axis], max(-before, 0), max(-after, 0)
    if mode == "circular":  # the only mode that crops before it pads
        x = ops.narrow(x, axis, cut_before, length - cut_before - cut_after)
        length, cut_before, cut_after = x.shape[axis], 0, 0
    before, after = max(before, 0), max(after, 0)
    # The start and the step of the margin on each side.
    left, right = {
        "circular": ((length - before, 1), (0, 1)),
        "reflect": ((before, -1), (length - 2, -1)),
        "replicate": ((0, 0), (length - 1, 0)),
    }[mode]
    margins = (
        ops.narrow(x, axis, left[0], before, left[1]),
        ops.narrow(x, axis, right[0], after, right[1]),
    )
    padded = ops.concat([margins[0], x, margins[1]], axis)
    return ops.narrow(padded, axis, cut_before, padded.shape[axis] - cut_before - cut_after)


def depth_to_space(x: Node, block: int) -> Node:
    """Unlike in a pixel shuffle, the place within a block is the slower part of the channel."""
    return pixel_shuffle(channel_shuffle(x, block**2), block)


def space_to_depth(x: Node, block: int) -> Node:
    return channel_shuffle(pixel_unshuffle(x, block), x.shape[1])


def unsqueeze(x: Node, new_axes: Sequence[int]) -> Node:
    """`new_axes` are axes of the result."""
    for axis in sorted(checked_axes(x.rank + len(new_axes), new_axes)):
        x = ops.unsqueeze(x, axis)
    return x


def arange(start: float, end: float, step: float, dtype: torch.dtype) -> Node:
    if not dtype.is_floating_point:
        shape = (len(range(int(start), int(end), int(step))),)
        return ops.index_values(shape, axes(shape)[0] * int(step) + int(start), dtype)
    counts = ops.iota((max(0, math.ceil((end - start) / step)),), 0)
    return ops.cast(ops.add(ops.mul(ops.cast(counts, compute_type(dtype)), step), start), dtype)
