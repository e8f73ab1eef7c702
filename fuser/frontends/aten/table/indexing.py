"""Indexing by tensors: gathers and embeddings."""

from collections.abc import Sequence

import torch

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import at_least_1d, axis_of
from fuser.frontends.oplib.indexing import MASK_TYPES, checked, first_indexed_axis, from_either_end
from fuser.frontends.oplib.shapes import flatten
from fuser.ir import ops
from fuser.ir.index import Index, axes
from fuser.ir.nodes import Node


@lowers("index.Tensor index.Tensor_hacked_twin _unsafe_index")
def index(x: Node, indices: Sequence[Node | None]) -> Node:
    given = {axis: i for axis, i in enumerate(indices) if i is not None}
    require(all(i.dtype not in MASK_TYPES for i in given.values()), "a mask decides its shape")
    picked = ops.broadcast_shapes([i.shape for i in given.values()])
    kept = [size for axis, size in enumerate(x.shape) if axis not in given]
    start = first_indexed_axis(list(given))
    end = start + len(picked)
    shape = (*kept[:start], *picked, *kept[start:])
    others = iter(axes(shape)[:start] + axes(shape)[end:])
    point: list[Index | Node] = [
        ops.broadcast(from_either_end(i, size), shape, range(end - i.rank, end))
        if (i := given.get(axis)) is not None
        else next(others)
        for axis, size in enumerate(x.shape)
    ]
    return ops.gather(x, shape, point)


@lowers("embedding")
def embedding(table: Node, ids: Node, *for_gradients: object) -> Node:
    return ops.take(table, 0, ids)


@lowers("index_select")
def index_select(x: Node, dim: int, positions: Node) -> Node:
    taken = ops.take(at_least_1d(x), dim, at_least_1d(positions))
    return taken if x.rank else ops.reshape(taken, ())


@lowers("gather")
def gather(x: Node, dim: int, positions: Node, *, sparse_grad: bool = False) -> Node:
    if not positions.numel:
        return ops.full(positions.shape, 0, x.dtype)
    taken = ops.take_along(at_least_1d(x), axis_of(x, dim), at_least_1d(positions))
    return ops.reshape(taken, positions.shape)


@lowers("take")
def take(x: Node, positions: Node) -> Node:
    return index(flatten(x), [positions])


@lowers("one_hot")
def one_hot(ids: Node, classes: int) -> Node:
    require(classes > 0, "the values decide its shape")
    hot = ops.apply("eq", ops.unsqueeze(checked(ids, classes), -1), ops.iota((classes,), 0))
    return ops.cast(hot, torch.int64)
