"""`Resize` and `GridSample`. Where each pixel of a resized image comes from is computed here."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fuser.frontends.onnx.table.registry import lowers
from fuser.frontends.oplib import require, resampling
from fuser.frontends.oplib.arguments import LONGEST_LOOP, along
from fuser.frontends.oplib.attributes import checked_axes, chosen
from fuser.frontends.oplib.fallbacks import in_pytorch
from fuser.frontends.oplib.shapes import movedim
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import FLOATS, compute_type

Filter = Callable[[np.ndarray], np.ndarray]

_ROUNDINGS: dict[str, Filter] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `length` to `count` pixels. `region` is the part that is cropped."""

    number: int
    length: int
    count: int
    scale: float
    region: tuple[float, float]

    def sources(self, mode: str, dtype: type) -> np.ndarray:
        """Where each pixel of the result lies in the source."""
        at: np.ndarray = np.arange(self.count, dtype=dtype)
        scale, (low, high) = dtype(self.scale), self.region
        centres, last = (at + 0.5) / scale - 0.5, self.length - 1
        corners = at * last / (self.count - 1) if self.count > 1 else at
        cropped = corners if self.count > 1 else at + last / 2
        modes = {
            "half_pixel": centres,
            "half_pixel_symmetric": centres + (self.length - self.count / scale) / 2,
            "pytorch_half_pixel": centres if self.count > 1 else at,
            "tf_half_pixel_for_nn": (at + 0.5) / scale,
            "align_corners": corners,
            "asymmetric": at / scale,
            "tf_crop_and_resize": low * last + cropped * (high - low),
        }
        return chosen(mode, modes)


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(a: float, distance: np.ndarray) -> np.ndarray:
    near, far = (
        np.polyval(c, distance) for c in ((a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a))
    )
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taps(
    axis: _Axis, at: np.ndarray, weigh: Filter, radius: int, antialias: bool, exclude_outside: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each pixel of the result, a row of positions in the source and a row of their weights."""
    stretch = min(axis.scale, 1) if antialias else 1
    half = math.ceil(radius / stretch)
    require(half * axis.count <= LONGEST_LOOP * 64, "its image is too large")
    positions = np.floor(at)[:, None] + np.arange(1 - half, half + 1)
    weights = weigh(np.abs(positions - at[:, None]) * stretch)
    if exclude_outside:
        weights = weights * ((positions >= 0) & (positions < axis.length))
    weights /= np.maximum(weights.sum(1, keepdims=True), np.finfo(float).tiny)
    return torch.from_numpy(positions.clip(0, axis.length - 1)).int(), torch.from_numpy(weights)


def _axes(
    x: Node, listed: list[int], roi: list[float], scales: list[float], sizes: list[int], policy: str
) -> list[_Axis]:
    lengths = [x.shape[axis] for axis in listed]
    require(bool(scales) != bool(sizes), "it needs either scales or sizes")
    if scales:
        # In float32, as ONNX Runtime multiplies.
        sizes = [int(np.float32(n) * np.float32(s)) for n, s in zip(lengths, scales, strict=True)]
    else:
        scales = [size / n for size, n in zip(sizes, lengths, strict=True)]
        if pick := chosen(policy, {"stretch": None, "not_larger": min, "not_smaller": max}):
            scales = [pick(scales)] * len(scales)
            sizes = [int(n * scales[0] + 0.5) for n in lengths]
    regions = (
        zip(roi[: len(listed)], roi[len(listed) :], strict=True) if roi else [(0, 1)] * len(listed)
    )
    every = (_Axis(*fields) for fields in zip(listed, lengths, sizes, scales, regions, strict=True))
    resized = [axis for axis in every if (axis.scale, axis.region) != (1, (0, 1))]
    require(
        all(0 < axis.count <= LONGEST_LOOP for axis in resized), "its image is empty or too large"
    )
    return resized


@lowers("Resize")
def resize(
    x: Node,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: bool = False,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    listed, region = checked_axes(x.rank, axes), roi if crops and roi else []
    resized = _axes(x, listed, region, scales or [], sizes or [], keep_aspect_ratio_policy)
    # Rounding decides which pixel is nearest, so that follows ONNX Runtime's float32.
    dtype = np.float32 if mode == "nearest" else np.float64
    sources = [axis.sources(coordinate_transformation_mode, dtype) for axis in resized]
    if mode == "nearest":
        for axis, at in zip(resized, sources, strict=True):
            positions = chosen(nearest_mode, _ROUNDINGS)(at).clip(0, axis.length - 1)
            x = ops.take(
                x, axis.number, ops.constant(torch.from_numpy(positions).int()), clamp=True
            )
    elif resized:
        require(x.dtype in FLOATS, "it interpolates integers")
        radius = chosen(mode, {"linear": 1, "cubic": 2})
        weigh = _triangle if mode == "linear" else partial(_cubic, cubic_coeff_a)
        pairs = zip(resized, sources, strict=True)
        taps = [_taps(*pair, weigh, radius, antialias, exclude_outside) for pair in pairs]
        x = _interpolated(x, [axis.number for axis in resized], taps)
    for axis, at in zip(resized, sources, strict=True) if crops else ():
        outside = ops.constant(torch.from_numpy((at < 0) | (at > axis.length - 1)))
        x = ops.where(along(outside, axis.number, x.rank), extrapolation_value, x)
    return x


def _interpolated(x: Node, axes: list[int], taps: list[tuple[torch.Tensor, torch.Tensor]]) -> Node:
    wide = compute_type(x.dtype)
    if math.prod(positions.shape[1] for positions, _ in taps) > 16:
        result = ops.widen(x)
        for axis, (positions, weights) in zip(axes, taps, strict=True):
            result = resampling.banded(result, axis, positions, weights.to(wide))
        return ops.cast(result, x.dtype)
    last = range(-len(axes), 0)
    x = movedim(x, axes, last)
    shape = (*x.shape[: last[0]], *(len(positions) for positions, _ in taps))
    columns = [
        [(ops.constant(at), ops.constant(w.to(wide))) for at, w in zip(p.T, ws.T, strict=True)]
        for p, ws in taps
    ]
    return movedim(resampling.blended(x, shape, columns), last, axes)


@lowers("GridSample")
def grid_sample(
    x: Node,
    grid: Node,
    *,
    align_corners: bool = False,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> list[Node]:
    filter = chosen(mode, {"linear": 0, "bilinear": 0, "nearest": 1, "cubic": 2, "bicubic": 2})
    padding = chosen(padding_mode, {"zeros": 0, "border": 1, "reflection": 2})
    fits = x.rank == grid.rank == grid.shape[-1] + 2 and x.shape[0] == grid.shape[0]
    require(fits and x.dtype in FLOATS, "its image and its grid do not fit")
    require(x.rank == 4 or (x.rank == 5 and filter < 2), "PyTorch has no such sampler")
    op = getattr(torch.ops.aten, f"grid_sampler_{x.rank - 2}d").default
    arguments = [x, ops.cast(grid, x.dtype), filter, padding, align_corners]
    result = (*x.shape[:2], *grid.shape[1:-1]), x.dtype
    return in_pytorch("grid_sampler", "fuser has no lowering for it", op, arguments, result)
