"""Aliasing: tensors that share a storage see each other's in-place changes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.ir import ops
from fuser.ir.bounds import Mask, all_of, at_least, below
from fuser.ir.index import ZERO, Index, Point, Shape, axes, steps, weighted_sum
from fuser.ir.nodes import Node
from fuser.ir.scalar import DTYPES, type_name


@dataclass(frozen=True)
class Layout:
    """Where the elements of a tensor lie in its storage."""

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
    """The present value of the tensor that first had a storage, and that tensor's layout."""

    node: Node
    layout: Layout


class Value:
    """A tensor of the traced program. `example` is a fake tensor that lies as it does."""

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

    def write(self, node: Node) -> None:
        if self.is_whole_storage:
            self.storage.node = node
        elif node.numel:
            self.storage.node = _written(self.storage, self.layout, node)
        self._node, self._read_from = node, self.storage.node


def shares_storage(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def dense_strides(tensor: Tensor) -> Shape:
    """The strides of a tensor without gaps or overlap whose axes are in the order of this one's."""
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(like).stride()


def read_view(storage: Storage, example: Tensor) -> Node:
    point, mask = storage.layout.locate(Layout.of(example).address)
    return _reinterpreted(ops.view(storage.node, example.shape, point, mask), example.dtype)


def _written(storage: Storage, layout: Layout, patch: Node) -> Node:
    whole, rank = storage.node, len(layout.shape)
    patch = _reinterpreted(patch, whole.dtype)
    target, _ = storage.layout.locate(layout.address)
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


def _reinterpreted(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype.itemsize != dtype.itemsize or not {node.dtype, dtype} <= DTYPES:
        raise FuserError(
            f"an in-place op changes a tensor that is viewed as {type_name(dtype)}",
            remedy="Clone the view, or use the op's out-of-place form.",
        )
    return ops.bitcast(node, dtype)
