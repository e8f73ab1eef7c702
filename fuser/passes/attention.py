"""Recognises attention by what it is: a softmax along one axis, between two contractions.

Whatever pointwise ops lie between the first contraction and the softmax become its score.
"""

import math
from collections import deque

import networkx as nx
import torch

from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.index import Index, Point, Shape, axes, axis_name, compose
from fuser.ir.matching import Element, reduced_element
from fuser.ir.nodes import Attention, Contract, Map, Node, Reduce, Step
from fuser.ir.scalar import HALVES, Scalar
from fuser.passes.triangles import diagonal_of

# Wider heads do not fit a kernel's registers, and run as two matmuls and a softmax.
LARGEST_HEAD = 256
_LONGEST_SCORE = 64
_TYPES = HALVES | {torch.float32}


def recognise_attention(graph: Graph) -> Graph:
    def recognised(node: Node) -> Node:
        if not isinstance(node, Contract) or node.depth_rank != 1 or node.dtype not in _TYPES:
            return node
        a, b = node.operands
        if len(node.columns) == 1 and node.rows and (fused := _attention(a, b, node)):
            return fused
        if len(node.rows) == len(node.columns) == 1 and (fused := _attention(b, a, node)):
            return ops.transpose(fused)
        return node

    return graph.rewritten(recognised)


def _attention(weights: Node, values: Node, outer: Contract) -> Node | None:
    """For `weights [*batch, L, S]` and `values [*outer.batch, E, S]`."""
    shape, point = weights.shape, axes(weights.shape)
    softmax = _softmax_input(Element(weights, point), values.dtype)
    if softmax is None or values.shape[-2] > LARGEST_HEAD:
        return None
    scores, zero_empty_rows = softmax
    scores, diagonal = _without_causal_mask(scores, shape)
    below = _maps_under(scores)
    for product in below:
        if operands := _queries_and_keys(product, shape):
            break
    else:
        return None
    extras, score = _score_program(below, scores, product)
    spread = (*shape[:-2], shape[-1], values.shape[-2])
    *batch, key, column = axes(spread)
    v = ops.view(values, spread, [*batch[: outer.batch_rank], column, key])
    return Attention(
        shape=(*shape[:-1], spread[-1]),
        dtype=outer.dtype,
        operands=(*operands, v, *(ops.view(node, shape, at) for node, at in extras)),
        product_dtype=product.node.dtype,
        score=score,
        diagonal=diagonal,
        zero_empty_rows=zero_empty_rows,
    )


def _softmax_input(weights: Element, precision: torch.dtype) -> tuple[Element, bool] | None:
    """The scores of which `weights` is the softmax along its last axis; and `zero_empty_rows`."""
    key, length = weights.point[-1], weights.node.shape[-1]

    def along_keys(op: str, statistic: Element) -> Element | None:
        """What the statistic reduces, if it is `op` along the keys."""
        node = statistic.node
        if (
            isinstance(node, Reduce)
            and (node.op, len(node.axes), node.count) == (op, 1, length)
            and not any(index.variables & key.variables for index in statistic.point)
        ):
            return reduced_element(node, statistic.point, (key,)).resolved(precision)
        return None

    def tested_for_emptiness(condition: Element) -> Element | None:
        """`x`, if the condition is `max(x) == -inf` or `all(x == -inf)`."""
        if top := _equal_to_lowest(condition):
            return along_keys("max", top)
        match condition.arguments("cast"):
            case [least] if (flags := along_keys("min", least)) and flags.arguments("cast"):
                x = _equal_to_lowest(flags.arguments("cast")[0])
                return x and x.resolved(precision)
        return None

    weights, guarded = weights.resolved(precision), None
    match weights.arguments("where", precision):
        case [condition, zero, chosen] if zero.literal == 0:
            if guarded := tested_for_emptiness(condition):
                weights = chosen
    match weights.arguments("div", precision) or _times_reciprocal(weights, precision):
        case [raised, total] if raised.arguments("exp") and along_keys("sum", total) == raised:
            match raised.arguments("exp", precision)[0].arguments("sub"):
                case [scores, top] if guarded in (None, scores.resolved(precision)):
                    terms = along_keys("max", top if guarded else _without_floor(top, precision))
                    if terms and not guarded:
                        terms = _with_nans(terms, precision)
                    if terms == scores.resolved(precision):
                        return scores, guarded is not None
    return None


def _equal_to_lowest(test: Element) -> Element | None:
    match test.arguments("eq"):
        case [x, lowest] if lowest.literal == -math.inf:
            return x
    return None


def _without_floor(top: Element, precision: torch.dtype) -> Element:
    """A max may start from the least float. Only a row of -inf differs, and is NaN anyway."""
    match top.arguments("maximum", precision):
        case [peak, floor] if floor.literal == torch.finfo(top.node.dtype).min:
            return peak
    return top


def _with_nans(terms: Element, precision: torch.dtype) -> Element:
    """A max may skip NaNs. They reach the sum, and so the whole row, all the same."""
    match terms.arguments("where", precision):
        case [condition, skipped, x] if skipped.literal == -math.inf:
            if condition.arguments("ne", precision) == [x, x]:
                return x
    return terms


def _times_reciprocal(product: Element, precision: torch.dtype) -> list[Element]:
    """`[x, y]` if the product is `x * (1 / y)`."""
    factors = product.arguments("mul", precision)
    for x, reciprocal in zip(factors, reversed(factors), strict=True):
        match reciprocal.arguments("div", precision):
            case [one, y] if one.literal == 1:
                return [x, y]
    return []


def _without_causal_mask(scores: Element, shape: Shape) -> tuple[Element, int | None]:
    """Takes off a last op that only hides the keys past a diagonal, which can be skipped."""
    visible: Scalar
    invisible: Scalar
    match scores.arguments("where"):
        case [condition, shown, hidden] if hidden.literal == -math.inf:
            mask, visible, invisible = condition, True, False
        case [condition, hidden, shown] if hidden.literal == -math.inf:
            mask, visible, invisible = condition, False, True
        case _ if terms := scores.arguments("add"):
            (shown, mask), visible, invisible = terms, 0, -math.inf
        case _:
            return scores, None
    diagonal = diagonal_of(mask, shape, visible, invisible)
    return scores if diagonal is None else shown, diagonal


def _maps_under(scores: Element) -> dict[Element, list[Element]]:
    """The nearest elements that `scores` is a pointwise function of, each with its arguments."""
    below: dict[Element, list[Element]] = {scores: []}
    queue = deque([scores])
    while queue and len(below) < _LONGEST_SCORE:
        node, point = element = queue.popleft()
        if isinstance(node, Map):
            below[element] = [Element(operand, point).unviewed() for operand in node.operands]
            fresh = [
                argument for argument in dict.fromkeys(below[element]) if argument not in below
            ]
            below |= {argument: [] for argument in fresh}
            queue += fresh
    return below


def _queries_and_keys(product: Element, shape: Shape) -> tuple[Node, Node] | None:
    node, point = product
    if not isinstance(node, Contract) or node.depth_rank != 1 or node.depth[0] > LARGEST_HEAD:
        return None
    if node.dtype not in _TYPES or node.source.dtype not in _TYPES:
        return None
    rows_end = node.batch_rank + len(node.rows)
    sides = [
        (node.operands[0], point[:rows_end]),
        (node.operands[1], point[: node.batch_rank] + point[rows_end:]),
    ]
    query_axis, key_axis = len(shape) - 2, len(shape) - 1

    def uses(at: Point, axis: int) -> bool:
        return any(axis_name(axis) in index.variables for index in at)

    def operand(source: Node, at: Point, length: int) -> Node:
        spread = (*shape[:-2], length, node.depth[0])
        *batch, row, depth = axes(spread)
        index: list[Index] = [*compose(at, (*batch, row, row)), depth]
        return ops.view(source, spread, index)

    for (q, q_at), (k, k_at) in (sides, sides[::-1]):
        if uses(k_at, key_axis) and not uses(q_at, key_axis) and not uses(k_at, query_axis):
            return operand(q, q_at, shape[-2]), operand(k, k_at, shape[-1])
    return None


def _score_program(
    below: dict[Element, list[Element]], scores: Element, product: Element
) -> tuple[list[Element], tuple[Step, ...]]:
    """The elements that the scores read beside the product, and the steps from them all."""
    flow = nx.DiGraph(
        (argument, user) for user, arguments in below.items() for argument in arguments
    )
    flow.add_node(scores)
    following = nx.descendants(flow, product)
    steps = [element for element in nx.topological_sort(flow) if element in following]
    read = dict.fromkeys(argument for step in steps for argument in below[step])
    extras = [element for element in read if element != product and element not in following]
    number = {element: n for n, element in enumerate([product, *extras, *steps])}
    return extras, tuple(
        Step(step.node.attributes["op"], step.node.dtype, tuple(number[a] for a in below[step]))
        for step in steps
    )
