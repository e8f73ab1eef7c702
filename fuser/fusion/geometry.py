"""Each template's view of a group: its loop axes, gathered into the dimensions of a tile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuser.fusion.group import Group
from fuser.ir.index import steps, weighted_sum
from fuser.ir.matching import Element
from fuser.ir.nodes import Attention, Contract, Reduce, Weight

# Loads are vectorised along a run of elements that is a multiple of this.
VECTOR = 16
_WIDEST_GROUP = 2048
# A thread holds a vector for each of a filter's taps.
_MOST_TAPS = 16


class Axes(NamedTuple):
    """Some axes of a group's space, outermost first, and how many points they span."""

    axes: tuple[int, ...]
    size: int

    @classmethod
    def of(cls, group: Group, axes: Sequence[int]) -> "Axes":
        return cls(tuple(axes), math.prod(group.space[axis] for axis in axes))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def fit(tile: int, size: int, least: int = 1) -> int:
    """A tile, shrunk where the problem is smaller."""
    return max(least, min(tile, power_of_two(size)))


def rows_and_columns(group: Group) -> tuple[Axes, Axes]:
    """For a reduction its kept and its reduced axes; otherwise columns are the innermost run."""
    order = [axis for axis in group.order if group.space[axis] > 1]
    if isinstance(group.anchor, Reduce):
        columns = [axis for axis in order if axis in group.anchor.axes]
    else:
        runs = (order[start:] for start in reversed(range(len(order))))
        columns = next((run for run in runs if Axes.of(group, run).size % VECTOR == 0), order)
    return Axes.of(group, [a for a in order if a not in columns]), Axes.of(group, columns)


def reduces_across_memory(group: Group) -> bool:
    """Whether neighbours in memory belong to different rows, as in pooling over channels-last."""
    rows, _ = rows_and_columns(group)
    innermost = [axis for axis in group.order if group.space[axis] > 1][-1]
    return innermost in rows.axes


@dataclass(frozen=True)
class GroupNormShape:
    """A reduction as a channels-last group norm sees it: `[images, pixels, groups, width]`."""

    images: Axes
    pixels: Axes
    groups: Axes
    width: Axes

    @classmethod
    def of(cls, group: Group) -> "GroupNormShape":
        rows, columns = rows_and_columns(group)
        order = [axis for axis in group.order if group.space[axis] > 1]
        width: list[int] = []
        while order and order[-1] in columns.axes:
            width.insert(0, order.pop())
        groups: list[int] = []
        while order and order[-1] in rows.axes:
            groups.insert(0, order.pop())
        if not set(order) & set(columns.axes) and width:
            # Each row is one run of memory, so its innermost axis can stand for the channels.
            groups, width = [], width[-1:] if len(width) > 1 else []
        if Axes.of(group, width).size > _WIDEST_GROUP:
            groups, width = [], []
        return cls(
            images=Axes.of(group, [axis for axis in rows.axes if axis not in groups]),
            pixels=Axes.of(group, [axis for axis in columns.axes if axis not in width]),
            groups=Axes.of(group, groups),
            width=Axes.of(group, width),
        )

    @property
    def channels(self) -> int:
        return self.groups.size * self.width.size

    def groups_per_tile(self, lanes: int) -> int:
        """As many whole groups as fit, keeping the start of each tile aligned where that can be."""
        most = max(1, min(lanes // self.width.size, self.groups.size))
        aligned = 8 // math.gcd(8, self.width.size)
        return most if most == self.groups.size or most < aligned else most // aligned * aligned


@dataclass(frozen=True)
class TransposeShape:
    """A copy of a weight from `[filters, channels, taps]` to `[filters, taps, channels]`."""

    # The filters' axes, and then the channels'.
    channels: Axes
    taps: Axes
    # The weight's elements in 16 bytes.
    vector: int

    @classmethod
    def of(cls, group: Group) -> "TransposeShape | None":
        """None if the group is no such copy, or its channels are not whole vectors."""
        order = [axis for axis in group.order if group.space[axis] > 1]
        if group.anchor or group.checked_gathers or len(group.outputs) != 1 or not order:
            return None
        match group.reads(*(Element(*each) for each in group.outputs.items())):
            case [Element(Weight(aligned=True) as weight, point)]:
                moves = steps(weighted_sum(point, weight.strides), len(group.space))
            case _:
                return None
        inner, vector = order[-1], 16 // weight.dtype.itemsize
        taps = Axes.of(group, [axis for axis in order if 0 < moves[axis] < moves[inner]])
        fits = vector in (4, 8) and group.space[inner] % vector == 0
        if not (fits and 1 < taps.size == moves[inner] <= _MOST_TAPS):
            return None
        return cls(Axes.of(group, [axis for axis in order if axis not in taps.axes]), taps, vector)


@dataclass(frozen=True)
class GemmShape:
    """A contraction's sizes, as a batched GEMM's. K is `taps` runs of `channels`."""

    batch: int
    m: int
    n: int
    taps: int
    channels: int

    @classmethod
    def of(cls, node: Contract, *, by_tap: bool = False) -> "GemmShape":
        """With `by_tap`, no step of the K loop spans two of a convolution's taps."""
        batch, m, n, k = map(math.prod, (node.batch, node.rows, node.columns, node.depth))
        channels = node.depth[-1] if by_tap else k
        return cls(batch, m, n, k // channels, channels)

    @property
    def k(self) -> int:
        return self.taps * self.channels

    def steps(self, block_k: int) -> int:
        return self.taps * ceil_div(self.channels, fit(block_k, self.channels, VECTOR))


@dataclass(frozen=True)
class AttentionShape:
    """An attention's sizes."""

    batch: int
    queries: int
    keys: int
    key_width: int
    value_width: int

    @classmethod
    def of(cls, node: Attention) -> "AttentionShape":
        *batch, queries, value_width = node.shape
        keys, key_width = node.operands[1].shape[-2:]
        return cls(math.prod(batch), queries, keys, key_width, value_width)


def tile_parts(width: int) -> list[tuple[int, int]]:
    """`(start, size)` of the one or two power-of-two tiles that cover a width: 80 is 64 + 16."""
    whole = max(VECTOR, power_of_two(width))
    first = whole // 2
    second = max(VECTOR, power_of_two(width - first))
    return [(0, first), (first, second)] if first + second < whole else [(0, whole)]
