"""Max and average pooling, fixed and adaptive."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import LONGEST_LOOP, along, per_axis
from fuser.ir import ops
from fuser.ir.bounds import all_of, below
from fuser.ir.index import axes
from fuser.ir.nodes import Node
from fuser.ir.scalar import FLOATS, Scalar, lowest

Sizes = Sequence[int]


def _geometry(
    spatial: int, x: Node, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> tuple[Sizes, Sizes, list[tuple[int, int]], Sizes]:
    """The arguments of `ops.pool`. The overhang of `ceil_mode` is more padding at the end."""
    size, stride, padding, dilation = (
        per_axis(sizes, spatial) for sizes in (size, stride or size, padding, dilation)
    )
    sides = []
    for n, k, s, p, d in zip(x.shape[-spatial:], size, stride, padding, dilation, strict=True):
        overhang = ((k - 1) * d + 1 - n - 2 * p) % s
        last_start = n + p + overhang - (k - 1) * d - 1
        sides.append((p, p + overhang if ceil and last_start < n else p))
    return size, stride, sides, dilation


def max_pool(
    spatial: int, x: Node, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> Node:
    return ops.pool("max", x, *_geometry(spatial, x, size, stride, padding, dilation, ceil))


def _max_and_indices(
    spatial: int, x: Node, windows_of: Callable[[Node, Scalar], Node]
) -> tuple[Node, Node]:
    """`windows_of(image, fill)` gives `[*leading, *positions, *taps]`."""
    image, taps = x.shape[-spatial:], range(-spatial, 0)
    pixels = math.prod(image)
    values = windows_of(x, lowest(x.dtype))
    places = windows_of(ops.reshape(ops.iota((pixels,), 0), image), pixels)
    # PyTorch names the first of equal maxima, but the last NaN.
    is_top = ops.apply("eq", values, ops.reduce("max", values, taps, keepdim=True))
    first = ops.reduce("min", ops.where(is_top, places, pixels), taps)
    last_nan = ops.reduce("max", ops.where(ops.apply("ne", values, values), places, -1), taps)
    indices = ops.where(ops.apply("ge", last_nan, 0), last_nan, first)
    return ops.reduce("max", values, taps), indices


def max_pool_with_indices(
    spatial: int, x: Node, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> tuple[Node, Node]:
    size, stride, sides, dilation = _geometry(spatial, x, size, stride, padding, dilation, ceil)

    def windows_of(image: Node, fill: Scalar) -> Node:
        return ops.windows(ops.pad(image, sides, fill), size, stride, dilation)

    return _max_and_indices(spatial, x, windows_of)


def avg_pool(
    spatial: int,
    x: Node,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Node:
    size, stride, sides, _ = _geometry(spatial, x, size, stride, padding, [1], ceil)
    total = ops.pool("sum", ops.widen(x), size, stride, sides)
    if divisor:
        return ops.cast(ops.div(total, divisor), x.dtype)
    whole, counts = 1, None
    for axis, k, s, (p, _) in zip(range(-spatial, 0), size, stride, sides, strict=True):
        low, high = (-p, x.shape[axis] + p) if count_padding else (0, x.shape[axis])
        shape = (total.shape[axis],)
        start = axes(shape)[0] * s - p
        if start.low >= low and start.high + k <= high:
            whole *= k
            continue
        starts = ops.index_values(shape, start, torch.int32)
        inside = ops.sub(ops.minimum(ops.add(starts, k), high), ops.maximum(starts, low))
        inside = along(ops.cast(inside, total.dtype), axis, 0)
        counts = ops.mul(counts, inside) if counts else inside
    return ops.cast(ops.div(total, ops.mul(counts, whole) if counts else whole), x.dtype)


def _adaptive_windows(sizes: Sizes, x: Node, fill: Scalar = 0) -> Node:
    """`[*leading, *sizes, *taps]`: windows spread evenly over the last axes."""
    leading = x.rank - len(sizes)
    require(all(sizes) and all(x.shape[leading:]), "its image is empty")
    require(max(sizes) <= LONGEST_LOOP, "its image is too large")
    longest = [
        max(-(-(i + 1) * length // count) - i * length // count for i in range(count))
        for length, count in zip(x.shape[leading:], sizes, strict=True)
    ]
    shape = (*x.shape[:leading], *sizes, *longest)
    at, taps, masks = list(axes(shape)[: x.rank]), axes(shape)[x.rank :], []
    for axis, tap in enumerate(taps, leading):
        window, length, count = at[axis], x.shape[axis], shape[axis]
        at[axis] = window * length // count + tap
        masks.append(below(at[axis] * count - window * length, length))
    return ops.view(x, shape, at, all_of(masks), fill)


def adaptive_avg_pool(spatial: int, x: Node, sizes: Sizes) -> Node:
    require(x.dtype in FLOATS, "it averages integers")
    sizes, taps = per_axis(sizes, spatial), range(-spatial, 0)
    if all(count and n % count == 0 for n, count in zip(x.shape[-spatial:], sizes, strict=True)):
        return ops.reduce("mean", _adaptive_windows(sizes, x), taps)
    wide = ops.widen(x)
    total, count = (
        ops.reduce("sum", _adaptive_windows(sizes, source), taps)
        for source in (wide, ops.full(x.shape[-spatial:], 1, wide.dtype))
    )
    return ops.cast(ops.div(total, count), x.dtype)


def adaptive_max_pool(spatial: int, x: Node, sizes: Sizes) -> tuple[Node, Node]:
    return _max_and_indices(spatial, x, partial(_adaptive_windows, per_axis(sizes, spatial)))


for _n in (1, 2, 3):
    lowers(f"max_pool{_n}d")(partial(max_pool, _n))
    lowers(f"max_pool{_n}d_with_indices")(partial(max_pool_with_indices, _n))
    lowers(f"avg_pool{_n}d")(partial(avg_pool, _n))
    lowers(f"adaptive_avg_pool{_n}d")(partial(adaptive_avg_pool, _n))
    lowers(f"adaptive_max_pool{_n}d")(partial(adaptive_max_pool, _n))
for _n in (2, 3):
    lowers(f"_adaptive_avg_pool{_n}d")(partial(adaptive_avg_pool, _n))
