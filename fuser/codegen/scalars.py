"""Triton's spelling of types, literals, casts and scalar ops."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fuser.ir.scalar import (
    FLOAT_FUNCTIONS,
    FLOATS,
    HALVES,
    INTEGERS,
    UNSIGNED,
    Scalar,
    highest,
    type_name,
)


class Value(NamedTuple):
    """An expression of type `dtype`: a name, a call, or the Python number `literal`."""

    text: str
    dtype: torch.dtype
    literal: Scalar | None = None


_TYPE_NAMES = {
    torch.bool: "int1",
    torch.float8_e4m3fn: "float8e4nv",
    torch.float8_e4m3fnuz: "float8e4b8",
}
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_FLOAT_CALLS = {
    **{name: f"libdevice.{name}" for name in (*FLOAT_FUNCTIONS, "pow", "atan2", "trunc")},
    **{name: f"tl.{name}" for name in ("exp", "exp2", "log", "log2", "rsqrt", "sqrt", "sigmoid")},
    **{name: f"tl.{name}" for name in ("sin", "cos", "erf", "floor", "ceil", "abs")},
    **{"round": "libdevice.nearbyint", "rem": "libdevice.fmod", "round_tf32": "round_tf32"},
}
# In fp32, Triton's `/` and `sqrt` are approximate.
_ROUNDED_CALLS = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}


def triton_type(dtype: torch.dtype) -> str:
    return f"tl.{_TYPE_NAMES.get(dtype, type_name(dtype))}"


def literal(value: Scalar, dtype: torch.dtype) -> Value:
    """A constant of a type that kernels compute in."""
    if dtype == torch.float32:
        with np.errstate(over="ignore"):
            single = np.float32(value)
        # The shortest digits of the largest floats lie just outside fp32's range.
        value = float(str(single)) if abs(single) < 1e38 else float(single)
    if dtype in FLOATS and not math.isfinite(value):
        return Value(f'float("{value}")', dtype, value)
    return Value(repr(int(value) if dtype == torch.bool else value), dtype, value)


def typed(value: Value) -> str:
    """The value as a tensor: left bare, a number would take a type of Triton's choosing."""
    if value.literal is None:
        return value.text
    if value.text == "-0.0":  # Triton turns this literal into 0.0
        return f"(tl.zeros((), {triton_type(value.dtype)}) * -1.0)"
    return f"tl.full((), {value.text}, {triton_type(value.dtype)})"


def bare(value: Value) -> str:
    """The value as an operand beside a tensor of its type."""
    if value.literal is None or value.text == "-0.0":
        return typed(value)
    magnitude = abs(value.literal)
    if value.dtype == torch.float32:
        keeps_type = not 0 < magnitude < 1.2e-38
    else:
        keeps_type = value.dtype in (torch.int32, torch.int64) and magnitude < 1 << 31
    return value.text if keeps_type else typed(value)


def converted(value: Value, dtype: torch.dtype) -> Value:
    """A cast as PyTorch makes it."""
    if value.dtype == dtype:
        return value
    if HALVES & {value.dtype, dtype} and torch.float32 not in (value.dtype, dtype):
        return converted(converted(value, torch.float32), dtype)
    if dtype == torch.bool:
        return Value(f"({typed(value)} != 0)", dtype)
    if value.dtype in FLOATS and dtype in INTEGERS - {torch.int32, torch.int64}:
        return converted(converted(value, torch.int64), dtype)  # so that it wraps
    return Value(f"{typed(value)}.to({triton_type(dtype)})", dtype)


def applied(op: str, operands: Sequence[Value]) -> str:
    """One of `scalar.OPS`, casts apart, on operands of a type that kernels compute in."""
    dtype = operands[-1].dtype
    if dtype == torch.bool and op in ("lt", "le", "gt", "ge"):
        return applied(op, [converted(operand, torch.int32) for operand in operands])
    values = operands[1:] if op == "where" else operands
    tensors = [typed(operand) for operand in operands]
    has_tensor = (dtype == torch.float32 and op == "where") or any(
        v.literal is None for v in values
    )
    texts = [bare(operand) for operand in operands] if has_tensor else tensors
    if op in _INFIX:
        return f"{texts[0]} {_INFIX[op]} {texts[1]}"
    if op == "where":
        return f"tl.where({', '.join(texts)})"
    if op in ("maximum", "minimum"):
        keep_nan = ", tl.PropagateNan.ALL" if dtype in FLOATS else ""
        return f"tl.{op}({', '.join(texts)}{keep_nan})"
    if dtype not in FLOATS:
        return _on_integers(op, dtype, tensors)
    if dtype == torch.float32 and op in _ROUNDED_CALLS:
        return f"{_ROUNDED_CALLS[op]}({', '.join(texts)})"
    if op == "div":
        return " / ".join(texts)
    if op == "neg":
        return f"{tensors[0]} * -1.0"  # `-x` is `0 - x`, which loses the sign of a zero
    return f"{_FLOAT_CALLS[op]}({', '.join(tensors)})"


def _on_integers(op: str, dtype: torch.dtype, operands: list[str]) -> str:
    a, b, bits = operands[0], operands[-1], 8 * dtype.itemsize
    in_range = f"({b} >= 0) & ({b} < {bits})"
    zero = f"tl.zeros((), {triton_type(dtype)})"
    sign_only = zero if dtype in UNSIGNED else f"{a} >> {bits - 1}"
    return {
        "neg": f"{zero} - {a}",
        "abs": f"tl.abs({a})",
        # Triton 3.6's interpreter cannot invert an unsigned type.
        "not": f"{a} ^ {typed(literal(highest(dtype), dtype))}" if dtype in UNSIGNED else f"~{a}",
        "div": f"{a} // {b}",
        "rem": f"{a} % {b}",
        "shl": f"tl.where({in_range}, {a} << {b}, {zero})",
        "shr": f"tl.where({in_range}, {a} >> {b}, {sign_only})",
    }[op]
