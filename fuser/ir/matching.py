"""Helpers for pattern matching, which look through the views and casts between ops."""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import torch

from fuser.ir import ops
from fuser.ir.index import Point, axes, compose
from fuser.ir.nodes import Fill, Map, Node, Reduce, View
from fuser.ir.scalar import FLOATS, Scalar, holds_exactly

_DEEPEST_DIVISION = 4


class Element(NamedTuple):
    """A node at a point. Elements that are equal hold the same value."""

    node: Node
    point: Point

    @classmethod
    def of(cls, node: Node) -> "Element":
        return cls(node, axes(node.shape))

    def unviewed(self) -> "Element":
        node, point = self
        while isinstance(node, View) and not node.mask and not is_tangled(point):
            point = compose(node.index, point)
            node = node.source
        return Element(node, point)

    def resolved(self, precision: torch.dtype | None = None) -> "Element":
        """Past views, widening casts, and casts that keep at least `precision`."""
        node, point = element = self.unviewed()
        if is_widening(node) or (
            precision
            and is_float_cast(node)
            and (node.dtype == precision or holds_exactly(node.dtype, precision))
        ):
            return Element(node.source, point).resolved(precision)
        return element

    def arguments(self, op: str, precision: torch.dtype | None = None) -> list["Element"]:
        """The resolved operands if this is a map of `op`, and otherwise none."""
        if not (isinstance(self.node, Map) and self.node.op == op):
            return []
        return [Element(operand, self.point).resolved(precision) for operand in self.node.operands]

    @property
    def literal(self) -> Scalar | None:
        return self.node.value if isinstance(self.node, Fill) else None


def is_tangled(point: Point) -> bool:
    """Whether to compose it no further: its size grows by a factor with each view that divides."""
    return any(index.depth > _DEEPEST_DIVISION for index in point)


def reduced_element(reduce: Reduce, kept: Point, along: Point) -> Element:
    """What `reduce` takes in for its result at `kept`, at the position `along` its axes."""
    outer, inner = iter(kept), iter(along)
    point = tuple(
        next(inner if axis in reduce.axes else outer) for axis in range(reduce.source.rank)
    )
    return Element(reduce.source, point)


def split_point(reduce: Reduce, point: Point) -> tuple[Point, Point]:
    """A point of the source, as its kept and its reduced coordinates."""
    kept = tuple(index for axis, index in enumerate(point) if axis not in reduce.axes)
    return kept, tuple(point[axis] for axis in reduce.axes)


def is_widening(node: Node) -> bool:
    return is_float_cast(node) and holds_exactly(node.dtype, node.source.dtype)


def under_views(node: Node) -> Node:
    while isinstance(node, View):
        node = node.source
    return node


def beneath_views(node: Node, change: Callable[[Node], Node]) -> Node:
    """The same views over `change` of what they view, which may be of another type."""
    if not isinstance(node, View):
        return change(node)
    source = beneath_views(node.source, change)
    if source is node.source:
        return node
    return ops.view(source, node.shape, node.index, node.mask, node.fill)


def is_float_cast(node: Node) -> TypeGuard[Map]:
    return isinstance(node, Map) and node.op == "cast" and {node.dtype, node.source.dtype} <= FLOATS
