"""Pointwise arithmetic, comparison and logic."""

import math
from functools import partial

import torch

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import as_node, promoted, result_type, widened
from fuser.frontends.oplib.arithmetic import (
    binary,
    clamp,
    float_function,
    floor_divide,
    isnan,
    log10,
    power,
    remainder,
    rounding,
    sign,
    square,
)
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.ops import Operand
from fuser.ir.scalar import COMPARISONS, FLOAT_FUNCTIONS, FLOATS, Scalar

lowers("sign sgn")(sign)
lowers("floor_divide")(floor_divide)
lowers("remainder")(remainder)
lowers("square")(square)
lowers("pow")(power)
lowers("log10")(log10)
lowers("clamp clip clamp_min")(clamp)
lowers("isnan")(isnan)


def logical(op: str, *operands: Node) -> Node:
    return ops.apply(op, *(ops.cast(operand, torch.bool) for operand in operands))


for _op in (*FLOAT_FUNCTIONS, "atan2"):
    lowers(_op)(partial(float_function, _op))
for _op in ("floor", "ceil", "trunc"):
    lowers(_op)(partial(rounding, _op))
for _op in (*COMPARISONS, "mul", "maximum", "minimum"):
    lowers(_op)(partial(binary, _op))
for _op in ("and", "or", "xor"):
    lowers(f"bitwise_{_op} __{_op}__")(partial(binary, _op))
for _op in ("and", "or", "xor", "not"):
    lowers(f"logical_{_op}")(partial(logical, _op))
lowers("max.other")(partial(binary, "maximum"))
lowers("min.other")(partial(binary, "minimum"))
lowers("fmod")(partial(binary, "rem"))
lowers("bitwise_left_shift __lshift__")(partial(binary, "shl"))
lowers("bitwise_right_shift __rshift__")(partial(binary, "shr"))


@lowers("bitwise_not")
def bitwise_not(x: Node) -> Node:
    return ops.apply("not", x)


@lowers("neg")
def neg(x: Node) -> Node:
    return ops.apply("neg", x)


@lowers("abs")
def absolute(x: Node) -> Node:
    return x if x.dtype == torch.bool else ops.apply("abs", x)


@lowers("round")
def round_(x: Node, *, decimals: int = 0) -> Node:
    if not decimals:
        return rounding("round", x)
    require(x.dtype in FLOATS, "it rounds integers to decimals")
    there, back = (ops.mul, ops.div) if decimals > 0 else (ops.div, ops.mul)
    scale = 10.0 ** abs(decimals)
    return ops.cast(back(ops.apply("round", there(ops.widen(x), scale)), scale), x.dtype)


def _scaled_sum(op: str, a: Operand, b: Operand, alpha: Scalar) -> Node:
    if alpha == 1:
        return binary(op, a, b)
    dtype = result_type(a, b)
    a, b, scale = widened(dtype, a, b, alpha)
    return ops.cast(binary(op, a, binary("mul", b, scale)), dtype)


@lowers("add")
def add(a: Operand, b: Operand, alpha: Scalar = 1) -> Node:
    return _scaled_sum("add", a, b, alpha)


@lowers("sub")
def sub(a: Operand, b: Operand, alpha: Scalar = 1) -> Node:
    return _scaled_sum("sub", a, b, alpha)


@lowers("rsub")
def rsub(a: Operand, b: Operand, alpha: Scalar = 1) -> Node:
    return _scaled_sum("sub", b, a, alpha)


@lowers("div true_divide")
def div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return float_function("div", a, b)
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return rounding("trunc", binary("div", a, b))


@lowers("reciprocal")
def reciprocal(x: Node) -> Node:
    return float_function("div", 1, x)


@lowers("clamp_max")
def clamp_max(x: Node, high: Operand) -> Node:
    return clamp(x, None, high)


@lowers("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    return ops.where(ops.cast(condition, torch.bool), *promoted(chosen, otherwise))


@lowers("masked_fill")
def masked_fill(x: Node, mask: Node, value: Operand) -> Node:
    return where(mask, as_node(value, x.dtype), x)


@lowers("lerp")
def lerp(start: Node, end: Node, weight: Operand) -> Node:
    dtype = result_type(start, end, weight)
    a, b, t = widened(dtype, start, end, weight)
    # Stepping from the nearer end makes both ends exact.
    near = ops.apply("lt", ops.apply("abs", t), 0.5)
    step = ops.mul(ops.where(near, t, ops.sub(t, 1)), ops.sub(b, a))
    return ops.cast(ops.add(ops.where(near, a, b), step), dtype)


def _add_combined(op: str, x: Node, a: Node, b: Node, *, value: Scalar = 1) -> Node:
    dtype = result_type(x, a, b)
    x, a, b = widened(dtype, x, a, b)
    return ops.cast(ops.add(x, ops.apply(op, a if value == 1 else ops.mul(a, value), b)), dtype)


lowers("addcmul")(partial(_add_combined, "mul"))
lowers("addcdiv")(partial(_add_combined, "div"))


def _compare_to_infinity(op: str, for_integers: bool, x: Node) -> Node:
    if x.dtype not in FLOATS:
        return ops.full(x.shape, for_integers, torch.bool)
    return ops.apply(op, ops.apply("abs", x), math.inf)


lowers("isinf")(partial(_compare_to_infinity, "eq", False))
lowers("isfinite")(partial(_compare_to_infinity, "lt", True))


@lowers("nan_to_num")
def nan_to_num(
    x: Node, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Node:
    if x.dtype not in FLOATS:
        return x
    limits, result = torch.finfo(x.dtype), ops.where(isnan(x), nan or 0.0, x)
    for infinity, given, limit in ((math.inf, posinf, limits.max), (-math.inf, neginf, limits.min)):
        result = ops.where(ops.apply("eq", x, infinity), limit if given is None else given, result)
    return result
