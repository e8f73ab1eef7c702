"""Nearest-neighbour and linear resizing of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy
import torch

from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import LONGEST_LOOP, along
from fuser.ir import ops
from fuser.ir.index import axes
from fuser.ir.nodes import Node

# For each pixel of one axis of the result: a position in the source, and its weight.
Tap = tuple[Node, Node]


@dataclass(frozen=True)
class Resizing:
    """One axis, going from `length` to `count` pixels. `factor` is the scale that was asked for."""

    axis: int
    length: int
    count: int
    factor: float | None

    @property
    def step(self) -> float:
        return 1 / self.factor if self.factor else self.length / self.count

    def pixels(self, dtype: torch.dtype) -> Node:
        return ops.cast(ops.iota((self.count,), 0, torch.int32), dtype)

    def centres(self, dtype: torch.dtype, align_corners: bool) -> Node:
        """Where each pixel of the result lies in the source."""
        if align_corners:
            return ops.mul(self.pixels(dtype), (self.length - 1) / max(self.count - 1, 1))
        return ops.sub(ops.mul(ops.add(self.pixels(dtype), 0.5), self.step), 0.5)


def resizings_of(
    x: Node, size: Sequence[int] | None, scales: Sequence[Sequence[float] | float | None]
) -> list[Resizing]:
    """The `vec` overloads give the scales as one list, and the others one by one."""
    require(all(x.shape[2:]), "its image is empty")
    listed = [f for scale in scales for f in (scale if isinstance(scale, Sequence) else [scale])]
    factors = listed + [None] * (x.rank - 2 - len(listed))
    size = size or [int(n * (f or 1)) for n, f in zip(x.shape[2:], factors, strict=True)]
    require(max(size) <= LONGEST_LOOP, "its image is too large")
    return [Resizing(a, x.shape[a], size[a - 2], factors[a - 2]) for a in range(2, x.rank)]


def nearest(
    offset: float, x: Node, size: Sequence[int] | None, *scales: Sequence[float] | float | None
) -> Node:
    for resizing in resizings_of(x, size, scales):
        axis, length, count = resizing.axis, resizing.length, resizing.count
        if count == length and not offset:  # whatever the factor, as in PyTorch
            continue
        ratio = count / length
        # Only then do the floats that PyTorch computes positions in agree with whole numbers.
        if resizing.factor in (None, ratio) and _divides_exactly(resizing, offset):
            shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
            at = list(axes(shape))
            at[axis] = (at[axis] * 2 + int(2 * offset)) * length // (2 * count)
            x = ops.view(x, shape, at)
        else:
            positions = ops.mul(ops.add(resizing.pixels(torch.float32), offset), resizing.step)
            x = ops.take(x, axis, ops.cast(positions, torch.int32), clamp=True)
    return x


def _divides_exactly(resizing: Resizing, offset: float) -> bool:
    pixels = numpy.arange(resizing.count)
    rounded = (pixels + offset).astype(numpy.float32) * numpy.float32(resizing.step)
    exact = (2 * pixels + int(2 * offset)) * resizing.length // (2 * resizing.count)
    return numpy.array_equal(rounded.astype(numpy.int64), exact)


def linear_taps(centres: Node) -> list[Tap]:
    centres = ops.maximum(centres, 0)
    left = ops.cast(centres, torch.int32)
    beyond = ops.sub(centres, ops.cast(left, centres.dtype))
    return [(left, ops.sub(1, beyond)), (ops.add(left, 1), beyond)]


def blended(x: Node, shape: tuple[int, ...], taps: Sequence[list[Tap]]) -> Node:
    """The weighted sums of pixels that `taps` gives for each of the last axes."""
    first = x.rank - len(taps)

    def blend(chosen: list[Node]) -> Node:
        """Every tap reads `x` itself, so that the whole is one pointwise kernel."""
        axis = first + len(chosen)
        if axis == x.rank:
            return ops.widen(ops.gather(x, shape, [*axes(shape)[:first], *chosen], clamp=True))
        terms = (
            ops.mul(blend([*chosen, along(position, axis, x.rank)]), along(weight, axis, x.rank))
            for position, weight in taps[axis - first]
        )
        return reduce(ops.add, terms)

    return ops.cast(blend([]), x.dtype)


def banded(x: Node, axis: int, positions: torch.Tensor, weights: torch.Tensor) -> Node:
    """A weighted sum of pixels along `axis`, for each row of `positions` and `weights`."""
    taps = ops.reshape(ops.constant(weights), (*weights.shape, *[1] * (x.rank - axis - 1)))
    picked = ops.take(x, axis, ops.constant(positions), clamp=True)
    return ops.reduce("sum", ops.mul(picked, taps), [axis + 1])
