"""Scatters: writes into part of a tensor, as the whole tensor's new value."""

import math

import torch

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import axis_of
from fuser.frontends.oplib.scatters import index_put, scatter, scatter_add
from fuser.ir import ops
from fuser.ir.index import axis_name
from fuser.ir.matching import Element
from fuser.ir.nodes import Node

lowers("scatter.src scatter.value")(scatter)
lowers("scatter_add")(scatter_add)
lowers("index_put _unsafe_index_put")(index_put)


@lowers("slice_scatter")
def slice_scatter(
    x: Node, patch: Node, dim: int, start: int | None, end: int | None, step: int
) -> Node:
    axis = axis_of(x, dim)
    taken = range(x.shape[axis])[start:end:step]
    shape, starts, steps = list(x.shape), [0] * x.rank, [1] * x.rank
    shape[axis], starts[axis], steps[axis] = len(taken), taken.start, step
    return ops.overwrite(x, ops.broadcast(ops.cast(patch, x.dtype), shape), starts, steps)


@lowers("select_scatter")
def select_scatter(x: Node, patch: Node, dim: int, position: int) -> Node:
    position %= x.shape[dim]
    return slice_scatter(x, ops.unsqueeze(patch, axis_of(x, dim)), dim, position, position + 1, 1)


@lowers("masked_scatter")
def masked_scatter(x: Node, mask: Node, source: Node) -> Node:
    """Each chosen element reads `source` at the count of those chosen before it."""
    shape = ops.broadcast_shapes([x.shape, mask.shape])
    mask, size = ops.broadcast(mask, shape), math.prod(shape)
    require(size and source.numel, "it has nothing to scatter")
    # A mask of tokens is repeated along the features, so only the tokens need counting.
    varying = frozenset().union(*(i.variables for i in Element.of(mask).unviewed().point))
    kept = max((a + 1 for a in range(len(shape)) if axis_name(a) in varying), default=0)
    rows = math.prod(shape[:kept])
    chosen = ops.select(ops.reshape(mask, (rows, size // rows)), 1, 0)
    count = ops.unsqueeze(ops.scan_in_blocks("sum", ops.cast(chosen, torch.int64)), 1)
    places = ops.add(ops.mul(ops.sub(count, 1), size // rows), ops.iota((size // rows,), 0))
    places = ops.where(mask, ops.reshape(places, shape), 0)
    return ops.where(mask, ops.take(ops.reshape(source, (source.numel,)), 0, places), x)
