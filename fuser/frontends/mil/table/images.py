"""Resizing, cropping, and moves between channels and pixels."""

import math
from collections.abc import Callable, Sequence

import torch

from fuser.frontends.mil.table.registry import lowers, require
from fuser.frontends.oplib import resampling, shapes
from fuser.frontends.oplib.attributes import chosen
from fuser.ir import ops
from fuser.ir.nodes import Node

# Given the pixels that an axis has and is to have: where the first sample lies, and their spacing.
_GRIDS: dict[str, Callable[[int, int], tuple[float, float]]] = {
    "STRICT_ALIGN_CORNERS": lambda old, new: (0, (old - 1) / max(new - 1, 1)),
    "ALIGN_CORNERS": lambda old, new: (0, (old - 1) / (new - 1)) if new > 1 else ((old - 1) / 2, 0),
    "DEFAULT": lambda old, new: (0, old / new),
    "OFFSET_CORNERS": lambda old, new: (max(old - 1, 1) / new / 2, max(old - 1, 1) / new),
    "UNALIGN_CORNERS": lambda old, new: (old / new / 2 - 0.5, old / new),
}


def _resized(x: Node, sizes: Sequence[int], resize: Callable[[Node], Node]) -> Node:
    """PyTorch's resamplers want exactly two axes before the image."""
    require(len(sizes) <= x.rank and min(sizes) > 0, f"it cannot resize to {list(sizes)}")
    leading = x.shape[: -len(sizes)]
    batch = leading if len(leading) == 2 else (1, math.prod(leading))
    return ops.reshape(resize(ops.reshape(x, batch + x.shape[len(leading) :])), (*leading, *sizes))


def _nearest(x: Node, sizes: Sequence[int], offset: float) -> Node:
    return _resized(x, sizes, lambda image: resampling.nearest(offset, image, sizes))


def _linear(x: Node, sizes: Sequence[int], sampling_mode: str) -> Node:
    def resize(image: Node) -> Node:
        taps = []
        for old, new in zip(image.shape[2:], sizes, strict=True):
            first, spacing = chosen(sampling_mode, _GRIDS)(old, new)
            pixels = ops.cast(ops.iota((new,), 0, torch.int32), torch.float32)
            taps.append(resampling.linear_taps(ops.add(ops.mul(pixels, spacing), first)))
        return resampling.blended(image, (*image.shape[:2], *sizes), taps)

    return _resized(x, sizes, resize)


def _scaled(x: Node, height: float, width: float) -> list[int]:
    return [math.floor(x.shape[-2] * height), math.floor(x.shape[-1] * width)]


@lowers("upsample_nearest_neighbor")
def upsample_nearest(
    x: Node, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Node:
    return _nearest(x, _scaled(x, scale_factor_height, scale_factor_width), 0.0)


@lowers("resize_nearest_neighbor")
def resize_nearest(x: Node, target_size_height: int, target_size_width: int) -> Node:
    return _nearest(x, [target_size_height, target_size_width], 0.5)


@lowers("upsample_bilinear")
def upsample_bilinear(
    x: Node,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Node:
    require(not (align_corners and half_pixel_centers), "it aligns both corners and centres")
    unaligned = "DEFAULT" if half_pixel_centers is False else "UNALIGN_CORNERS"
    sizes = _scaled(x, scale_factor_height, scale_factor_width)
    return _linear(x, sizes, "STRICT_ALIGN_CORNERS" if align_corners else unaligned)


@lowers("resize_bilinear")
def resize_bilinear(
    x: Node, target_size_height: int = 1, target_size_width: int = 1, sampling_mode: str = "DEFAULT"
) -> Node:
    return _linear(x, [target_size_height, target_size_width], sampling_mode)


@lowers("resize")
def resize(
    x: Node,
    shape: list[int],
    resized_dims: int,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Node:
    require(0 < resized_dims <= len(shape), "its shape does not have the axes that it resizes")
    kept = x.shape[-resized_dims:]
    sizes = [new or old for new, old in zip(shape[-resized_dims:], kept, strict=True)]
    if chosen(interpolation_mode, {"LINEAR": True, "NEAREST_NEIGHBOR": False}):
        return _linear(x, sizes, sampling_mode)
    return _nearest(x, sizes, chosen(sampling_mode, {"DEFAULT": 0.0}))


@lowers("crop")
def crop(x: Node, crop_height: list[int], crop_width: list[int]) -> Node:
    for axis, (before, after) in ((-2, crop_height), (-1, crop_width)):
        x = ops.narrow(x, axis, before, x.shape[axis] - before - after)
    return x


@lowers("pixel_shuffle")
def pixel_shuffle(x: Node, upscale_factor: int) -> Node:
    return shapes.pixel_shuffle(x, upscale_factor)


@lowers("pixel_unshuffle")
def pixel_unshuffle(x: Node, downscale_factor: int) -> Node:
    return shapes.pixel_unshuffle(x, downscale_factor)


@lowers("depth_to_space")
def depth_to_space(x: Node, block_size: int) -> Node:
    return shapes.depth_to_space(x, block_size)


@lowers("space_to_depth")
def space_to_depth(x: Node, block_size: int) -> Node:
    return shapes.space_to_depth(x, block_size)
