"""The dimensions of a tile, and how a program finds its own from its id."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fuser.codegen.counts import Count, several
from fuser.fusion.geometry import ceil_div, tile_parts
from fuser.ir.index import ZERO, Index, Point, Shape, unravel, variable


@dataclass(frozen=True)
class Dim:
    """A variable of a kernel, that covers `size` positions `tile` at a time."""

    name: str
    size: int
    tile: int = 1
    # How far the programs and their loops really count, where that is not to the last tile's end.
    extent: int = 0
    varies: bool = False

    @property
    def tiles(self) -> int:
        tiles = ceil_div(self.size, self.tile)
        return Count(tiles) if self.varies else tiles

    @property
    def guard(self) -> str | None:
        """The name of its in-range test, if it can be out of range."""
        overruns = (self.extent or self.tiles * self.tile) > self.size
        return f"{self.name}_ok" if overruns or (self.varies and self.tile > 1) else None

    @property
    def index(self) -> Index:
        return variable(self.name, self.size)


def named_parts(width: int) -> list[tuple[str, int, int]]:
    """`tile_parts`, each with the suffix that its variables take."""
    parts = tile_parts(width)
    suffixes = ("_head", "_tail") if len(parts) > 1 else ("",)
    return [(suffix, *part) for suffix, part in zip(suffixes, parts, strict=True)]


def bind(space: Shape, *runs: tuple[Iterable[int], Index]) -> Point:
    """A point of `space`, from runs of its axes that each share one flat index."""
    point = [ZERO] * len(space)
    for run, flat in runs:
        axes = list(run)
        for axis, index in zip(axes, unravel(flat, tuple(space[a] for a in axes)), strict=True):
            point[axis] = index
    return tuple(point)


def digits(*counts: int) -> Sequence[str]:
    """The program id as one digit for each count, the last one fastest."""
    found = []
    for position, count in enumerate(counts):
        weight, wraps = math.prod(counts[position + 1 :]), several(math.prod(counts[:position]))
        text = "pid" + f" // {weight}" * several(weight) + f" % {count}" * wraps
        found.append(text if several(count) else "0")
    return found


def times(text: str, factor: int) -> str:
    return text if text == "0" or not several(factor) else f"{text} * {factor}"


def joined(high: str, base: int, low: str) -> str:
    """`high * base + low`, fit to stand in a product."""
    if "0" in (high, low):
        return low if high == "0" else times(high, base)
    return f"({times(high, base)} + {low})"
