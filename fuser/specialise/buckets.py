"""Size buckets: sizes that no call has had yet, planned so that their kernels are ready."""

import itertools
import math
from collections.abc import Callable, Iterator

from fuser.frontends.aten.tracing import Axis
from fuser.runtime.schedule import Schedule

Sizes = dict[Axis, int]
# An untuned schedule for those sizes, if the model is known to accept them.
Planner = Callable[[Sizes], Schedule | None]

_NUDGES = (1, -1, 2, -2, 4, 8, 16, 32, 64)
# A bucket has about this many times the elements of the last.
_GROWTHS, _MOST_BUCKETS = (6, 3), 3
# The call that plans them waits for them all to compile.
_MOST_KERNELS = 160


def size_buckets(sizes: Sizes, own: Schedule, planned: Planner) -> list[Schedule]:
    """Plans for the nearest other sizes, and for a series of much larger and smaller ones.

    The first shows which numbers in a kernel vary, and which of their factors are no accident. The
    others want other tiles. `own` is the plan for `sizes`.
    """
    for nudge, skew in itertools.product(_NUDGES, (3, 1)):
        near = _nudged(sizes, nudge, skew)
        if min(near.values()) > 1 and (neighbour := planned(near)):
            break
    else:
        return []
    room = _MOST_KERNELS // max(1, len(own.kernels)) - 2
    series = (_series(near, own, 2 * abs(nudge), way, planned) for way in (1, -1))
    return [neighbour, *itertools.islice(itertools.chain(*series), max(0, room))]


def _series(
    sizes: Sizes, own: Schedule, unit: int, way: int, planned: Planner
) -> Iterator[Schedule]:
    for _ in range(_MOST_BUCKETS):
        for growth in _GROWTHS:
            scaled = _scaled(sizes, growth**way, unit)
            if scaled != sizes and (bucket := planned(scaled)):
                break
        else:
            return
        yield bucket
        if _tiles(bucket) == _tiles(own):
            return
        sizes, own = scaled, bucket


def _tiles(schedule: Schedule) -> list[tuple[int, int]]:
    return [(step.config.block_m, step.config.block_n) for step in schedule.generated]


def _nudged(sizes: Sizes, by: int, skew: int) -> Sizes:
    """All but a tensor's last varying axis move `skew` times as far, so no square stays square."""
    last = dict(sorted(sizes))
    return {
        (n, axis): size + (by if axis == last[n] else by * skew)
        for (n, axis), size in sizes.items()
    }


def _scaled(sizes: Sizes, growth: float, unit: int) -> Sizes:
    """Sizes that are nearly equal, as a cache's and its mask's are, keep their difference."""
    most_axes = max(sum(n == number for n, _ in sizes) for number, _ in sizes)
    rate, scaled = growth ** (1 / most_axes), {}
    for axis, size in sizes.items():
        least = min(other for other in sizes.values() if size - 1 <= other)
        move = math.trunc(least * (rate - 1) / unit) * unit
        scaled[axis] = size + (move if least + move > 1 else 0)
    return scaled
