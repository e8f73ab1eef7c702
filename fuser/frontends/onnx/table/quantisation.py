"""Quantisation, and products of quantised tensors."""

import torch

from fuser.frontends.onnx.table.contractions import conv
from fuser.frontends.onnx.table.registry import RUNTIME, lowers
from fuser.frontends.onnx.tensors import dtype_of
from fuser.frontends.oplib import contractions, require
from fuser.frontends.oplib.arguments import along
from fuser.frontends.oplib.attributes import checked_axis
from fuser.frontends.oplib.quantisation import dequantise, quantise
from fuser.ir import ops
from fuser.ir.index import Shape, axes
from fuser.ir.nodes import Node
from fuser.ir.ops import Operand
from fuser.ir.scalar import FLOATS


def _spread(factor: Node | None, shape: Shape, axis: int, block_size: int = 0) -> Operand:
    """A scale or a zero point, for a tensor, each slice or each block, made to broadcast."""
    if factor is None or factor.numel == 1:
        return ops.reshape(factor, ()) if factor else 0
    axis = checked_axis(len(shape), axis)
    if not block_size:
        return along(factor, axis, len(shape))
    blocks = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
    require(block_size > 0 and factor.shape == blocks, "it needs a scale for each block")
    index = [at // block_size if n == axis else at for n, at in enumerate(axes(shape))]
    return ops.view(factor, shape, index)


@lowers("QuantizeLinear", RUNTIME + "QuantizeLinear")
def quantize_linear(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Node:
    dtype = (
        dtype_of(output_dtype) if output_dtype else zero_point.dtype if zero_point else torch.uint8
    )
    divided_in = dtype_of(precision) if precision else scale.dtype
    require(divided_in in FLOATS and dtype not in FLOATS, "it does not turn floats into integers")
    step, zero = (
        _spread(n, x.shape, axis, block_size) for n in (ops.cast(scale, divided_in), zero_point)
    )
    return quantise(ops.div(ops.cast(x, divided_in), step), zero, dtype)


@lowers("DequantizeLinear", RUNTIME + "DequantizeLinear")
def dequantize_linear(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    step, zero = (_spread(factor, x.shape, axis, block_size) for factor in (scale, zero_point))
    return dequantise(x, step, zero, dtype_of(output_dtype) if output_dtype else scale.dtype)


def _centred(x: Node, zero_point: Node | None, axis: int) -> Node:
    """`x` less its zero point, as int32. A zero point that is a vector lies along `axis`."""
    require(x.dtype not in FLOATS, "its operands are not integers")
    wide, zero = ops.cast(x, torch.int32), zero_point and ops.cast(zero_point, torch.int32)
    return ops.sub(wide, zero if zero and zero.rank > 1 else _spread(zero, x.shape, axis))


@lowers("MatMulInteger")
def matmul_integer(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    return ops.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@lowers("ConvInteger")
def conv_integer(
    x: Node,
    kernel: Node,
    x_zero: Node | None = None,
    kernel_zero: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Node:
    x, kernel = _centred(x, x_zero, 1), _centred(kernel, kernel_zero, 0)
    return conv(
        x, kernel, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )


@lowers("QLinearMatMul")
def quantised_matmul(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    require(a_scale.numel == scale.numel == 1, "its input or its result has several scales")
    total = ops.cast(matmul_integer(a, b, a_zero, b_zero), torch.float32)
    gain = ops.div(ops.mul(ops.widen(a_scale), ops.widen(b_scale)), ops.widen(scale))
    return quantise(ops.mul(total, gain), zero, zero.dtype)


def _unpacked(packed: Node, rows: int, bits: int, count: int) -> Node:
    """The first `count` integers of each row of bytes, which hold them lowest bits first."""
    packed = ops.reshape(packed, (rows, packed.numel // rows, 1))
    shifts = ops.index_values((8 // bits,), axes((8 // bits,))[0] * bits, torch.uint8)
    values = ops.apply("and", ops.apply("shr", packed, shifts), (1 << bits) - 1)
    return ops.narrow(ops.reshape(values, (rows, values.numel // rows)), 1, 0, count)


@lowers(RUNTIME + "MatMulNBits")
def matmul_n_bits(
    x: Node,
    packed: Node,
    scales: Node,
    zero_points: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Node:
    """`accuracy_level` only permits narrower arithmetic."""
    require(bits in (2, 4, 8) and groups is None, "it has `g_idx`, or is not of 2, 4 or 8 bits")
    blocks = (N, -(-K // block_size))
    if zero_points is None:
        zero_points = ops.full(blocks, 1 << bits - 1, torch.uint8)
    elif zero_points.dtype == torch.uint8:
        zero_points = _unpacked(zero_points, N, bits, blocks[1])
    step, zero = (
        _spread(ops.reshape(n, blocks), (N, K), 1, block_size) for n in (scales, zero_points)
    )
    weight = dequantise(_unpacked(packed, N, bits, K), step, zero, x.dtype)
    return contractions.linear(x, weight, bias)
