"""Cuts a shape into boxes of bounded size."""

import itertools
from collections.abc import Sequence

# A range along each axis.
Box = tuple[slice, ...]


def boxes(shape: Sequence[int], most: int) -> list[Box]:
    """Boxes of at most `most` elements that cover the shape, in row-major order."""
    sides = []
    for size in reversed(shape):
        step = max(1, min(size, most))
        sides.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
        most //= step
    return list(itertools.product(*reversed(sides)))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)
