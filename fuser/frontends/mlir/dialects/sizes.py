"""Sizes and positions. A program computes them with scalar ops, but a graph's shapes are fixed."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fuser.errors import FuserError
from fuser.frontends.limits import MOST_ELEMENTS
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.records import integers
from fuser.ir.index import Index, Shape, as_index
from fuser.ir.nodes import Fill, Iota, Node
from fuser.ir.scalar import INTEGERS

# In a generic op's list of sizes, this stands for the next operand.
_DYNAMIC = -(1 << 63)


def known_integer(site: Site, value: Node | int) -> int | None:
    """The value of a scalar, unless it depends on the call's data or on a loop."""
    if isinstance(value, int):
        return value
    if isinstance(value, Fill):
        return int(value.value)
    data = None if value.rank else site.trace.value_of(value, through_hidden=True)
    return None if data is None else int(data)


def known_integers(site: Site, values: Iterable[Node | int]) -> list[int]:
    known = [known_integer(site, value) for value in values]
    if None in known:
        raise FuserError(
            "a size depends on the values of an input, but fuser's shapes are fixed for each call",
            remedy="Export the program with sizes that follow from the shapes of its inputs.",
        )
    return [value or 0 for value in known]


def known_shape(site: Site, values: Iterable[Node | int]) -> Shape:
    shape = tuple(known_integers(site, values))
    elements = 1
    for size in shape:
        elements *= size or 1
        if size < 0 or elements > MOST_ELEMENTS:
            raise FuserError(f"no tensor can have the shape {list(shape)}")
    return shape


def result_shape(site: Site, dynamic: Sequence[Node | int]) -> Shape:
    """The sizes of the op's result type, with one of `dynamic` for each `?`."""
    sizes = site.result_type.sizes
    if sizes is None or sizes.count(None) != len(dynamic):
        raise FuserError(f"{site.result_type} does not take {len(dynamic)} sizes")
    remaining = iter(dynamic)
    return known_shape(site, [next(remaining) if size is None else size for size in sizes])


def merged(lists: Sequence[Any], operands: Sequence[Node]) -> list[list[Any]]:
    """Lists of numbers and values. A custom form has the values in place, a generic one marks."""
    remaining = list(reversed(operands))
    return [
        [remaining.pop() if item == _DYNAMIC else item for item in items]
        for items in (each if isinstance(each, list) else integers(each) for each in lists)
    ]


def index_of(node: Node) -> Index | None:
    """Integers as an expression over the node's axes, if they are one."""
    if isinstance(node, Iota):
        return node.index
    if isinstance(node, Fill) and node.dtype in INTEGERS:
        return as_index(int(node.value))
    return None


def fits(index: Index, dtype: torch.dtype) -> bool:
    limits = torch.iinfo(dtype)
    return limits.min <= index.low and index.high <= limits.max
