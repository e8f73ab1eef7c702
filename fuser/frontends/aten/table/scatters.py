"""Writes into part of a tensor, as the whole tensor's new value."""

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib.arguments import axis_of
from fuser.frontends.oplib.scatters import index_put, scatter, scatter_add
from fuser.ir import ops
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
