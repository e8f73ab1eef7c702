"""Bounds each row of a value that is pointwise in matmuls, before those matmuls have run.

A tile of an epilogue sees only part of a row, so it cannot find the row's largest magnitude. But
by Cauchy-Schwarz no product exceeds the length of its left row times that of the longest column of
weights. The bound is loose by orders of magnitude, which an exponent absorbs.
"""

from collections.abc import Container
from functools import cache

import torch

from fuser.ir import ops
from fuser.ir.index import axis_name
from fuser.ir.matching import Element
from fuser.ir.nodes import Contract, Fill, Map, Node
from fuser.ir.scalar import FLOATS

# Rounding to fp8 lengthens each operand by up to a sixteenth.
_ROUNDING_MARGIN = 1.15
_WITHIN_ONE = ("erf", "tanh", "sigmoid", "sin", "cos")
_SAME_MAGNITUDE = ("cast", "copy", "neg", "abs")
_BOUNDED_BY = {"add": "add", "sub": "add", "mul": "mul", "maximum": "maximum", "minimum": "maximum"}
_DEEPEST = 32


class _UnboundedError(Exception):
    """The value has no bound of this kind."""

    pass


def largest_magnitudes(x: Node, depth_rank: int) -> Node:
    """For each row, in fp32. A row runs along the last `depth_rank` axes."""
    return ops.reduce("max", ops.apply("abs", ops.widen(x)), range(-depth_rank, 0))


def bounded_magnitudes(x: Node, depth_rank: int, frozen: Container[Node]) -> Node | None:
    """At least `largest_magnitudes`, from `frozen` values and the matmuls' left operands alone."""
    rows = x.shape[: x.rank - depth_rank]
    row_axes = set(map(axis_name, range(len(rows))))

    @cache
    def bound(element: Element, ops_left: int) -> Node:
        node, point = element.unviewed()
        if node.dtype not in FLOATS - {torch.float64} or not ops_left:
            raise _UnboundedError
        match node:
            case Fill():
                return ops.full((), abs(node.value), torch.float32)
            case _ if node in frozen:
                return largest_magnitudes(node, node.rank)
            case Contract(batch_rank=0, convolution=False) if node.operands[1] in frozen:
                row = point[: len(node.rows)]
                if all(index.variables <= row_axes for index in row):
                    return ops.view(_largest_products(node), rows, row)
            case Map() if node.op in _WITHIN_ONE:
                return ops.full((), 1.0, torch.float32)
            case Map() if node.op in _SAME_MAGNITUDE:
                return bound(Element(node.source, point), ops_left - 1)
            case Map() if node.op in _BOUNDED_BY:
                operands = (bound(Element(o, point), ops_left - 1) for o in node.operands)
                return ops.apply(_BOUNDED_BY[node.op], *operands)
        raise _UnboundedError

    try:
        return ops.broadcast(bound(Element.of(x), _DEEPEST), rows)
    except _UnboundedError:
        return None


def _largest_products(node: Contract) -> Node:
    rows, columns = (_lengths(operand, node.depth_rank) for operand in node.operands)
    return ops.mul(rows, ops.mul(largest_magnitudes(columns, columns.rank), _ROUNDING_MARGIN))


def _lengths(x: Node, depth_rank: int) -> Node:
    wide = ops.widen(x)
    return ops.apply("sqrt", ops.reduce("sum", ops.mul(wide, wide), range(-depth_rank, 0)))
