"""Sequences inside a graph, whose lengths are known. Exporters write `split` and `unbind` so."""

from dataclasses import dataclass

import torch

from fuser.frontends.onnx.table.control import stacked
from fuser.frontends.onnx.table.registry import Site, lowers
from fuser.frontends.oplib import require, shapes
from fuser.frontends.oplib.attributes import checked_axis
from fuser.ir import ops
from fuser.ir.nodes import Node


@dataclass(frozen=True)
class Tensors:
    """A value of a sequence type."""

    items: tuple[Node, ...]


@lowers("SequenceConstruct")
def construct(*items: Node) -> Tensors:
    return Tensors(items)


@lowers("SplitToSequence")
def split(
    x: Node, sizes: Node | None = None, *, axis: int = 0, keepdims: bool = True, site: Site
) -> Tensors:
    axis, lengths = checked_axis(x.rank, axis), site.trace.numbers(sizes, "split") if sizes else [1]
    if sizes and sizes.rank:
        require(sum(lengths) == x.shape[axis], "its parts do not add up to the axis")
        return Tensors(tuple(shapes.split(x, lengths, axis)))
    parts = shapes.split(x, lengths[0], axis) if x.shape[axis] else []
    return Tensors(tuple(x if sizes or keepdims else shapes.squeeze(x, axis) for x in parts))


@lowers("SequenceAt")
def at(sequence: Tensors, position: int) -> Node:
    return sequence.items[position]


@lowers("SequenceLength")
def length(sequence: Tensors) -> Node:
    return ops.full((), len(sequence.items), torch.int64)


@lowers("ConcatFromSequence")
def concat(sequence: Tensors, *, axis: int, new_axis: bool = False) -> Node:
    items = sequence.items
    return (
        stacked(items, axis) if new_axis else ops.concat(items, checked_axis(items[0].rank, axis))
    )
