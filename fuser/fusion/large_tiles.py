"""How the persistent kernels cut a contraction into tiles, and the configs that they offer."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from fuser.fusion.geometry import ceil_div, power_of_two, tile_parts
from fuser.fusion.group import Group
from fuser.fusion.operands import Term, terms_of
from fuser.fusion.siblings import Bundle
from fuser.ir.index import Index, Point, Shape, contiguous_strides, unravel, variable, weighted_sum
from fuser.targets import Target
from fuser.targets.config import Config
from fuser.targets.large_tiles import STEP_BYTES, LargeTile, persistent_tiles, specialised_tiles

# Those of a specialised kernel that multiply.
WARP_GROUPS = 2
# Programs that run together take a band of rows, so that they share operands in the cache.
_BAND = 16
# Each sibling has its own code and descriptors, and a launch's arguments must fit in 4 KiB.
_MOST_SIBLINGS = 4
# Each specialised config is measured, so those that would leave most of the card idle are left out.
_LEAST_OCCUPANCY = 0.25


@dataclass(frozen=True)
class Tiling:
    """A contraction's division into tiles for tensor descriptors.

    A tile's rows are a `box` of the `extent` that all rows fill: a run, or a patch of images.
    Coordinates are stated over the variables `tile`, `step` and `lane`, which is a tile's row.
    """

    terms: tuple[Term, ...]
    config: Config
    extent: Shape
    box: Shape
    columns: int

    @classmethod
    def of(cls, group: Group, terms: tuple[Term, ...], config: Config) -> "Tiling":
        node = group.contractions[0]
        columns = math.prod(node.columns)
        if not terms[0].left.is_image:
            return cls(terms, config, (math.prod(node.rows),), (config.block_m,), columns)
        # A patch divides its image, so only the last images can be overrun.
        *outer, height, width = node.rows
        across = math.gcd(width, config.block_m)
        down = math.gcd(height, config.block_m // across)
        box = config.block_m // (down * across), down, across
        return cls(terms, config, (math.prod(outer), height, width), box, columns)

    @property
    def boxes(self) -> Shape:
        return tuple(map(ceil_div, self.extent, self.box))

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.columns, self.config.block_n)

    @property
    def tiles(self) -> int:
        return math.prod(self.boxes) * self.column_tiles

    @property
    def programs(self) -> int:
        return ceil_div(self.tiles, self.config.rounds)

    def height(self, warp_groups: int) -> int:
        """The rows of one accumulator: warp groups that share a tile hold a part each."""
        return self.config.block_m // (1 if self.config.alternating else warp_groups)

    @property
    def is_whole_runs(self) -> bool:
        """Whether every tile is a run of consecutive rows, none of them past the end."""
        consecutive = self.lane_offset == variable("lane", self.config.block_m)
        return consecutive and self.extent[0] % self.box[0] == 0

    def steps(self, term: Term) -> int:
        return ceil_div(math.prod(term.depth), self.config.block_k)

    @property
    def first_column(self) -> Index:
        return self._digits[1] * self.config.block_n

    def first_depth(self, term: Term) -> Index:
        return variable("step", self.steps(term)) * self.config.block_k

    def left_corner(self, term: Term) -> Point:
        """Where a step's block of the left operand starts."""
        *taps, channel = unravel(self.first_depth(term), term.depth)
        outer, *pixels = self._corner
        shifts = zip(pixels, taps, term.left.dilation, term.left.padding, strict=True)
        return outer, *(pixel + tap * gap - before for pixel, tap, gap, before in shifts), channel

    @property
    def first_row(self) -> Index:
        return weighted_sum(self._corner, contiguous_strides(self.extent))

    @property
    def lane_offset(self) -> Index:
        """How many rows of the result lie between a tile's first row and its `lane`."""
        inside = unravel(variable("lane", self.config.block_m), self.box)
        return weighted_sum(inside, contiguous_strides(self.extent))

    @property
    def _digits(self) -> Point:
        """The tile's number among the boxes, and among the runs of columns."""
        boxes = math.prod(self.boxes)
        band = math.gcd(boxes, _BAND)
        counts = boxes // band, self.column_tiles, band
        high, column, low = unravel(variable("tile", self.tiles), counts)
        return high * band + low, column

    @property
    def _corner(self) -> Point:
        numbers = unravel(self._digits[0], self.boxes)
        return tuple(number * size for number, size in zip(numbers, self.box, strict=True))


def persistent_configs(bundle: Bundle, target: Target) -> Iterator[Config]:
    for config, tilings in _fitting(bundle, persistent_tiles(target), 1, target):
        # A block of four axes, reshaped for `tl.dot`, has given wrong results on an H100.
        if not any(tiling.terms[0].left.is_image for tiling in tilings):
            yield from (config, _persisting(config, tilings, target))


def specialised_configs(bundle: Bundle, target: Target) -> Iterator[Config]:
    for config, tilings in _fitting(bundle, specialised_tiles(target), WARP_GROUPS, target):
        if sum(tiling.tiles for tiling in tilings) >= _LEAST_OCCUPANCY * target.processors:
            yield _persisting(config, tilings, target)


def _fitting(
    bundle: Bundle, tiles: Iterable[LargeTile], warp_groups: int, target: Target
) -> Iterator[tuple[Config, list[Tiling]]]:
    """The configs, of one tile a program, that every sibling fills."""
    if not tiles or len(bundle) > _MOST_SIBLINGS:
        return
    found = {group: terms_of(group) for group in bundle}
    if not all(found.values()):
        return
    suits = partial(_suits, warp_groups)
    accumulators = max(len(group.contractions) for group in bundle)
    depth = STEP_BYTES // bundle[0].contractions[0].source.dtype.itemsize
    for template, rows, columns, warps, stages, alternating in tiles:
        width = columns // accumulators
        config = Config(template, rows, width, depth, warps, stages, alternating=alternating)
        tilings = [Tiling.of(group, terms, config) for group, terms in found.items()]
        staged = stages * (rows + columns) * STEP_BYTES
        fits = staged + _epilogue_bytes(config, bundle, warp_groups) < target.shared_bytes
        if fits and all(map(suits, tilings, bundle)):
            yield config, tilings


def _epilogue_bytes(config: Config, bundle: Bundle, warp_groups: int) -> int:
    """The shared memory through which results change layout, while the next tile's loads run.

    Triton 3.6 moves 16-bit results in several passes, and wider ones all at once.
    """
    itemsize = max(node.dtype.itemsize for group in bundle for node in group.outputs)
    if warp_groups > 1:
        return 64 << 10 if itemsize > 2 else 16 << 10
    widest_part = 1 << (config.block_n.bit_length() - 1)
    whole = config.block_m * widest_part * itemsize
    return whole if itemsize > 2 else min(whole, 32 << 10)


def _suits(warp_groups: int, tiling: Tiling, group: Group) -> bool:
    config = tiling.config
    height, width = group.block or (1, 1)
    holds_blocks = group.writes_partials and tile_parts(config.block_n)[-1][1] >= width
    return (
        tiling.extent[0] >= tiling.box[0]
        and tiling.columns >= config.block_n
        and all(_is_whole_steps(term, config.block_k) for term in tiling.terms)
        # A reduction in the epilogue needs each accumulator to hold whole blocks.
        and (height == 1 or (tiling.height(warp_groups) % height == 0 and tiling.is_whole_runs))
        and (width == 1 or width == config.block_n == power_of_two(width) or holds_blocks)
    )


def _is_whole_steps(term: Term, step: int) -> bool:
    """A step may overrun the end of a matrix, but must not run on into an image's next tap."""
    return term.depth[-1] % step == 0 if term.left.is_image else term.depth[-1] >= step


def _persisting(config: Config, tilings: list[Tiling], target: Target) -> Config:
    """With the fewest rounds at which all programs run at once."""
    return next(
        replace(config, rounds=rounds)
        for rounds in itertools.count(1)
        if sum(ceil_div(tiling.tiles, rounds) for tiling in tilings) <= target.processors
    )
