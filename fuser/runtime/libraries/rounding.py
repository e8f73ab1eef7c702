"""Finds where a program rounds a product to its operands' type, which a library returns."""

from typing import NamedTuple

import torch

from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.index import ZERO, axes, compose
from fuser.ir.matching import Element
from fuser.ir.nodes import Contract, Map, Node, View


class Rounding(NamedTuple):
    """A product plus `bias`, `rounded` to its operands' type, over the product's own axes."""

    rounded: Element
    bias: Node | None


def rounding_of(product: Node, graph: Graph) -> Rounding | None:
    """None if anything but a bias sees the product's wider digits, or its wider range.

    Two convolutions that fusion sums before their biases are each rounded alone, as they were.
    """
    dtype, (node, point), bias = product.source.dtype, Element.of(product), None
    alone, summed = Rounding(Element(node, point), None), False
    found = alone if node.dtype == dtype else None
    while node not in graph.outputs and len(users := graph.users(node)) == 1:
        (user,) = users
        if isinstance(user, View) and user.inverse is not None:
            point = compose(user.inverse, point)
        elif not isinstance(user, Map):
            break
        elif user.op == "add" and all(map(_is_convolution, user.operands)):
            summed = True
        elif user.op == "add" and (summed or bias is None) and node.dtype == torch.float32:
            others = [Element(operand, point) for operand in user.operands if operand is not node]
            if not others or (bias := _column_vector(product, others[0])) is None:
                break
        elif not (user.op == "cast" and user.dtype == dtype):
            break
        node = user
        if node.dtype == dtype:
            found = alone if summed else Rounding(Element(node, point), bias)
    return found


def _is_convolution(node: Node) -> bool:
    return isinstance(node, Contract) and node.convolution


def _column_vector(product: Node, addend: Element) -> Node | None:
    if not isinstance(product, Contract):
        return None
    node, point = addend.resolved()
    before = product.rank - len(product.columns)
    rows = frozenset().union(*(axis.variables for axis in axes(product.shape)[:before]))
    if any(index.variables & rows for index in point):
        return None
    index = compose(point, (*[ZERO] * before, *axes(product.columns)))
    vector = ops.view(node, product.columns, index)
    return ops.reshape(vector, (vector.numel,))
