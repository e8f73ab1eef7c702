"""`interpolate` in all its modes."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import per_axis
from fuser.frontends.oplib.resampling import (
    Tap,
    banded,
    blended,
    linear_taps,
    nearest,
    resizings_of,
)
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import FLOATS, compute_type

# The slope of the cubic convolution kernel at a distance of one pixel.
_CUBIC_SLOPE = -0.75
_LONGEST_ANTIALIASED = 4096


def _cubic_taps(centres: Node) -> list[Tap]:
    floor = ops.apply("floor", centres)
    left, beyond, a = ops.cast(floor, torch.int32), ops.sub(centres, floor), _CUBIC_SLOPE
    inner, outer = (a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a)
    weights = [
        _polynomial(outer, ops.add(beyond, 1)),
        _polynomial(inner, beyond),
        _polynomial(inner, ops.sub(1, beyond)),
        _polynomial(outer, ops.sub(2, beyond)),
    ]
    return [(ops.add(left, shift), weight) for shift, weight in enumerate(weights, -1)]


def _polynomial(coefficients: Sequence[float], x: Node) -> Node:
    value = ops.full((), coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        value = ops.add(ops.mul(value, x), coefficient)
    return value


def interpolate(
    taps_at: Callable[[Node], list[Tap]],
    x: Node,
    size: Sequence[int] | None,
    align_corners: bool,
    *scales: Sequence[float] | float | None,
) -> Node:
    require(x.dtype in FLOATS, "it interpolates integers")
    resizings, wide = resizings_of(x, size, scales), compute_type(x.dtype)
    shape = (*x.shape[:2], *(resizing.count for resizing in resizings))
    if shape == x.shape:
        return x
    return blended(x, shape, [taps_at(r.centres(wide, align_corners)) for r in resizings])


def antialiased(
    op: Callable[..., torch.Tensor],
    x: Node,
    size: Sequence[int] | None,
    align_corners: bool,
    *scales: Sequence[float] | float | None,
) -> Node:
    require(x.dtype in FLOATS, "it interpolates integers")
    wide = ops.widen(x)
    for resizing in resizings_of(x, size, scales):
        axis, length = resizing.axis, resizing.length
        require(length <= _LONGEST_ANTIALIASED, "its image is too large")
        # The filter is whatever the op makes of single pixels. Each row of it is a short band.
        pixels = torch.eye(length, dtype=wide.dtype, device="cpu")[None, None]
        weights = op(pixels, [length, resizing.count], align_corners, None, resizing.factor)[0, 0].T
        reached = (weights != 0).int()
        starts = reached.argmax(1, keepdim=True)
        band = int((length - reached.flip(1).argmax(1, keepdim=True) - starts).max())
        positions = starts.clamp(max=length - band) + torch.arange(band, device="cpu")
        wide = banded(wide, axis, positions, weights.gather(1, positions))
    return ops.cast(wide, x.dtype)


@lowers("__interpolate")
def interpolate_by_name(
    x: Node,
    size: int | Sequence[int] | None,
    factor: float | Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    recompute_factor: bool | None,
    antialias: bool,
) -> Node:
    """TorchScript's form of `F.interpolate`, which torch-mlir emits."""
    require(not antialias, "it antialiases")
    spatial = x.rank - 2
    factors = [factor] * spatial if isinstance(factor, float | int) else factor
    sizes = None if size is None else per_axis(size, spatial)
    if recompute_factor:
        sizes, factors = [r.count for r in resizings_of(x, sizes, [factors])], None
    if mode in ("nearest", "nearest-exact"):
        return nearest(0.5 * (mode == "nearest-exact"), x, sizes, factors)
    require(mode in ("linear", "bilinear", "trilinear", "bicubic"), f"it has the mode {mode!r}")
    taps_at = _cubic_taps if mode == "bicubic" else linear_taps
    return interpolate(taps_at, x, sizes, bool(align_corners), factors)


for _n in (1, 2, 3):
    lowers(f"upsample_nearest{_n}d")(partial(nearest, 0.0))
    lowers(f"_upsample_nearest_exact{_n}d")(partial(nearest, 0.5))
lowers("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")(
    partial(interpolate, linear_taps)
)
lowers("upsample_bicubic2d")(partial(interpolate, _cubic_taps))
for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    lowers(_name)(partial(antialiased, getattr(torch.ops.aten, _name).default))
