"""What convolutions and poolings of `[batch, channels, *image]` tensors share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuser.frontends.oplib.arguments import along
from fuser.ir import ops
from fuser.ir.nodes import Node

Padding = list[tuple[int, int]]


def spans(taps: Sequence[int], dilations: Sequence[int]) -> list[int]:
    """How many pixels a window covers along each axis."""
    return [(count - 1) * gap + 1 for count, gap in zip(taps, dilations, strict=True)]


def halved(total: int, odd_one_first: bool) -> tuple[int, int]:
    return (total + odd_one_first) // 2, (total + 1 - odd_one_first) // 2


def same_padding(
    x: Node, covered: Sequence[int], strides: Sequence[int], odd_one_first: bool
) -> Padding:
    """The padding that gives one window for each `stride` pixels."""
    sliding = zip(x.shape[2:], covered, strides, strict=True)
    return [halved(max(0, -n % step + span - step), odd_one_first) for n, span, step in sliding]


def biased(total: Node, bias: Node | None, dtype: torch.dtype) -> Node:
    """A convolution's wide total, with a bias for each channel, as `dtype`."""
    if bias is not None:
        total = ops.add(total, along(ops.cast(bias, total.dtype), 1, total.rank))
    return ops.cast(total, dtype)


@dataclass(frozen=True)
class Pooling:
    """A pooling's windows. `overhang` is what `ceil_mode` adds after the padding of each axis."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Padding
    overhang: Sequence[int]
    dilation: Sequence[int] | None = None

    def of(self, op: str, x: Node) -> Node:
        pairs = zip(self.padding, self.overhang, strict=True)
        sides = [(before, after + extra) for (before, after), extra in pairs]
        return ops.pool(op, x, self.size, self.stride, sides, self.dilation)

    def mean(self, x: Node, *, count_padding: bool) -> Node:
        """The overhang is never counted."""
        wide = ops.widen(x)
        counted = ops.pad(ops.full(x.shape[2:], 1, wide.dtype), self.padding, count_padding)
        sides = [(0, extra) for extra in self.overhang]
        counts = ops.pool("sum", counted, self.size, self.stride, sides, self.dilation)
        return ops.cast(ops.div(self.of("sum", wide), counts), x.dtype)
