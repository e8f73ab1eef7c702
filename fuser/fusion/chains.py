"""Puts a contraction inside the only group that reads it: a small matmul, or a short attention."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from fuser.fusion.choices import Choices
from fuser.fusion.group import Group
from fuser.fusion.slices import BackwardSlice
from fuser.ir.index import Index, ravel
from fuser.ir.matching import Element
from fuser.ir.nodes import Attention, Contract, Node

# One tile holds the whole of the first contraction's depth, and of the second's columns.
_WIDEST_END = 256
_MOST_KEYS = 128


def join_chains(groups: list[Group], results: Iterable[Node], choices: Choices) -> list[Group]:
    readers = Counter([*results, *(node for group in groups for node in group.inputs)])
    feeders = {
        node: group
        for group in groups
        for node in group.outputs
        if len(group.outputs) == readers[node] == 1 and _is_plain(group) and not group.reductions
    }
    joined = dict(zip(groups, groups, strict=True))
    for second in groups:
        for middle in second.inputs:
            first = feeders.get(middle)
            if (
                first
                and joined.get(first) is first
                and (chain := _chain(first, middle, second, choices))
            ):
                joined[second] = chain
                del joined[first]
                break
    return list(joined.values())


def _is_plain(group: Group) -> bool:
    if len(group.contractions) != 1 or group.addend:
        return False
    (node,) = group.contractions
    return node.uses_tensor_cores and math.prod(node.batch) == 1


def _chain(first: Group, middle: Node, second: Group, choices: Choices) -> Group | None:
    (inner,), outer = first.contractions, second.anchor
    if isinstance(outer, Attention):
        wanted = choices.own_queries and outer.operands[1].shape[-2] <= _MOST_KEYS
    else:
        wanted = choices.chains and _is_plain(second)
    if not (wanted and outer):
        return None
    left, *others = map(Element.of, outer.operands)
    outputs = (Element(node, at) for node, at in second.outputs.items())
    elsewhere = BackwardSlice.of(
        [*others, *outputs], {*second.inputs, outer, *second.reductions}.__contains__
    )
    inputs = tuple(dict.fromkeys(n for n in (*first.inputs, *second.inputs) if n is not middle))
    backward = BackwardSlice.of([left], lambda node: node is inner or node in inputs)
    places = [_as_matrix(read, len(inner.columns)) for read in backward.reads if read.node is inner]
    alone = len(places) == 1 and all(read.node is not middle for read in elsewhere.reads)
    if not (alone and inner.numel == left.node.numel and _fits(inner, outer, *places[0])):
        return None
    strides = first.strides | second.strides
    del strides[middle]
    return replace(second, inputs=inputs, strides=strides, inner=inner)


def _fits(inner: Contract, outer: Node, row: Index, column: Index) -> bool:
    """Whether a tile of the outer's left operand is a tile of the inner, at `row` and `column`."""
    left = Element.of(outer.source)
    if isinstance(outer, Contract):
        narrow = max(math.prod(inner.depth), math.prod(outer.columns)) <= _WIDEST_END
        return narrow and (row, column) == _as_matrix(left, outer.depth_rank)
    *_, query, depth = left.point
    known = frozenset().union(*(index.variables for index in left.point))
    apart = not (row.variables & depth.variables or column.variables & query.variables)
    return apart and row.variables | column.variables <= known


def _as_matrix(element: Element, inner_rank: int) -> tuple[Index, Index]:
    """The element's row and column, where the last `inner_rank` axes make a row."""
    shape, point, cut = element.node.shape, element.point, element.node.rank - inner_rank
    return ravel(point[:cut], shape[:cut]), ravel(point[cut:], shape[cut:])
