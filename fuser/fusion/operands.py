"""Recognises the operands that a copy engine can load: aligned, strided and perhaps zero-padded."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fuser.fusion.group import Group
from fuser.fusion.slices import arguments
from fuser.ir.bounds import ALWAYS, Mask, all_of, mask_at
from fuser.ir.index import ZERO, Index, Point, Shape, as_index, unravel, variable, weighted_sum
from fuser.ir.matching import Element
from fuser.ir.nodes import Concat, Contract, Fill, Iota, Map, Node, View, Weight
from fuser.ir.scalar import FP8, HALVES

_ALIGNMENT = 16
# Coordinates are 32-bit, and a tile may overrun the result.
_MOST_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Operand:
    """Part of `tensor`'s memory, from element `start` on. Past `shape` it reads as zero.

    A matrix has the axes `[rows, depth]`. An image has `[images, height, width, channels]`, and a
    `padding` and a `dilation` for its height and its width.
    """

    tensor: Node
    start: int
    shape: Shape
    strides: Shape
    padding: Shape = ()
    dilation: Shape = ()

    @property
    def is_image(self) -> bool:
        return bool(self.padding)


@dataclass(frozen=True)
class Term:
    """A product that is summed into a group's accumulators, with a right operand for each."""

    left: Operand
    rights: tuple[Operand, ...]
    # A matrix's depth, or an image's taps and channels.
    depth: Shape


def terms_of(group: Group) -> tuple[Term, ...]:
    """The anchor's and any addend's, or none unless all else in the group is a known epilogue."""
    anchor, addends = group.anchor, [group.addend] if group.addend else []
    products = [*group.contractions, *addends]
    if not (isinstance(anchor, Contract) and 1 <= len(products) <= 2):
        return ()
    known = {*products, *(group.reductions if group.block else ())}
    if not all(_is_plain(node, anchor) for node in products) or not all(
        node in known or isinstance(node, Map | View | Concat | Fill | Iota) for node in group.nodes
    ):
        return ()
    for form in (_as_matrix, _as_image):
        terms = [_term(group, twins, form) for twins in (group.contractions, addends) if twins]
        if all(terms):
            return tuple(filter(None, terms))
    return ()


def _term(
    group: Group, twins: list[Contract], form: Callable[[Group, Contract], Operand | None]
) -> Term | None:
    left, *others = (form(group, node) for node in twins)
    rights = [_matrix(group, node.operands[1], node, node.columns) for node in twins]
    if left is None or None in rights or any(other != left for other in others):
        return None
    depth = twins[0].depth if left.is_image else left.shape[1:]
    return Term(left, tuple(filter(None, rights)), depth)


def _is_plain(node: Contract, anchor: Contract) -> bool:
    dtype = anchor.source.dtype
    return (
        (dtype in HALVES | FP8 or (dtype == torch.float32 and node.tf32))
        and all(operand.dtype == dtype for operand in node.operands)
        and (node.rows, node.columns) == (anchor.rows, anchor.columns)
        and math.prod(node.batch) == 1
        and node.numel <= _MOST_ELEMENTS
    )


def _as_matrix(group: Group, node: Contract) -> Operand | None:
    return _matrix(group, node.source, node, node.rows)


def _matrix(group: Group, operand: Node, node: Contract, side: Shape) -> Operand | None:
    shape = math.prod(side), math.prod(node.depth)
    line, depth = variable("line", shape[0]), variable("depth", shape[1])
    point = unravel(ZERO, node.batch) + unravel(line, side) + unravel(depth, node.depth)
    if not (read := _read(group, Element(operand, point))):
        return None
    tensor, offset, mask = read
    stride = _factor(offset, line)
    if mask or offset != line * stride + depth + offset.constant:
        return None
    return _if_aligned(Operand(tensor, offset.constant, shape, (stride, 1)))


def _as_image(group: Group, node: Contract) -> Operand | None:
    """Each tap of a two-dimensional convolution must read the same image, only shifted."""
    if node.depth_rank != 3 or len(node.rows) < 2:
        return None
    outer, channels = node.rows[:-2], node.depth[-1]
    image, channel = variable("image", math.prod(outer)), variable("channel", channels)
    pixels: Point = tuple(map(variable, ("y", "x"), node.rows[-2:]))
    taps: Point = tuple(map(variable, ("tap_y", "tap_x"), node.depth[:2]))
    point = (*unravel(ZERO, node.batch), *unravel(image, outer), *pixels, *taps, channel)
    if not (read := _read(group, Element(node.source, point))):
        return None
    tensor, offset, mask = read
    strides = tuple(_factor(offset, pixel) for pixel in pixels)
    if min(strides) <= 0:
        return None
    dilation = tuple(_factor(offset, tap) // by for tap, by in zip(taps, strides, strict=True))
    shifted = tuple(p + tap * gap for p, tap, gap in zip(pixels, taps, dilation, strict=True))
    limits = {(bound.index, bound.upper): bound.limit for bound in mask}
    padding = tuple(limits.pop((index, False), index.low) for index in shifted)
    ends = tuple(limits.pop((index, True), index.high + 1) for index in shifted)
    height, width = (end - before for end, before in zip(ends, padding, strict=True))
    between = _factor(offset, image) or height * strides[0]
    expected = image * between + weighted_sum(shifted, strides) + channel + offset.constant
    if limits or offset != expected:
        return None
    start = offset.constant + weighted_sum(tuple(map(as_index, padding)), strides).constant
    shape = math.prod(outer), height, width, channels
    return _if_aligned(Operand(tensor, start, shape, (between, *strides, 1), padding, dilation))


def _read(group: Group, element: Element) -> tuple[Node, Index, Mask] | None:
    """The input that the element is a view of, its offset there, and where it is not zero."""
    mask = ALWAYS
    while element.node not in group.inputs:
        node = element.node
        if not isinstance(node, View) or (node.mask and node.fill != 0):
            return None
        mask = all_of([mask, mask_at(node.mask, element.point)])
        (element,) = arguments(element)
    return element.node, weighted_sum(element.point, group.strides[element.node]), mask


def _factor(offset: Index, of: Index) -> int:
    return next((factor for atom, factor in offset.terms if atom == of.atom), 0)


def _if_aligned(operand: Operand) -> Operand | None:
    tensor, outer = operand.tensor, operand.strides[:-1]
    aligned = (not isinstance(tensor, Weight) or tensor.aligned) and all(
        count * tensor.dtype.itemsize % _ALIGNMENT == 0 for count in (operand.start, *outer)
    )
    forwards = operand.start >= 0 and min(*operand.shape, *outer) > 0
    return operand if aligned and forwards else None
