"""Splits a contraction whose two halves gate each other, as in GEGLU, into two contractions.

Fusion then gives them one kernel with two accumulators, and the halves never reach memory.
"""

import math
from dataclasses import replace

from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.index import Shape
from fuser.ir.matching import Element
from fuser.ir.nodes import Contract, Map, Node, View

# Ops between the contraction and its halves, and between the halves and their meeting.
_MOST_OPS = 12


def split_gates(graph: Graph) -> Graph:
    products = (n for n in graph if isinstance(n, Contract) and n.uses_tensor_cores and n.columns)
    halves = {half for product in products for half in _meeting_halves(graph, product)}
    return graph.rewritten(lambda half: _halved(Element.of(half), half.shape) or half, only=halves)


def _meeting_halves(graph: Graph, product: Contract) -> list[Node]:
    users = graph.users(product)
    for _ in range(_MOST_OPS):
        if len(users) == 1 and isinstance(users[0], Map | View) and users[0].numel == product.numel:
            users = graph.users(users[0])
    if len(users) != 2 or not all(
        isinstance(u, View) and 2 * u.numel == product.numel for u in users
    ):
        return []
    first, second = (_pointwise_users(graph, half) for half in users)
    return users if first & second else []


def _pointwise_users(graph: Graph, node: Node) -> set[Node]:
    reached = {node}
    for _ in range(_MOST_OPS):
        reached |= {user for each in reached for user in graph.users(each) if isinstance(user, Map)}
    return reached


def _halved(element: Element, shape: Shape, ops_left: int = _MOST_OPS) -> Node | None:
    """The element, over `shape`, from only the columns of its contraction that it needs."""
    node, point = element.unviewed()
    if isinstance(node, Contract) and node.columns and node.numel == 2 * math.prod(shape):
        start, length = point[-1].low, node.shape[-1] // 2
        if point[-1].high - start + 1 != length:
            return None
        a, b = node.operands
        columns = ops.narrow(b, b.rank - node.depth_rank - 1, start, length)
        half = replace(node, shape=(*node.shape[:-1], length), operands=(a, columns))
        return ops.view(half, shape, (*point[:-1], point[-1] - start))
    if not (isinstance(node, Map) and ops_left and node.numel == 2 * math.prod(shape)):
        return None
    halves = [_halved(Element(operand, point), shape, ops_left - 1) for operand in node.operands]
    if not any(halves):
        return None
    operands = (h or ops.view(o, shape, point) for h, o in zip(halves, node.operands, strict=True))
    return replace(node, shape=shape, operands=tuple(operands))
