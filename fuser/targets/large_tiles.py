"""The tiles worth trying where a copy engine loads the operands."""

from typing import NamedTuple

from fuser.targets import Target


class LargeTile(NamedTuple):
    """A tile and its pipeline. `columns` counts every accumulator's, so a gated tile has half."""

    template: str
    rows: int
    columns: int
    warps: int
    stages: int
    alternating: bool = False


# A step takes this much of each row of an operand: the width of shared memory's widest swizzle.
STEP_BYTES = 128

_PERSISTENT = tuple(
    LargeTile("persistent", *tile)
    for tile in (
        *((64, 128, 4, 3), (64, 160, 4, 3), (64, 160, 4, 4), (128, 64, 4, 3), (128, 128, 4, 3)),
        *((128, 128, 8, 3), (128, 128, 8, 4), (128, 160, 8, 3), (128, 160, 8, 4), (128, 160, 8, 5)),
        *((128, 256, 8, 3), (128, 256, 8, 4)),
    )
)
_SPECIALISED = tuple(
    LargeTile("specialised", rows, columns, 4, stages, alternating)
    for alternating, tiles in (
        (False, ((128, 128, 6), (128, 160, 5), (128, 192, 5), (128, 256, 4), (256, 128, 4))),
        (False, ((128, 320, 3), (256, 160, 3))),
        (True, ((64, 160, 6), (64, 256, 5), (128, 128, 5), (128, 160, 5))),
    )
    for rows, columns, stages in tiles
)


def persistent_tiles(target: Target) -> tuple[LargeTile, ...]:
    has_copy_engine = isinstance(target.architecture, int) and target.architecture >= 90
    return _PERSISTENT if has_copy_engine else ()


def specialised_tiles(target: Target) -> tuple[LargeTile, ...]:
    """Later GPUs lack Hopper's warp-group instructions."""
    return _SPECIALISED if target.architecture == 90 else ()
