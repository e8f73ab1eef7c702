"""Aliasing: tensors that share a storage see each other's in-place changes."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass

import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.capture import can_be_returned
from fuser.ir import ops
from fuser.ir.bounds import Mask, all_of, at_least, below
from fuser.ir.index import ZERO, Index, Point, Shape, axes, steps, weighted_sum
from fuser.ir.nodes import Node
from fuser.ir.scalar import DTYPES, type_name


@dataclass(frozen=True)
class Layout:
    """A tensor's shape, strides and offset in its storage."""

    shape: Shape
    strides: Shape
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def address(self) -> Index:
        return weighted_sum(axes(self.shape), self.strides) + self.offset

    @property
    def moving_axes(self) -> list[int]:
        """The axes along which the address changes, longest stride first."""
        moving = [a for a, size in enumerate(self.shape) if size > 1 and self.strides[a]]
        return sorted(moving, key=lambda axis: -self.strides[axis])

    @property
    def interleaves(self) -> bool:
        """Whether a step along some axis ends within the span of the finer axes."""
        span = 0
        for axis in reversed(self.moving_axes):
            if self.strides[axis] <= span:
                return True
            span += (self.shape[axis] - 1) * self.strides[axis]
        return False

    def in_parts(self, count: int) -> Layout:
        """The same memory, with each element cut into `count` parts along a new last axis."""
        strides = (*(stride * count for stride in self.strides), 1)
        return Layout((*self.shape, count), strides, self.offset * count)

    def holds(self, view: Layout) -> bool:
        """Whether each element of `view` is surely one of these."""
        return 0 in view.shape or not (self.interleaves or self.locate(view.address)[1])

    def locate(self, address: Index) -> tuple[Point, Mask]:
        """The element at `address`, and the condition that there is one."""
        if self.interleaves:
            raise FuserError(
                "an in-place op involves a view whose elements overlap",
                remedy="Clone the tensor before changing it.",
            )
        rest, point = address - self.offset, [ZERO] * len(self.shape)
        masks = [at_least(rest, 0)]
        for axis in self.moving_axes:
            point[axis], rest = rest // self.strides[axis], rest % self.strides[axis]
            masks.append(below(point[axis], self.shape[axis]))
        return tuple(point), all_of([*masks, below(rest, 1)])


@dataclass(eq=False)
class Storage:
    """A block of memory, as the present value and the layout of the tensor that first had it."""

    node: Node
    layout: Layout

    def in_units(self, itemsize: int) -> Storage:
        """The same bytes as integers of `itemsize`, for a view of another type."""
        count = self.node.dtype.itemsize // itemsize
        return Storage(ops.unpack(self.node, itemsize), self.layout.in_parts(count))


class Value:
    """A tensor of the traced program. `example` is a fake tensor with its layout."""

    def __init__(self, node: Node, example: Tensor, storage: Storage | None = None) -> None:
        self.example, self.layout = example, Layout.of(example)
        self.storage = storage or Storage(node, self.layout)
        self._node, self._read_from = node, self.storage.node

    @property
    def is_whole_storage(self) -> bool:
        return self.layout == self.storage.layout and self._node.dtype == self.storage.node.dtype

    def read(self) -> Node:
        if self._read_from is not self.storage.node:
            self._node, self._read_from = read_view(self.storage, self.example), self.storage.node
        return self._node

    def write(self, node: Node, *, idempotent: bool = False) -> None:
        """Elements that overlap have one right value only after an `idempotent` op."""
        storage, dtype = self.storage, self.storage.node.dtype
        if self.is_whole_storage:
            storage.node = node
        elif node.numel and node.dtype == dtype:
            storage.node = _written(storage, self.layout, node, idempotent)
        elif node.numel:
            # The node of a bool tensor has no room for other bytes than 0 and 1.
            unit, layout = _common_unit(storage, self.example, DTYPES - {torch.bool})
            parts = _written(storage.in_units(unit), layout, ops.unpack(node, unit), idempotent)
            storage.node = ops.pack(parts, dtype)
        self._node, self._read_from = node, self.storage.node


def dense_strides(tensor: Tensor) -> Shape:
    """The strides of a tensor without gaps or overlap whose axes are in the order of this one's."""
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(like).stride()


def result_strides(tensor: Tensor) -> Shape:
    strides = tensor.stride()
    return strides if can_be_returned(tensor.shape, strides) else dense_strides(tensor)


def read_view(storage: Storage, example: Tensor) -> Node:
    if example.dtype == storage.node.dtype:
        return _read(storage, Layout.of(example))
    unit, layout = _common_unit(storage, example, DTYPES)
    return ops.pack(_read(storage.in_units(unit), layout), example.dtype)


def _read(storage: Storage, layout: Layout) -> Node:
    return ops.view(storage.node, layout.shape, *storage.layout.locate(layout.address))


def _written(storage: Storage, layout: Layout, patch: Node, idempotent: bool) -> Node:
    whole, rank = storage.node, len(layout.shape)
    target, _ = storage.layout.locate(layout.address)
    if layout.interleaves:
        return ops.overwrite_at(whole, patch, target, may_repeat=idempotent)
    independent = sum(len(i.variables) for i in target) == len(layout.moving_axes)
    if not independent or any(index.depth for index in target):
        return _overlaid(whole, patch, *layout.locate(storage.layout.address))
    # The usual slices: solving for one axis at a time keeps divisions out of the index.
    point, masks = [ZERO] * rank, []
    for position, index in zip(axes(whole.shape), target, strict=True):
        part, mask = Layout(layout.shape, steps(index, rank), index.constant).locate(position)
        point = [a + b for a, b in zip(point, part, strict=True)]
        masks.append(mask)
    return _overlaid(whole, patch, tuple(point), all_of(masks))


def _overlaid(x: Node, patch: Node, point: Point, mask: Mask) -> Node:
    """`patch[point]` where `mask` holds, and `x` elsewhere."""
    placed = ops.view(patch, x.shape, point, mask)
    if not mask:
        return placed
    covered = ops.view(ops.full((), True, torch.bool), x.shape, (), mask, False)
    return ops.where(covered, placed, x)


def _common_unit(storage: Storage, view: Tensor, storable: Set[torch.dtype]) -> tuple[int, Layout]:
    """The narrower of their elements' sizes, and the layout of `view` in parts of that size."""
    if storage.node.dtype not in storable or view.dtype not in DTYPES:
        raise FuserError(
            f"an in-place op changes a tensor that is viewed as {type_name(view.dtype)}",
            remedy="Clone the view, or use the op's out-of-place form.",
        )
    unit = min(storage.node.dtype.itemsize, view.itemsize)
    return unit, Layout.of(view).in_parts(view.itemsize // unit)
