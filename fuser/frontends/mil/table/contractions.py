"""Matmuls, attention, convolutions and poolings. From ios17 on, weights may be of another type."""

from collections.abc import Sequence

import torch

from fuser.frontends.mil.table.registry import chosen, lowers, require
from fuser.frontends.oplib import contractions
from fuser.frontends.oplib.arguments import along
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import compute_type

Padding = list[tuple[int, int]]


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
    strides, dilations = _per_axis(x, strides), _per_axis(x, dilations)
    padding = _padding(x, _spans(weight, dilations), strides, pad_type, pad)
    kernel, wide = ops.cast(weight, x.dtype), compute_type(x.dtype)
    return _biased(ops.conv(x, kernel, strides, padding, dilations, groups, dtype=wide), bias, x)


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
    strides, dilations = _per_axis(x, strides), _per_axis(x, dilations)
    same = chosen(pad_type, {"valid": False, "custom": False, "same": True})
    stated = _pairs(x, pad if pad_type == "custom" else None)
    cropping = []
    for axis, (span, stride) in enumerate(zip(_spans(weight, dilations), strides, strict=True), 2):
        whole, (before, after) = (x.shape[axis] - 1) * stride + span, stated[axis - 2]
        size = x.shape[axis] * stride if same else whole - before - after
        spare = whole - (output_shape[axis] if output_shape else size)
        before = max(spare, 0) // 2 if same else before
        cropping.append((before, spare - before))
    kernel, wide = ops.cast(weight, x.dtype), compute_type(x.dtype)
    total = ops.conv_transposed(x, kernel, strides, cropping, dilations, groups, dtype=wide)
    return _biased(total, bias, x)


@lowers("max_pool")
def max_pool(
    x: Node,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Node:
    return _Pooling(x, kernel_sizes, pad_type, strides, pad, ceil_mode).of("max", x)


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
    pooling, wide = _Pooling(x, kernel_sizes, pad_type, strides, pad, ceil_mode), ops.widen(x)
    ones = ops.full(x.shape[2:], 1, wide.dtype)
    counted = ops.pad(ones, pooling.padding, not exclude_padding_from_average)
    counts = ops.pool("sum", counted, pooling.size, pooling.stride, pooling.overhang)
    return ops.cast(ops.div(pooling.of("sum", wide), counts), x.dtype)


@lowers("l2_pool")
def l2_pool(
    x: Node,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Node:
    pooling, wide = _Pooling(x, kernel_sizes, pad_type, strides, pad, ceil_mode), ops.widen(x)
    return ops.cast(ops.apply("sqrt", pooling.of("sum", ops.mul(wide, wide))), x.dtype)


class _Pooling:
    """`overhang` is what `ceil_mode` adds past the padding, and is no part of an average."""

    def __init__(
        self,
        x: Node,
        size: list[int],
        pad_type: str,
        stride: list[int] | None,
        pad: list[int] | None,
        ceil_mode: bool,
    ) -> None:
        self.size, self.stride = _per_axis(x, size), _per_axis(x, stride)
        self.padding = _padding(x, self.size, self.stride, pad_type, pad)
        self.overhang: Padding = []
        for n, k, s, sides in zip(x.shape[2:], self.size, self.stride, self.padding, strict=True):
            extra = (k - n - sum(sides)) % s if ceil_mode else 0
            starts_in_padding = any(sides) and sum(sides) + extra - k >= sides[0]
            self.overhang.append((0, 0 if starts_in_padding else extra))

    def of(self, op: str, x: Node) -> Node:
        pairs = zip(self.padding, self.overhang, strict=True)
        sides = [(before, after + extra) for (before, after), (_, extra) in pairs]
        return ops.pool(op, x, self.size, self.stride, sides)


def _per_axis(x: Node, values: list[int] | None) -> list[int]:
    values = [1] * (x.rank - 2) if values is None else values
    fits = len(values) == x.rank - 2 and min(values, default=0) > 0
    require(fits, f"{values} is not a positive number for each axis of the image")
    return values


def _spans(weight: Node, dilations: Sequence[int]) -> list[int]:
    return [(taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilations, strict=True)]


def _pairs(x: Node, pad: list[int] | None) -> Padding:
    pad = [0] * 2 * (x.rank - 2) if pad is None else pad
    require(len(pad) == 2 * (x.rank - 2), "`pad` does not have two numbers for each axis")
    return list(zip(pad[::2], pad[1::2], strict=True))


def _padding(
    x: Node, spans: Sequence[int], strides: Sequence[int], pad_type: str, pad: list[int] | None
) -> Padding:
    if pad_type in ("valid", "custom"):
        return _pairs(x, pad if pad_type == "custom" else None)
    odd_one_first = chosen(pad_type, {"same": False, "same_lower": True})
    sliding = zip(x.shape[2:], spans, strides, strict=True)
    totals = [max(0, -n % stride + span - stride) for n, span, stride in sliding]
    return [((total + odd_one_first) // 2, (total + 1 - odd_one_first) // 2) for total in totals]


def _biased(total: Node, bias: Node | None, x: Node) -> Node:
    if bias is not None:
        total = ops.add(total, along(ops.cast(bias, total.dtype), 1, total.rank))
    return ops.cast(total, x.dtype)
