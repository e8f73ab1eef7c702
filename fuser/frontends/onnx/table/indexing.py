"""Gathers and scatters. A negative index counts from the end, and one out of range is an error."""

import torch

from fuser.frontends.onnx.table.registry import lowers
from fuser.frontends.oplib import Unsupported, indexing, require, scatters
from fuser.frontends.oplib.arguments import along
from fuser.frontends.oplib.attributes import checked_axis, chosen
from fuser.frontends.oplib.fallbacks import SORTS, in_pytorch
from fuser.frontends.oplib.indexing import from_either_end
from fuser.ir import ops
from fuser.ir.nodes import Fill, Node

_ACCUMULATES = {"none": False, "add": True}


@lowers("Gather")
def gather(x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = checked_axis(x.rank, axis)
    if isinstance(indices, Fill) and not indices.rank:
        return ops.select(x, axis, range(x.shape[axis])[int(indices.value)])
    return ops.take(x, axis, from_either_end(indices, x.shape[axis]))


@lowers("GatherElements")
def gather_elements(x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = checked_axis(x.rank, axis)
    sizes = enumerate(zip(indices.shape, x.shape, strict=True))
    require(all(n <= most or at == axis for at, (n, most) in sizes), "its indices are too many")
    return ops.take_along(x, axis, from_either_end(indices, x.shape[axis]))


def _coordinates(indices: Node, sizes: tuple[int, ...]) -> list[Node]:
    count = indices.shape[-1]
    require(0 < count <= len(sizes), "its indices have no coordinates, or too many")
    return [from_either_end(ops.select(indices, -1, at), sizes[at]) for at in range(count)]


@lowers("GatherND")
def gather_nd(x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    fits = 0 <= batch_dims < indices.rank and x.shape[:batch_dims] == indices.shape[:batch_dims]
    require(fits, "its data and its indices have different batches")
    return indexing.gather_nd(x, _coordinates(indices, x.shape[batch_dims:]), batch_dims)


def _put(x: Node, at: list[Node], updates: Node, accumulate: bool) -> Node:
    at = [ops.cast(positions, torch.int64) for positions in at]
    try:
        return scatters.index_put(x, at, updates, accumulate)
    except Unsupported as reason:
        # PyTorch's own check of the range would end a GPU's context.
        at = [indexing.checked(each, size) for each, size in zip(at, x.shape, strict=False)]
        op, arguments = torch.ops.aten.index_put.default, [x, at, updates, accumulate]
        return in_pytorch("index_put", str(reason), op, arguments, (x.shape, x.dtype))[0]


@lowers("ScatterND")
def scatter_nd(x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    return _put(x, _coordinates(indices, x.shape), updates, chosen(reduction, _ACCUMULATES))


@lowers("ScatterElements")
def scatter_elements(
    x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    axis, accumulate = checked_axis(x.rank, axis), chosen(reduction, _ACCUMULATES)
    positions = ops.cast(from_either_end(indices, x.shape[axis]), torch.int64)
    try:
        return (scatters.scatter_add if accumulate else scatters.scatter)(
            x, axis, positions, updates
        )
    except Unsupported:
        at = [positions if n == axis else ops.iota(indices.shape, n) for n in range(x.rank)]
        return _put(x, at, updates, accumulate)


@lowers("TensorScatter")
def tensor_scatter(
    cache: Node, update: Node, starts: Node | None = None, *, axis: int = -2, mode: str = "linear"
) -> Node:
    axis = checked_axis(cache.rank, axis)
    length, count = cache.shape[axis], update.shape[axis]
    positions = ops.iota(update.shape, axis)
    if starts is not None:
        positions = ops.add(positions, along(starts, 0, cache.rank))
    if chosen(mode, {"linear": False, "circular": True}):
        positions = ops.apply("rem", positions, length)
    require(axis > 0 and count <= length, "its update does not fit its cache")
    return scatter_elements(cache, positions, update, axis=axis)


@lowers("OneHot")
def one_hot(indices: Node, depth: float, values: Node, *, axis: int = -1) -> Node:
    axis, depth = checked_axis(indices.rank + 1, axis), int(depth)
    positions = ops.unsqueeze(from_either_end(ops.cast(indices, torch.int64), depth), axis)
    hot = ops.apply("eq", positions, along(ops.iota((depth,), 0), axis, indices.rank + 1))
    return ops.where(hot, ops.select(values, 0, 1), ops.select(values, 0, 0))


@lowers("TopK")
def top_k(
    x: Node, k: int, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> list[Node]:
    """The sort is stable, since of equal elements the first must come first."""
    axis, types = checked_axis(x.rank, axis), [(x.shape, x.dtype), (x.shape, torch.int64)]
    whole = in_pytorch("sort", SORTS, torch.ops.aten.sort.stable, [x, True, axis, largest], *types)
    return [ops.narrow(each, axis, 0, k) for each in whole]
