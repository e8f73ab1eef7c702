"""Matmuls, attention, convolutions and poolings. From ios17 on, weights may be of another type."""

from collections.abc import Sequence

import torch

from fuser.frontends.mil.table.registry import lowers, require
from fuser.frontends.oplib import contractions
from fuser.frontends.oplib.attributes import chosen, image_steps
from fuser.frontends.oplib.windows import Padding, Pooling, biased, same_padding, spans
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import compute_type


@lowers("linear")
def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    return contractions.linear(x, ops.cast(weight, x.dtype), bias and ops.cast(bias, x.dtype))


@lowers("matmul")
def matmul(
    x: Node, y: Node, dtype: torch.dtype, transpose_x: bool = False, transpose_y: bool = False
) -> Node:
    x = ops.transpose(x) if transpose_x and x.rank > 1 else x
    y = ops.transpose(y) if transpose_y and y.rank > 1 else y
    return ops.matmul(ops.cast(x, dtype), ops.cast(y, dtype))


@lowers("einsum")
def einsum(values: list[Node], equation: str) -> Node:
    return contractions.einsum(equation, values)


@lowers("scaled_dot_product_attention")
def attention(query: Node, key: Node, value: Node, attn_mask: Node | None = None) -> Node:
    return ops.attention(query, key, value, attn_mask)


@lowers("conv")
def conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    strides: list[int] | None = None,
    pad_type: str = "valid",
    pad: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Node:
    strides, dilations = image_steps(x.rank, strides), image_steps(x.rank, dilations)
    padding = _padding(x, spans(weight.shape[2:], dilations), strides, pad_type, pad)
    kernel, wide = ops.cast(weight, x.dtype), compute_type(x.dtype)
    return biased(
        ops.conv(x, kernel, strides, padding, dilations, groups, dtype=wide), bias, x.dtype
    )


@lowers("conv_transpose")
def conv_transpose(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    pad: list[int] | None = None,
    output_shape: list[int] | None = None,
    pad_type: str = "valid",
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Node:
    strides, dilations = image_steps(x.rank, strides), image_steps(x.rank, dilations)
    same = chosen(pad_type, {"valid": False, "custom": False, "same": True})
    stated = _pairs(x, pad if pad_type == "custom" else None)
    cropping = []
    for axis, (span, stride) in enumerate(
        zip(spans(weight.shape[2:], dilations), strides, strict=True), 2
    ):
        whole, (before, after) = (x.shape[axis] - 1) * stride + span, stated[axis - 2]
        size = x.shape[axis] * stride if same else whole - before - after
        spare = whole - (output_shape[axis] if output_shape else size)
        before = max(spare, 0) // 2 if same else before
        cropping.append((before, spare - before))
    kernel, wide = ops.cast(weight, x.dtype), compute_type(x.dtype)
    total = ops.conv_transposed(x, kernel, strides, cropping, dilations, groups, dtype=wide)
    return biased(total, bias, x.dtype)


@lowers("max_pool")
def max_pool(
    x: Node,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Node:
    return _pooling(x, kernel_sizes, pad_type, strides, pad, ceil_mode).of("max", x)


@lowers("avg_pool")
def avg_pool(
    x: Node,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Node:
    pooling = _pooling(x, kernel_sizes, pad_type, strides, pad, ceil_mode)
    return pooling.mean(x, count_padding=not exclude_padding_from_average)


@lowers("l2_pool")
def l2_pool(
    x: Node,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Node:
    pooling, wide = _pooling(x, kernel_sizes, pad_type, strides, pad, ceil_mode), ops.widen(x)
    return ops.cast(ops.apply("sqrt", pooling.of("sum", ops.mul(wide, wide))), x.dtype)


def _pooling(
    x: Node,
    size: list[int],
    pad_type: str,
    stride: list[int] | None,
    pad: list[int] | None,
    ceil_mode: bool,
) -> Pooling:
    size, stride = image_steps(x.rank, size), image_steps(x.rank, stride)
    padding, overhang = _padding(x, size, stride, pad_type, pad), []
    for n, k, s, sides in zip(x.shape[2:], size, stride, padding, strict=True):
        extra = (k - n - sum(sides)) % s if ceil_mode else 0
        starts_in_padding = any(sides) and sum(sides) + extra - k >= sides[0]
        overhang.append(0 if starts_in_padding else extra)
    return Pooling(size, stride, padding, overhang)


def _pairs(x: Node, pad: list[int] | None) -> Padding:
    pad = [0] * 2 * (x.rank - 2) if pad is None else pad
    require(len(pad) == 2 * (x.rank - 2), "`pad` does not have two numbers for each axis")
    return list(zip(pad[::2], pad[1::2], strict=True))


def _padding(
    x: Node, covered: Sequence[int], strides: Sequence[int], pad_type: str, pad: list[int] | None
) -> Padding:
    if pad_type in ("valid", "custom"):
        return _pairs(x, pad if pad_type == "custom" else None)
    return same_padding(x, covered, strides, chosen(pad_type, {"same": False, "same_lower": True}))
