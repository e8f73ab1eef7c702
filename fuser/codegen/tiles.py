"""The dimensions of a tile, and how they map to a group's axes."""

from collections.abc import Iterable
from dataclasses import dataclass

from fuser.codegen.counts import Count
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
    # Whether no access is vectorised along it, so that the factors of its size are of no use.
    outer: bool = False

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
