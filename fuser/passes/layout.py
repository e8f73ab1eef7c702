"""Decides how each value lies in memory: around a convolution, channels are innermost."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.index import Index, Shape, contiguous_strides, steps, weighted_sum
from fuser.ir.matching import Element, beneath_views, under_views
from fuser.ir.nodes import Concat, Constant, Contract, Gather, Map, Node, Reduce, View, Weight

# A filter with fewer channels than this, and less depth, is too small to pay for a copy.
_FEWEST_CHANNELS, _LEAST_DEPTH = 8, 256


def repack_conv_weights(graph: Graph) -> Graph:
    """Copies each filter whose channels are not innermost. `Layout` then puts them there."""

    def repacked(node: Node) -> Node:
        if not (isinstance(node, Contract) and node.convolution and node.depth_rank > 1):
            return node
        image, kernel = node.operands
        weight, point = Element.of(kernel).unviewed()
        small = node.depth[-1] < _FEWEST_CHANNELS and math.prod(node.depth) < _LEAST_DEPTH
        if not isinstance(weight, Weight) or small or node.depth[-1] == 1:
            return node
        if steps(weighted_sum(point, weight.strides), kernel.rank)[-1] == 1:
            return node
        copy = beneath_views(kernel, lambda x: ops.apply("copy", x))
        return replace(node, operands=(image, copy))

    return graph.rewritten(repacked)


class Alias(NamedTuple):
    """A value's place within a larger one, in elements."""

    whole: Node
    offset: int
    strides: Shape


class Layout:
    """The strides of every value: dense and row-major, but for one axis that may be innermost.

    A convolution prefers its operands' channels there, and the preference propagates back through
    pointwise ops and views. Other values follow their producers.
    """

    def __init__(self, graph: Graph) -> None:
        # The parts of concatenations that fusion has placed inside them.
        self.aliases: dict[Node, Alias] = {}
        self._innermost: dict[Node, int] = {}
        for node in reversed(list(graph)):
            for operand, axis in self._preferences(node):
                if axis is not None:
                    self._innermost.setdefault(operand, axis)
        for node in graph:
            if node not in self._innermost and (axis := self._inherited(node)) is not None:
                self._innermost[node] = axis

    def strides(self, node: Node) -> Shape:
        if isinstance(node, Weight):
            return node.strides
        if node in self.aliases:
            return self.aliases[node].strides
        axis = self._innermost.get(node)
        if axis is None or isinstance(node, Constant):
            return contiguous_strides(node.shape)
        *outer, _ = contiguous_strides(
            (*node.shape[:axis], *node.shape[axis + 1 :], node.shape[axis])
        )
        return (*outer[:axis], 1, *outer[axis:])

    def offset(self, element: Element) -> Index:
        return weighted_sum(element.point, self.strides(element.node))

    def _preferences(self, node: Node) -> Iterator[tuple[Node, int | None]]:
        if isinstance(node, Contract) and node.convolution:
            depthwise = math.prod(node.depth[-1:]) == 1 and node.batch_rank
            for operand in node.operands:
                yield operand, node.batch_rank - 1 if depthwise else operand.rank - 1
        elif (axis := self._innermost.get(node)) is None:
            return
        elif isinstance(node, Map | Concat):
            yield from ((operand, axis) for operand in node.operands)
        elif isinstance(node, View | Gather):
            moved = [i is not None and steps(i, node.rank)[axis] != 0 for i in node.index]
            yield node.source, moved.index(True) if any(moved) else None
        elif isinstance(node, Reduce):
            yield node.source, [a for a in range(node.source.rank) if a not in node.axes][axis]

    def _inherited(self, node: Node) -> int | None:
        if isinstance(node, Contract):
            if node.convolution and math.prod(node.columns) == 1 and node.batch_rank:
                return node.batch_rank - 1
            return node.rank - 1 if node.rank else None
        if isinstance(node, Map | Concat):
            whole = (o for o in node.operands if under_views(o).numel >= o.numel)
            return next((self._innermost[o] for o in whole if o in self._innermost), None)
        if isinstance(node, Reduce) and node.partial:
            return None  # so that one group's partial results lie together
        if not node.operands or (axis := self._innermost.get(node.source)) is None:
            return None
        if isinstance(node, View | Gather) and (index := node.index[axis]) is not None:
            moving = [(abs(move), a) for a, move in enumerate(steps(index, node.rank)) if move]
            return min(moving)[1] if moving else None
        if isinstance(node, Reduce) and axis not in node.axes:
            return axis - sum(reduced < axis for reduced in node.axes)
        return None
