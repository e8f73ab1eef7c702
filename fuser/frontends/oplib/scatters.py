"""Scatters, each giving the whole tensor's new value."""

import math
from collections.abc import Sequence

import torch

from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import as_node, at_least_1d, axis_of
from fuser.frontends.oplib.arithmetic import binary
from fuser.frontends.oplib.indexing import MASK_TYPES, checked, first_indexed_axis, from_either_end
from fuser.frontends.oplib.shapes import flatten, movedim
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.ops import Operand

# There is no scatter node: every slot looks through the positions for its own. Past this many
# comparisons, PyTorch's scatter is the better choice.
_MOST_COMPARISONS = 1 << 24


def _scatter_last_axis(x: Node, positions: Node, values: Node, accumulate: bool) -> Node:
    """Writes `values [..., n]` to `x [..., length]` at `positions`, which broadcast to `values`."""
    if not values.numel or not x.numel:
        return x
    length, count = x.shape[-1], values.shape[-1]
    work = (values if accumulate else positions).numel * length
    require(work <= _MOST_COMPARISONS, "it scatters too many elements")
    slots = ops.iota((length, 1), 0)
    hits = ops.apply("eq", ops.unsqueeze(checked(positions, length), -2), slots)
    if accumulate:
        arriving = ops.where(hits, ops.unsqueeze(ops.widen(values), -2), 0)
        total = ops.reduce("max" if x.dtype == torch.bool else "sum", arriving, [-1])
        return ops.cast(binary("add", ops.widen(x), total), x.dtype)
    last = ops.reduce("max", ops.where(hits, ops.iota((count,), 0), -1), [-1])
    written = ops.take_along(values, x.rank - 1, ops.broadcast(last, x.shape), clamp=True)
    return ops.where(ops.apply("ge", last, 0), written, x)


def _scatter(x: Node, dim: int, positions: Node, values: Operand, accumulate: bool) -> Node:
    if not positions.numel:
        return x
    target, positions, axis = at_least_1d(x), at_least_1d(positions), axis_of(x, dim)
    values = as_node(values, x.dtype)
    if values.rank:
        values = ops.pad(
            values, [(0, n - m) for n, m in zip(positions.shape, values.shape, strict=True)]
        )
    fits = all(n == positions.shape[a] for a, n in enumerate(target.shape) if a != axis)
    require(fits, "its positions cover only part of the other axes")
    values = ops.broadcast(values, positions.shape)
    target, positions, values = (movedim(t, axis, -1) for t in (target, positions, values))
    written = _scatter_last_axis(target, positions, values, accumulate)
    return ops.reshape(movedim(written, -1, axis), x.shape)


def scatter(x: Node, dim: int, positions: Node, values: Operand) -> Node:
    return _scatter(x, dim, positions, values, accumulate=False)


def scatter_add(x: Node, dim: int, positions: Node, values: Node) -> Node:
    return _scatter(x, dim, positions, values, accumulate=True)


def index_put(x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Node:
    given = {axis: i for axis, i in enumerate(indices) if i is not None}
    values = ops.cast(values, x.dtype)
    if any(i.dtype in MASK_TYPES for i in given.values()):
        require(len(given) == 1, "it combines a mask with other indices")
        [(axis, mask)] = given.items()
        return _put_under_mask(x, axis, mask, values, accumulate)
    picked = ops.broadcast_shapes([i.shape for i in given.values()])
    kept = [size for axis, size in enumerate(x.shape) if axis not in given]
    start = first_indexed_axis(list(given))
    shape = (*kept[:start], *picked, *kept[start:])
    values = ops.broadcast(
        ops.reshape(values, values.shape[max(0, values.rank - len(shape)) :]), shape
    )
    values = ops.reshape(values, (*kept[:start], math.prod(picked), *kept[start:]))
    flat = ops.full(picked, 0, torch.int64)
    for axis, positions in given.items():
        size = x.shape[axis]
        flat = ops.add(ops.mul(flat, size), checked(from_either_end(positions, size), size))
    last = range(-len(given), 0)
    target = movedim(x, list(given), last)
    written = _scatter_last_axis(
        flatten(target, last[0]), flatten(flat), movedim(values, start, -1), accumulate
    )
    return movedim(ops.reshape(written, target.shape), last, list(given))


def _put_under_mask(x: Node, axis: int, mask: Node, values: Node, accumulate: bool) -> Node:
    trailing = x.rank - axis - mask.rank
    leading = values.shape[: max(0, values.rank - trailing)]
    require(math.prod(leading) == 1, "it assigns a different value to each masked element")
    values = ops.reshape(values, values.shape[len(leading) :])
    mask = ops.reshape(ops.cast(mask, torch.bool), mask.shape + (1,) * trailing)
    return ops.where(mask, binary("add", x, values) if accumulate else values, x)
