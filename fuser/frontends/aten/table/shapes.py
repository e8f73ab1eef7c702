"""Ops that only rearrange elements."""

from collections.abc import Sequence

import torch

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import (
    LONGEST_LOOP,
    at_least_1d,
    axis_of,
    per_axis,
    result_type,
)
from fuser.frontends.oplib.shapes import (
    channel_shuffle,
    flatten,
    movedim,
    pad,
    pixel_shuffle,
    pixel_unshuffle,
    repeat,
    reshape,
    split,
    squeeze,
    tril,
    triu,
    unflatten,
)
from fuser.ir import ops
from fuser.ir.index import axes
from fuser.ir.nodes import Node
from fuser.ir.scalar import Scalar

lowers("view.default reshape _unsafe_view")(reshape)
lowers("flatten.using_ints")(flatten)
lowers("unflatten.int")(unflatten)
lowers("squeeze prims.squeeze")(squeeze)
lowers("movedim moveaxis")(movedim)
lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes")(split)
lowers("repeat tile")(repeat)
lowers("tril")(tril)
lowers("triu")(triu)
lowers("pixel_shuffle")(pixel_shuffle)
lowers("pixel_unshuffle")(pixel_unshuffle)
lowers("channel_shuffle")(channel_shuffle)
lowers("pad")(pad)
lowers("permute")(ops.permute)
lowers("prims.broadcast_in_dim")(ops.broadcast)
lowers("unsqueeze")(ops.unsqueeze)


@lowers("view.dtype")
def view_dtype(x: Node, dtype: torch.dtype) -> Node:
    require(x.dtype != torch.bool, "bools may stand for any bytes")  # so the storage is read
    if dtype.itemsize == x.dtype.itemsize and dtype != torch.bool:
        return ops.bitcast(x, dtype)
    unit = min(dtype.itemsize, x.dtype.itemsize)
    shape = (*x.shape[:-1], *(n * x.dtype.itemsize // dtype.itemsize for n in x.shape[-1:]))
    return ops.pack(ops.reshape(ops.unpack(x, unit), (*shape, dtype.itemsize // unit)), dtype)


@lowers("view_as reshape_as")
def reshape_as(x: Node, other: Node) -> Node:
    return ops.reshape(x, other.shape)


@lowers("transpose swapaxes swapdims mT")
def transpose(x: Node, first: int = -2, second: int = -1) -> Node:
    return ops.transpose(x, first, second) if x.rank else x


@lowers("t numpy_T")
def reverse_axes(x: Node) -> Node:
    return ops.permute(x, range(x.rank)[::-1])


@lowers("expand broadcast_to")
def expand(x: Node, sizes: Sequence[int], *, implicit: bool = False) -> Node:
    return ops.broadcast(x, [x.shape[a - len(sizes)] if n < 0 else n for a, n in enumerate(sizes)])


@lowers("expand_as")
def expand_as(x: Node, other: Node) -> Node:
    return ops.broadcast(x, other.shape)


@lowers("broadcast_tensors")
def broadcast_tensors(tensors: Sequence[Node]) -> list[Node]:
    shape = ops.broadcast_shapes([x.shape for x in tensors])
    return [ops.broadcast(x, shape) for x in tensors]


@lowers("slice.Tensor")
def slice_(x: Node, dim: int, start: int | None, end: int | None, step: int) -> Node:
    taken = range(x.shape[dim])[start:end:step]
    return ops.narrow(x, dim, taken.start, len(taken), step)


@lowers("narrow.default")
def narrow(x: Node, dim: int, start: int, length: int) -> Node:
    return ops.narrow(x, dim, start + x.shape[dim] if start < 0 else start, length)


@lowers("select.int")
def select(x: Node, dim: int, position: int) -> Node:
    return ops.select(x, dim, position + x.shape[dim] if position < 0 else position)


@lowers("chunk unsafe_chunk")
def chunk(x: Node, count: int, dim: int) -> list[Node]:
    require(x.shape[dim] or count <= LONGEST_LOOP, "it has too many results")
    return split(x, -(-x.shape[dim] // count) or [0] * count, dim)


@lowers("unbind.int")
def unbind(x: Node, dim: int) -> list[Node]:
    return [squeeze(piece, dim) for piece in split(x, 1, dim)[: x.shape[dim]]]


@lowers("cat concat concatenate")
def cat(tensors: Sequence[Node], dim: int) -> Node:
    dtype = result_type(*tensors)
    # PyTorch lets an empty vector stand beside tensors of any shape.
    parts = [x for x in tensors if x.shape != (0,)]
    return (
        ops.concat([ops.cast(x, dtype) for x in parts], dim) if parts else ops.full((0,), 0, dtype)
    )


@lowers("stack")
def stack(tensors: Sequence[Node], dim: int) -> Node:
    return cat([ops.unsqueeze(x, dim) for x in tensors], dim)


@lowers("flip")
def flip(x: Node, dims: Sequence[int]) -> Node:
    return ops.flip(x, dims) if x.rank else x


@lowers("roll")
def roll(x: Node, shifts: Sequence[int], dims: Sequence[int]) -> Node:
    if not x.numel:
        return x
    if not dims:
        return ops.reshape(roll(flatten(x), shifts, [0]), x.shape)
    index = list(axes(x.shape))
    for shift, dim in zip(per_axis(shifts, 1), per_axis(dims, 1), strict=True):
        index[dim] = (index[dim] - shift) % x.shape[dim]
    return ops.view(x, x.shape, index)


@lowers("repeat_interleave.self_int")
def repeat_interleave(
    x: Node, count: int, dim: int | None = None, *, output_size: int | None = None
) -> Node:
    x, axis = (flatten(x), 0) if dim is None else (x, axis_of(x, dim))
    spread = ops.unsqueeze(x, axis + 1)
    spread = ops.broadcast(spread, (*x.shape[: axis + 1], count, *x.shape[axis + 1 :]))
    return flatten(spread, axis, axis + 1)


@lowers("unfold")
def unfold(x: Node, dim: int, size: int, step: int) -> Node:
    if not x.rank:
        return ops.narrow(at_least_1d(x), 0, 0, size)
    return movedim(ops.windows(movedim(x, dim, -1), [size], [step]), -2, axis_of(x, dim))


@lowers("im2col")
def im2col(
    x: Node,
    size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Node:
    padded = ops.pad(x, [(amount, amount) for amount in per_axis(padding, 2)])
    patches = ops.windows(padded, *(per_axis(sizes, 2) for sizes in (size, stride, dilation)))
    return flatten(flatten(movedim(patches, [-2, -1], [-4, -3]), -2, -1), -4, -2)


@lowers("diagonal.default")
def diagonal(x: Node, offset: int, first: int, second: int) -> Node:
    x = movedim(x, [first, second], [-2, -1])
    top, left = max(-offset, 0), max(offset, 0)
    shape = (*x.shape[:-2], max(0, min(x.shape[-2] - top, x.shape[-1] - left)))
    *batch, position = axes(shape)
    return ops.view(x, shape, [*batch, position + top, position + left])


@lowers("constant_pad_nd")
def constant_pad(x: Node, amounts: Sequence[int], value: Scalar) -> Node:
    return pad(x, amounts, "constant", value)


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(x: Node, amounts: Sequence[int]) -> Node:
    return pad(x, amounts, "reflect")


@lowers("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(x: Node, amounts: Sequence[int]) -> Node:
    return pad(x, amounts, "replicate")
