"""Ops that make tensors or move their elements, and those on state."""

import math
from typing import Any

import torch

from fuser.frontends.limits import MOST_ELEMENTS
from fuser.frontends.mil.table.registry import lowers, require
from fuser.frontends.oplib import shapes
from fuser.frontends.oplib.attributes import checked_axes, checked_axis, chosen
from fuser.frontends.trace import Trace
from fuser.ir import ops
from fuser.ir.nodes import Input, Node


@lowers("const")
def const(val: Any) -> Any:
    require(not isinstance(val, list), "its value has no type")
    return val


@lowers("read_state")
def read_state(trace: Trace, input: Input) -> Node:
    return trace.writes.get(input, input)


@lowers("write_state")
def write_state(trace: Trace, input: Input, data: Node) -> tuple[()]:
    fits = (data.shape, data.dtype) == (input.shape, input.dtype)
    require(fits, "the data is not of the state's type")
    trace.writes[input] = data
    return ()


@lowers("shape")
def shape_of(x: Node) -> Node:
    return ops.constant(torch.tensor(x.shape, dtype=torch.int32))


@lowers("fill")
def fill(shape: list[int], dtype: torch.dtype, value: Node | None = None) -> Node:
    fits = min(shape, default=0) >= 0 and math.prod(shape) <= MOST_ELEMENTS
    require(fits, f"no tensor can have the shape {shape}")
    return ops.full(shape, 0, dtype) if value is None else ops.broadcast(value, shape)


@lowers("fill_like")
def fill_like(ref_tensor: Node, dtype: torch.dtype, value: Node | None = None) -> Node:
    return fill(list(ref_tensor.shape), dtype, value)


@lowers("range_1d")
def range_1d(end: float, start: float, step: float, dtype: torch.dtype) -> Node:
    return shapes.arange(start, end, step, dtype)


@lowers("reshape")
def reshape(x: Node, shape: list[int]) -> Node:
    """A zero keeps the size that `x` has as far from its last axis."""
    kept = (1,) * len(shape) + x.shape
    return shapes.reshape(x, [size or kept[axis] for axis, size in enumerate(shape, -len(shape))])


@lowers("reshape_like")
def reshape_like(
    x: Node, ref_tensors: list[Node], begins: list[int], ends: list[int], end_masks: list[bool]
) -> Node:
    parts = zip(ref_tensors, begins, ends, end_masks, strict=True)
    spans = (model.shape[begin : None if to_end else end] for model, begin, end, to_end in parts)
    return ops.reshape(x, [size for span in spans for size in span])


@lowers("flatten2d")
def flatten2d(x: Node, axis: int = 1) -> Node:
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("expand_dims")
def expand_dims(x: Node, axes: list[int]) -> Node:
    return shapes.unsqueeze(x, axes)


@lowers("squeeze")
def squeeze(x: Node, axes: list[int] | None = None) -> Node:
    return shapes.squeeze(x, checked_axes(x.rank, axes))


@lowers("transpose")
def transpose(x: Node, perm: list[int]) -> Node:
    return ops.permute(x, checked_axes(x.rank, perm))


@lowers("reverse")
def reverse(x: Node, axes: list[int] | None = None) -> Node:
    return ops.flip(x, checked_axes(x.rank, axes))


@lowers("tile")
def tile(x: Node, reps: list[int]) -> Node:
    require(len(reps) == x.rank and min(reps) > 0, "it needs a positive count for each axis")
    return shapes.repeat(x, reps)


@lowers("concat")
def concat(values: list[Node], axis: int, interleave: bool = False) -> Node:
    values = [x if x.rank else ops.reshape(x, [1]) for x in values]
    axis = checked_axis(values[0].rank, axis)
    joined = ops.concat(values, axis)
    return ops.reshape(stack(values, axis + 1), joined.shape) if interleave else joined


@lowers("stack")
def stack(values: list[Node], axis: int) -> Node:
    axis = checked_axis(values[0].rank + 1, axis)
    return ops.concat([ops.unsqueeze(x, axis) for x in values], axis)


@lowers("split")
def split(
    x: Node, axis: int, num_splits: int | None = None, split_sizes: list[int] | None = None
) -> list[Node]:
    length = x.shape[checked_axis(x.rank, axis)]
    if split_sizes is None and num_splits and num_splits <= length:
        split_sizes = [length // num_splits] * num_splits
    sizes = split_sizes or []
    fits = sum(sizes) == length and num_splits in (None, len(sizes))
    require(fits, f"its parts do not add up to an axis of {length}")
    return shapes.split(x, sizes, axis)


@lowers("pad")
def pad(x: Node, pad: list[int], mode: str = "constant", constant_val: float = 0.0) -> Node:
    chosen(mode, dict.fromkeys(("constant", "reflect", "replicate")))
    sides = list(zip(pad[::2], pad[1::2], strict=True))
    require(len(sides) <= x.rank, "it pads more axes than there are")
    return shapes.pad(x, [n for pair in reversed(sides) for n in pair], mode, constant_val)


@lowers("band_part")
def band_part(x: Node, lower: int = -1, upper: int = -1) -> Node:
    x = x if lower < 0 else shapes.triu(x, -lower)
    return x if upper < 0 else shapes.tril(x, upper)


@lowers("sliding_windows")
def sliding_windows(x: Node, axis: int, size: int, stride: int = 1) -> Node:
    axis = checked_axis(x.rank, axis)
    require(min(size, stride) > 0, "its size and stride are not positive")
    slid = ops.windows(shapes.movedim(x, axis, -1), [size], [stride])
    return shapes.movedim(slid, [-2, -1], [axis, axis + 1])
