"""Ops that make tensors, or only move their elements."""

import math
from typing import Any

import torch

from fuser.frontends.onnx.table.registry import Site, lowers
from fuser.frontends.onnx.tensors import dtype_of
from fuser.frontends.oplib import require, shapes
from fuser.frontends.oplib.attributes import checked_axes, checked_axis, chosen
from fuser.ir import ops
from fuser.ir.nodes import Fill, Node

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@lowers("Constant")
def constant(
    *,
    value: Any = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Any:
    numbers: list[Any] = [value_int, value_ints, value_float, value_floats]
    typed = zip(numbers, [torch.int64] * 2 + [torch.float32] * 2, strict=True)
    given = [
        ops.constant(torch.tensor(x, dtype=t, device="cpu")) for x, t in typed if x is not None
    ]
    (result,) = given or [value]
    return result


@lowers("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: Node | None = None) -> Node:
    return ops.broadcast(ops.reshape(value, ()) if value else ops.full((), 0, torch.float32), shape)


@lowers("Shape")
def shape_of(x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return ops.constant(torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu"))


@lowers("Size")
def size(x: Node) -> Node:
    return ops.full((), x.numel, torch.int64)


@lowers("Range")
def range_(start: Node, limit: float, delta: float, *, stash_type: int = 1, site: Site) -> Node:
    (first,) = site.trace.numbers(start, "start")
    return shapes.arange(first, limit, delta, start.dtype)


@lowers("EyeLike")
def eye_like(x: Node, *, dtype: int = 0, k: int = 0) -> Node:
    rows, columns = (ops.iota(x.shape, axis) for axis in (0, 1))
    return ops.cast(
        ops.apply("eq", ops.add(rows, k), columns), dtype_of(dtype) if dtype else x.dtype
    )


@lowers("Reshape")
def reshape(x: Node, shape: list[int], *, allowzero: bool = False) -> Node:
    return shapes.reshape(x, [n if n or allowzero else x.shape[at] for at, n in enumerate(shape)])


@lowers("Flatten")
def flatten(x: Node, *, axis: int = 1) -> Node:
    axis = axis if axis == x.rank else checked_axis(x.rank, axis)
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("Squeeze")
def squeeze(x: Node, axes: list[int] | None = None) -> Node:
    listed = checked_axes(x.rank, axes)
    require(axes is None or all(x.shape[axis] == 1 for axis in listed), "an axis is longer than 1")
    return shapes.squeeze(x, listed)


@lowers("Unsqueeze")
def unsqueeze(x: Node, axes: list[int]) -> Node:
    return shapes.unsqueeze(x, axes)


@lowers("Transpose")
def transpose(x: Node, *, perm: list[int] | None = None) -> Node:
    return ops.permute(x, range(x.rank)[::-1] if perm is None else checked_axes(x.rank, perm))


@lowers("Expand")
def expand(x: Node, shape: list[int]) -> Node:
    joint = ops.broadcast_shapes([x.shape, tuple(shape)])
    pairs = zip(shape[::-1], joint[::-1], strict=False)
    require(all(asked in (1, size) for asked, size in pairs), f"it cannot broadcast to {shape}")
    return ops.broadcast(x, joint)


@lowers("Tile")
def tile(x: Node, repeats: list[int]) -> Node:
    require(len(repeats) == x.rank, "it needs a count for each axis")
    return shapes.repeat(x, repeats)


@lowers("Concat")
def concat(*parts: Node, axis: int) -> Node:
    return ops.concat(parts, checked_axis(parts[0].rank, axis))


@lowers("Split")
def split(
    x: Node, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, site: Site
) -> list[Node]:
    length, count = x.shape[checked_axis(x.rank, axis)], len(site.outputs)
    if not split:
        most = -(-length // count)
        split = [max(0, min(most, length - number * most)) for number in range(count)]
    fits = sum(split) == length and len(split) == count and num_outputs in (0, count)
    require(fits, f"its parts do not add up to an axis of {length}")
    return shapes.split(x, split, axis)


@lowers("Slice")
def slice_(
    x: Node,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Node:
    listed = checked_axes(x.rank, range(len(starts)) if axes is None else axes)
    for axis, start, end, step in zip(
        listed, starts, ends, steps or [1] * len(starts), strict=True
    ):
        # Going backwards, a start before the first element is the first, where Python takes none.
        taken = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        x = ops.narrow(x, axis, taken.start, len(taken), step if len(taken) > 1 else 1)
    return x


@lowers("Pad")
def pad(
    x: Node,
    pads: list[int],
    value: Node | None = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Node:
    listed, sides = checked_axes(x.rank, axes), [(0, 0)] * x.rank
    for axis, before, after in zip(listed, pads[: len(listed)], pads[len(listed) :], strict=True):
        sides[axis] = before, after
    if mode != "constant":
        x = ops.pad(x, [(min(before, 0), min(after, 0)) for before, after in sides])
        amounts = [max(amount, 0) for pair in sides[::-1] for amount in pair]
        return shapes.pad(x, amounts, chosen(mode, _PAD_MODES))
    if value is None or isinstance(value, Fill):
        return ops.pad(x, sides, value.value if value else 0)
    inside = ops.pad(ops.full(x.shape, True, torch.bool), sides, False)
    return ops.where(inside, ops.pad(x, sides), ops.reshape(value, ()))


@lowers("Trilu")
def trilu(x: Node, k: int = 0, *, upper: bool = True) -> Node:
    return shapes.triu(x, k) if upper else shapes.tril(x, k)


@lowers("DepthToSpace")
def depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    return chosen(mode, {"DCR": shapes.depth_to_space, "CRD": shapes.pixel_shuffle})(x, blocksize)


@lowers("SpaceToDepth")
def space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    return chosen(mode, {"DCR": shapes.space_to_depth, "CRD": shapes.pixel_unshuffle})(x, blocksize)
