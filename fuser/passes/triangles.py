"""Tells whether an attention's mask is a triangle, without making the table of a long one."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from fuser.ir import ops
from fuser.ir.bounds import mask_at
from fuser.ir.graph import upstream
from fuser.ir.index import ZERO, Index, Point, Shape, axes, compose
from fuser.ir.matching import Element
from fuser.ir.nodes import Attention, Contract, Fill, Input, Iota, Map, Node, Opaque, View, Weight
from fuser.ir.reference import evaluate_nodes
from fuser.ir.scalar import COMPARISONS, Scalar, highest, lowest

# A larger mask that follows no rule is left to the kernel, which then skips no keys.
_LARGEST_TABLE = 1 << 26


def diagonal_of(mask: Element, shape: Shape, visible: Scalar, hidden: Scalar) -> int | None:
    """The last key that the first query sees, if each later query sees one more."""
    *batch, query, key = axes(shape)
    per_batch = frozenset().union(*(index.variables for index in batch))
    if _follows_distance(mask, key - query):
        # Between them, the first column and the first row have every distance.
        (down,), (across,) = axes(shape[-2:-1]), axes(shape[-1:])
        column = _table(mask, shape[-2:-1], (*[ZERO] * len(batch), down, ZERO))
        row = _table(mask, shape[-1:], (*[ZERO] * len(batch), ZERO, across))
        if not (column == visible).all():
            return None
        table = row[None]
    elif any(index.variables & per_batch for index in mask.point) or not _is_cheap(mask, shape):
        return None
    else:
        table = _table(mask, shape[-2:], (*[ZERO] * len(batch), *axes(shape[-2:])))
    diagonal = int((table[0] == visible).sum()) - 1
    past = torch.ones(table.shape, dtype=torch.bool).triu(diagonal + 1)
    is_triangle = diagonal >= 0 and torch.where(past, table == hidden, table == visible).all()
    return diagonal if is_triangle else None


def _follows_distance(mask: Element, distance: Index) -> bool:
    """Whether it is a function of `distance` alone."""

    def is_multiple(index: Index) -> bool:
        moving = index - index.constant
        return any(moving == distance * sign for sign in (0, 1, -1))

    @functools.cache
    def follows(element: Element) -> bool:
        node, point = element.unviewed()
        match node:
            case Fill():
                return True
            case Iota():
                return is_multiple(compose((node.index,), point)[0])
            case View() if node.mask and isinstance(node.source, Fill):
                return all(is_multiple(bound.index) for bound in mask_at(node.mask, point))
            case Map():
                operands = [Element(operand, point) for operand in node.operands]
                match list(map(_index, operands)):
                    case [Index() as a, Index() as b] if node.op in (*COMPARISONS, "sub"):
                        return is_multiple(a - b)
                return all(map(follows, operands))
        return False

    return follows(mask)


def _index(element: Element) -> Index | None:
    """The expression of the position that it equals, if it is one and its type holds it."""
    node, point = element.unviewed()
    if not isinstance(node, Iota) or node.dtype.is_floating_point:
        return None
    fits = lowest(node.dtype) <= node.index.low and node.index.high <= highest(node.dtype)
    return compose((node.index,), point)[0] if fits else None


def _is_cheap(mask: Element, shape: Shape) -> bool:
    """Whether its table is small, and needs no data."""

    def is_unknown(node: Node) -> bool:
        is_data = isinstance(node, Input | Weight | Opaque | Contract | Attention)
        return is_data or node.numel > _LARGEST_TABLE

    nodes = upstream([mask.node], stop=is_unknown)
    return shape[-2] * shape[-1] <= _LARGEST_TABLE and not any(map(is_unknown, nodes))


def _table(mask: Element, shape: Shape, where: Point) -> Tensor:
    """The mask's values at `where`, which is over `axes(shape)`. Maps compute no others."""

    @functools.cache
    def sampled(element: Element) -> Node:
        node, point = element.unviewed()
        if not isinstance(node, Map):
            return ops.view(node, shape, point)
        operands = (sampled(Element(operand, point)) for operand in node.operands)
        return replace(node, shape=shape, operands=tuple(operands))

    return evaluate_nodes([sampled(Element(mask.node, compose(mask.point, where)))], {})[0]
