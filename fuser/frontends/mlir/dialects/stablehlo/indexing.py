"""Reads and writes at positions held in tensors. Reads are clamped into range, as specified."""

from collections.abc import Sequence
from typing import Any

import torch

from fuser.errors import FuserError
from fuser.frontends.mlir.dialects.stablehlo.common import (
    ScalarBody,
    axis_list,
    hlo,
    known_integers,
    known_scalar,
    one_axis,
    per_axis,
    require,
)
from fuser.frontends.mlir.dialects.stablehlo.elementwise import conjunction
from fuser.frontends.mlir.dialects.stablehlo.reductions import reduction_name
from fuser.frontends.mlir.interpreter import Site
from fuser.ir import ops
from fuser.ir.index import ZERO, Index, Shape, axes
from fuser.ir.nodes import Node
from fuser.ir.scalar import INTEGERS, reduction_identity


def _wide(positions: Node) -> Node:
    """In a type that can hold any position."""
    require(positions.dtype in INTEGERS, "its indices are not integers")
    return positions if positions.dtype == torch.int32 else ops.cast(positions, torch.int64)


def _start(site: Site, start: Node, last: int) -> Node | int:
    """`start`, clamped to `0..last`."""
    if not last:
        return 0
    known = known_scalar(site, start) if start.numel == 1 else None
    if known is not None:
        return min(max(int(known), 0), last)
    return ops.minimum(ops.maximum(_wide(start), 0), last)


def _moved(offset: Index, start: Node | int, shape: Shape) -> Node | Index:
    if isinstance(start, int):
        return offset + start
    return ops.add(start, ops.index_values(shape, offset, start.dtype)) if offset != ZERO else start


def _slack(x: Node, sizes: Sequence[int]) -> list[int]:
    slack = [whole - size for whole, size in zip(x.shape, sizes, strict=True)]
    require(min(slack, default=0) >= 0, f"a slice of {list(sizes)} exceeds {list(x.shape)}")
    return slack


@hlo("dynamic_slice", "dynamic-slice", renamed={"sizes": "slice_sizes"})
def dynamic_slice(site: Site, x: Node, *starts: Node, slice_sizes: Any) -> Node:
    shape = tuple(per_axis(slice_sizes, x.rank, least=0))
    entries = zip(axes(shape), starts, _slack(x, shape), strict=True)
    index = [_moved(i, _start(site, start, last), shape) for i, start, last in entries]
    return ops.gather(x, shape, index, clamp=True)


@hlo("dynamic_update_slice", "dynamic-update-slice")
def dynamic_update_slice(site: Site, x: Node, update: Node, *starts: Node) -> Node:
    slack = _slack(x, update.shape)
    clamped = [_start(site, start, last) for start, last in zip(starts, slack, strict=True)]
    known = [start for start in clamped if isinstance(start, int)]
    if len(known) == x.rank or not update.numel:
        return ops.overwrite(x, update, known, [1] * x.rank)
    index: list[Index | Node] = list(axes(x.shape))
    inside = []
    for axis, start in enumerate(clamped):
        if slack[axis]:
            dtype = start.dtype if isinstance(start, Node) else torch.int64
            index[axis] = within = ops.sub(ops.iota(x.shape, axis, dtype), start)
            inside.append(_in_range(within, update.shape[axis]))
    return ops.where(conjunction(inside), ops.gather(update, x.shape, index, clamp=True), x)


def _in_range(position: Node, size: int) -> Node:
    return ops.apply("and", ops.apply("ge", position, 0), ops.apply("lt", position, size))


class _Addressing:
    """The dimension numbers that gather and scatter share, under gather's names.

    The last axis of `starts` is the index vector, and the others are the batch.
    """

    def __init__(
        self,
        x: Node,
        indices: Node,
        *,
        offset_dims: Any = (),
        collapsed_slice_dims: Any = (),
        operand_batching_dims: Any = (),
        start_indices_batching_dims: Any = (),
        start_index_map: Any = (),
        index_vector_dim: int = 0,
    ) -> None:
        vector = one_axis(index_vector_dim, indices.rank + 1)
        paired = axis_list(start_indices_batching_dims, indices.rank)
        if vector == indices.rank:
            indices = ops.unsqueeze(indices, -1)
        self.starts = ops.permute(
            indices, [*(a for a in range(indices.rank) if a != vector), vector]
        )
        self.batch = self.starts.shape[:-1]
        # For each axis of the operand, the component of the index vector that starts it.
        self.components = {a: n for n, a in enumerate(axis_list(start_index_map, x.rank))}
        require(len(self.components) == self.starts.shape[-1], "the index vector does not fit")
        # For each axis of the operand, the batch axis that it runs along.
        batching = axis_list(operand_batching_dims, x.rank)
        self.batched = {a: b - (b > vector) for a, b in zip(batching, paired, strict=True)}
        fits = all(x.shape[a] == self.batch[b] for a, b in self.batched.items())
        require(fits and not self.batched.keys() & self.components, "the batching does not fit")
        # For each axis of the operand, the axis of the slices that runs along it.
        dropped = (*axis_list(collapsed_slice_dims, x.rank), *batching)
        kept = [axis for axis in range(x.rank) if axis not in dropped]
        self.rank = len(self.batch) + len(kept)
        self.offsets = dict(zip(kept, axis_list(offset_dims, self.rank), strict=True))
        self.batch_axes = [a for a in range(self.rank) if a not in self.offsets.values()]

    def start(self, axis: int) -> Node:
        return ops.select(self.starts, -1, self.components[axis])


@hlo("gather", "dynamic_gather", ignored=["indices_are_sorted"])
def gather(
    site: Site,
    x: Node,
    indices: Node,
    dynamic_sizes: Node | None = None,
    *,
    dimension_numbers: dict[str, Any],
    slice_sizes: Any = None,
) -> Node:
    numbers = _Addressing(x, indices, **dimension_numbers)
    if dynamic_sizes is not None:
        slice_sizes = known_integers(site, dynamic_sizes)
    sizes = per_axis(slice_sizes, x.rank, least=0)
    extents = dict(zip(numbers.batch_axes, numbers.batch, strict=True))
    extents |= {at: sizes[axis] for axis, at in numbers.offsets.items()}
    shape = tuple(extents[at] for at in range(numbers.rank))
    index: list[Index | Node] = []
    for axis, last in enumerate(_slack(x, sizes)):
        offset = axes(shape)[numbers.offsets[axis]] if axis in numbers.offsets else ZERO
        require(axis in numbers.offsets or sizes[axis] <= 1, "a collapsed axis is longer than 1")
        if axis in numbers.batched:
            index.append(axes(shape)[numbers.batch_axes[numbers.batched[axis]]])
        elif axis in numbers.components:
            given = numbers.start(axis)
            # For single elements, the gather's own clamp is enough.
            start = _start(site, given, last) if sizes[axis] > 1 or given.numel == 1 else given
            if isinstance(start, Node):
                start = ops.broadcast(start, shape, numbers.batch_axes)
            index.append(_moved(offset, start, shape))
        else:
            index.append(offset)
    return ops.gather(x, shape, index, clamp=True)


@hlo("torch_index_select")
def torch_index_select(site: Site, x: Node, indices: Node, *, dim: int, batch_dims: int) -> Node:
    axis = one_axis(dim + x.rank * (dim < 0), x.rank)
    shared = batch_dims + indices.rank * (batch_dims < 0)
    fits = 0 <= shared <= axis and x.shape[:shared] == indices.shape[:shared]
    require(fits, "its batch axes do not fit")
    shape = (*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :])
    end = axis + indices.rank - shared
    spread = ops.broadcast(indices, shape, [*range(shared), *range(axis, end)])
    return ops.gather(x, shape, [*axes(shape)[:axis], spread, *axes(shape)[end:]], clamp=True)


_AS_GATHER = {
    "update_window_dims": "offset_dims",
    "inserted_window_dims": "collapsed_slice_dims",
    "input_batching_dims": "operand_batching_dims",
    "scatter_indices_batching_dims": "start_indices_batching_dims",
    "scatter_dims_to_operand_dims": "start_index_map",
}


@hlo("scatter", ignored=["indices_are_sorted", "unique_indices"])
def scatter(
    site: Site, x: Node, indices: Node, updates: Node, *, scatter_dimension_numbers: dict[str, Any]
) -> Node:
    """Every element looks at every index, so the work is the product of their counts."""
    renamed = {_AS_GATHER.get(key, key): value for key, value in scatter_dimension_numbers.items()}
    numbers, body = _Addressing(x, indices, **renamed), ScalarBody(site, site.op.regions[0])
    batch = tuple(updates.shape[at] for at in numbers.batch_axes)
    require((updates.rank, batch) == (numbers.rank, numbers.batch), "the updates do not fit")
    x, updates = (ops.cast(node, body.dtypes[0]) for node in (x, updates))
    if not updates.numel or not x.numel:
        return x
    hit, offered = _offers(x, updates, numbers)
    over = range(x.rank, hit.rank)
    if body.forms() == [1]:  # the last update wins
        hit, offered = (ops.reshape(n, (*x.shape, n.numel // x.numel)) for n in (hit, offered))
        order = ops.where(hit, ops.iota(hit.shape, -1, torch.int32), -1)
        last = ops.reduce("max", order, [-1], keepdim=True)
        update = ops.reshape(ops.take_along(offered, -1, last, clamp=True), x.shape)
        return ops.where(ops.apply("ge", ops.reshape(last, x.shape), 0), update, x)
    name = reduction_name(body, 0)
    if name is None:
        raise FuserError("its region must add, multiply, take an extreme, or overwrite")
    offered = ops.where(hit, offered, reduction_identity(name, x.dtype))
    return body(x, ops.reduce(name, offered, over))[0]


def _offers(x: Node, updates: Node, numbers: _Addressing) -> tuple[Node, Node]:
    """Over `[*x.shape, *batch]`: whether that index writes that element, and with what value."""
    shape = (*x.shape, *numbers.batch)
    at = axes(shape)
    index: dict[int, Index | Node] = dict(zip(numbers.batch_axes, at[x.rank :], strict=True))
    hits = []
    for axis in range(x.rank):
        offset = at[axis]
        if axis in numbers.batched:
            offset -= at[x.rank + numbers.batched[axis]]
        within = ops.index_values(shape, offset)
        if axis in numbers.components:
            within = ops.sub(within, ops.cast(_wide(numbers.start(axis)), torch.int64))
        if axis in numbers.offsets:
            index[numbers.offsets[axis]] = within
        size = updates.shape[numbers.offsets[axis]] if axis in numbers.offsets else 1
        hits.append(_in_range(within, size))
    offered = ops.gather(updates, shape, [index[a] for a in range(updates.rank)], clamp=True)
    return ops.broadcast(conjunction(hits), shape), offered
