"""Slices, gathers and scatters."""

from collections.abc import Sequence
from typing import Any

import torch

from fuser.frontends.mil.table.registry import lowers, require
from fuser.frontends.oplib import indexing, scatters
from fuser.frontends.oplib.attributes import checked_axis, chosen
from fuser.frontends.oplib.indexing import from_either_end
from fuser.frontends.trace import Trace
from fuser.ir import ops
from fuser.ir.index import axes
from fuser.ir.nodes import Node

_ACCUMULATES = {"update": False, "add": True}


def _ranges(x: Node, begin: list[int], end: list[int], *optional: list[Any] | None) -> list[range]:
    """What a slice takes of each axis, given its stride and its three masks."""
    defaults = (1, False, False, False)
    given = [values or [d] * x.rank for values, d in zip(optional, defaults, strict=True)]
    ranges = []
    for size, start, stop, step, from_first, to_last, single in zip(
        x.shape, begin, end, *given, strict=True
    ):
        if single:
            position = range(size)[0 if from_first else start]
            ranges.append(range(position, position + 1))
        else:
            ranges.append(
                range(size)[None if from_first else start : None if to_last else stop : step]
            )
    return ranges


@lowers("slice_by_index")
def slice_by_index(
    x: Node,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Node:
    ranges = _ranges(x, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    shape = tuple(map(len, ranges))
    index = [i * taken.step + taken.start for i, taken in zip(axes(shape), ranges, strict=True)]
    kept = [size for axis, size in enumerate(shape) if not (squeeze_mask and squeeze_mask[axis])]
    return ops.reshape(ops.view(x, shape, index), kept)


@lowers("slice_update")
def slice_update(
    x: Node,
    update: Node,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Node:
    ranges = _ranges(x, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    backwards = [axis for axis, taken in enumerate(ranges) if taken.step < 0]
    part = ops.flip(ops.reshape(update, [len(taken) for taken in ranges]), backwards)
    ranges = [taken if taken.step > 0 else taken[::-1] for taken in ranges]
    return ops.overwrite(x, part, [r.start for r in ranges], [r.step for r in ranges])


@lowers("slice_by_size")
def slice_by_size(trace: Trace, x: Node, begin: Node, size: list[int]) -> Node:
    require(begin.shape == (x.rank,) and len(size) == x.rank, "it needs a range for each axis")
    for axis, length in enumerate(size):
        start = from_either_end(ops.select(begin, 0, axis), x.shape[axis])
        if (known := trace.value_of(start)) is not None:
            rest = x.shape[axis] - int(known)
            x = ops.narrow(x, axis, int(known), min(length, rest) if length > 0 else rest)
        else:
            require(length > 0, "its size depends on where it begins, which is data")
            x = ops.take(x, axis, ops.add(ops.iota((length,), 0, start.dtype), start))
    return x


def _positions(indices: Node, length: int, validate: bool) -> Node:
    """A negative index counts from the end before ios17. It is then undefined, unless validated."""
    require(not indices.dtype.is_floating_point, "its indices are not integers")
    wide = ops.cast(indices, torch.int32) if indices.dtype.itemsize < 4 else indices
    return wide if validate or not indices.dtype.is_signed else from_either_end(wide, length)


def _require_batches(x: Node, indices: Node, batch_dims: int) -> None:
    fits = 0 <= batch_dims <= indices.rank and x.shape[:batch_dims] == indices.shape[:batch_dims]
    require(fits, "x and its indices have different batches")


@lowers("gather")
def gather(
    x: Node, indices: Node, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False
) -> Node:
    axis = checked_axis(x.rank, axis)
    _require_batches(x, indices, batch_dims)
    require(batch_dims <= axis, "its axis is one of the batch")
    picked = indices.shape[batch_dims:]
    shape, end = (*x.shape[:axis], *picked, *x.shape[axis + 1 :]), axis + len(picked)
    positions = _positions(indices, x.shape[axis], validate_indices)
    spread = ops.broadcast(positions, shape, [*range(batch_dims), *range(axis, end)])
    return ops.gather(x, shape, [*axes(shape)[:axis], spread, *axes(shape)[end:]])


@lowers("gather_along_axis")
def gather_along_axis(
    x: Node, indices: Node, axis: int = 0, validate_indices: bool = False
) -> Node:
    axis = checked_axis(x.rank, axis)
    others = {(each.shape[:axis], each.shape[axis + 1 :]) for each in (x, indices)}
    require(len(others) == 1, "x and its indices differ along another axis")
    return ops.take_along(x, axis, _positions(indices, x.shape[axis], validate_indices))


def _coordinates(indices: Node, sizes: Sequence[int], validate: bool) -> list[Node]:
    return [
        _positions(ops.select(indices, -1, axis), sizes[axis], validate)
        for axis in range(indices.shape[-1])
    ]


@lowers("gather_nd")
def gather_nd(x: Node, indices: Node, batch_dims: int = 0, validate_indices: bool = False) -> Node:
    _require_batches(x, indices, batch_dims)
    coordinates = _coordinates(indices, x.shape[batch_dims:], validate_indices)
    return indexing.gather_nd(x, coordinates, batch_dims)


@lowers("scatter")
def scatter(
    data: Node,
    indices: Node,
    updates: Node,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Node:
    axis = checked_axis(data.rank, axis)
    positions = ops.cast(_positions(indices, data.shape[axis], validate_indices), torch.int64)
    at = [*[None] * axis, positions]
    return scatters.index_put(data, at, updates, chosen(mode, _ACCUMULATES))


@lowers("scatter_along_axis")
def scatter_along_axis(
    data: Node,
    indices: Node,
    updates: Node,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Node:
    axis = checked_axis(data.rank, axis)
    positions = ops.cast(_positions(indices, data.shape[axis], validate_indices), torch.int64)
    write = scatters.scatter_add if chosen(mode, _ACCUMULATES) else scatters.scatter
    return write(data, axis, positions, updates)


@lowers("scatter_nd")
def scatter_nd(
    data: Node, indices: Node, updates: Node, mode: str = "add", validate_indices: bool = False
) -> Node:
    at = [ops.cast(i, torch.int64) for i in _coordinates(indices, data.shape, validate_indices)]
    return scatters.index_put(data, at, updates, chosen(mode, _ACCUMULATES))


@lowers("one_hot")
def one_hot(
    indices: Node,
    one_hot_vector_size: int,
    dtype: torch.dtype,
    axis: int = -1,
    on_value: Node | None = None,
    off_value: Node | None = None,
) -> Node:
    axis = checked_axis(indices.rank + 1, axis)
    shape = (*indices.shape[:axis], one_hot_vector_size, *indices.shape[axis:])
    hot = ops.apply("eq", ops.unsqueeze(indices, axis), ops.iota(shape, axis, indices.dtype))
    return ops.where(hot, on_value or ops.full((), 1, dtype), off_value or ops.full((), 0, dtype))
