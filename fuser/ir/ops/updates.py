"""A tensor with a part replaced, as a new value."""

from collections.abc import Sequence

import numpy as np
import torch

from fuser.errors import FuserError
from fuser.ir.index import Point, axis_name, ravel
from fuser.ir.nodes import Concat, Fill, Node
from fuser.ir.ops.elementwise import apply, where
from fuser.ir.ops.gathers import take
from fuser.ir.ops.leaves import constant, full
from fuser.ir.ops.views import concat, concat_parts, narrow, pad, reshape


def overwrite(x: Node, part: Node, starts: Sequence[int], steps: Sequence[int]) -> Node:
    """`x` with `part` written from `starts` on, `steps` apart. Steps are positive."""
    if not part.numel:
        return x
    padding = [
        (start, size - start - (length - 1) * step - 1)
        for start, step, length, size in zip(starts, steps, part.shape, x.shape, strict=True)
    ]
    partial = [axis for axis in range(x.rank) if starts[axis] or part.shape[axis] != x.shape[axis]]
    if not partial:
        return part
    axis = partial[0]
    if len(partial) == 1 and steps[axis] == 1 and min(padding[axis]) >= 0:
        start, stop = starts[axis], starts[axis] + part.shape[axis]
        around = _pieces(x, axis, 0, start), _pieces(x, axis, stop, x.shape[axis])
        return concat([*around[0], part, *around[1]], axis)
    if isinstance(x, Fill):
        return pad(part, padding, x.value, steps)
    covered = pad(full(part.shape, True, torch.bool), padding, False, steps)
    return where(covered, pad(part, padding, 0, steps), x)


def overwrite_at(x: Node, part: Node, target: Point, *, may_repeat: bool) -> Node:
    """`x` with `part` written at `target`, which is over `axes(part.shape)` and has no inverse.

    If it `may_repeat`, the elements of `part` that share a place must be equal.
    """
    grid = {axis_name(a): line for a, line in enumerate(np.indices(part.shape, sparse=True))}
    places = np.broadcast_to(ravel(target, x.shape).evaluate(grid), part.shape).ravel()
    sources = np.full(x.numel, -1)
    sources[places] = np.arange(part.numel)
    if not may_repeat and np.count_nonzero(sources >= 0) < part.numel:
        raise FuserError(
            "an in-place op changes a view whose elements overlap",
            remedy="Clone the view before changing it.",
        )
    table = constant(torch.from_numpy(sources).view(x.shape))
    return where(apply("ge", table, 0), take(reshape(part, (part.numel,)), 0, table, clamp=True), x)


def _pieces(x: Node, axis: int, start: int, stop: int) -> list[Node]:
    """A range of `x`, split where `x` is, so that writes side by side make one concatenation."""
    parts = concat_parts(x) if isinstance(x, Concat) and x.axis == axis else [(x, 0)]
    spans = ((p, max(start - at, 0), min(stop - at, p.shape[axis])) for p, at in parts)
    return [narrow(part, axis, low, high - low) for part, low, high in spans if low < high]
