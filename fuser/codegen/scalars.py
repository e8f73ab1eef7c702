"""Triton's spelling of types, literals, casts and scalar ops."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fuser.codegen.printer import Printer
from fuser.ir.scalar import (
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
    # The dims of the tile that it is known to vary along, and so to have the shape of.
    span: frozenset[str] = frozenset()


_TYPE_NAMES = {
    torch.bool: "int1",
    torch.float8_e4m3fn: "float8e4nv",
    torch.float8_e4m3fnuz: "float8e4b8",
}
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_BUILT_IN = {
    *("exp", "exp2", "log", "log2", "rsqrt", "sqrt", "sigmoid"),
    *("sin", "cos", "erf", "floor", "ceil", "abs"),
}
# There Triton's own forms flush denormals, whatever its options say.
_FLUSHING_ON_AMD = ("exp2", "rsqrt", "sqrt")
# Where libdevice's name is not the op's.
_LIBDEVICE_NAMES = {"round": "nearbyint", "rem": "fmod"}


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


class ScalarPrinter(Printer):
    """A printer of constants, casts and scalar ops."""

    def typed(self, value: Value) -> str:
        """The value as a tensor: left bare, a number would take a type of Triton's choosing."""
        if value.literal is None:
            return value.text
        if value.text == "-0.0":  # Triton turns this literal into 0.0
            return f"({self.language}.zeros((), {triton_type(value.dtype)}) * -1.0)"
        return f"{self.language}.full((), {self._constant(value)}, {triton_type(value.dtype)})"

    def bare(self, value: Value) -> str:
        """The value as an operand beside a tensor of its type."""
        if value.literal is None or value.text == "-0.0":
            return self.typed(value)
        magnitude = abs(value.literal)
        if value.dtype == torch.float32:
            keeps_type = not 0 < magnitude < 1.2e-38
        else:
            keeps_type = value.dtype in (torch.int32, torch.int64) and magnitude < 1 << 31
        return self._constant(value) if keeps_type else self.typed(value)

    def _constant(self, value: Value) -> str:
        assert value.literal is not None
        if value.dtype == torch.bool or not math.isfinite(value.literal):
            return value.text
        return self.number(value.literal, "float64" if value.dtype == torch.float64 else "float32")

    def converted(self, value: Value, dtype: torch.dtype) -> Value:
        """A cast as PyTorch makes it."""
        if value.dtype == dtype:
            return value
        if HALVES & {value.dtype, dtype} and torch.float32 not in (value.dtype, dtype):
            return self.converted(self.converted(value, torch.float32), dtype)
        if dtype == torch.bool:
            return Value(f"({self.typed(value)} != 0)", dtype, span=value.span)
        if value.dtype in FLOATS and dtype in INTEGERS - {torch.int32, torch.int64}:
            return self.converted(self.converted(value, torch.int64), dtype)  # so that it wraps
        return Value(f"{self.typed(value)}.to({triton_type(dtype)})", dtype, span=value.span)

    def applied(self, op: str, operands: Sequence[Value]) -> str:
        """One of `scalar.OPS`, casts apart, on operands of a type that kernels compute in."""
        dtype = operands[-1].dtype
        if dtype == torch.bool and op in ("lt", "le", "gt", "ge"):
            return self.applied(op, [self.converted(operand, torch.int32) for operand in operands])
        values = operands[1:] if op == "where" else operands
        has_tensor = (dtype == torch.float32 and op == "where") or any(
            v.literal is None for v in values
        )
        if not (call := self._operator(op, dtype)):
            return self._function(op, dtype, list(map(self.typed, operands)))
        return call.format(*map(self.bare if has_tensor else self.typed, operands))

    def _operator(self, op: str, dtype: torch.dtype) -> str | None:
        """The format of an op that takes a bare number beside a tensor."""
        if op in _INFIX:
            return f"{{}} {_INFIX[op]} {{}}"
        if op in ("where", "fma"):
            return f"tl.{op}({{}}, {{}}, {{}})"
        if op in ("maximum", "minimum"):
            return f"tl.{op}({{}}, {{}}{', tl.PropagateNan.ALL' * (dtype in FLOATS)})"
        if op == "div" and dtype in FLOATS:  # in fp32, Triton's `/` is approximate
            return "tl.div_rn({}, {})" if dtype == torch.float32 else "{} / {}"
        return None

    def _function(self, op: str, dtype: torch.dtype, operands: list[str]) -> str:
        if dtype not in FLOATS:
            return self._on_integers(op, dtype, operands)
        if op == "neg":
            return f"{operands[0]} * -1.0"  # `-x` is `0 - x`, which loses the sign of a zero
        flushes = self.target.backend == "hip" and op in _FLUSHING_ON_AMD
        if op in ("round_tf32", "erf1p"):
            name = self.helper(op)
        elif flushes or op not in _BUILT_IN:
            name = f"{self.helper('libdevice')}.{_LIBDEVICE_NAMES.get(op, op)}"
        elif op == "sqrt" and dtype == torch.float32:  # where `tl.sqrt` is approximate
            name = "tl.sqrt_rn"
        else:
            name = f"tl.{op}"
        return f"{name}({', '.join(operands)})"

    def _on_integers(self, op: str, dtype: torch.dtype, operands: list[str]) -> str:
        a, b, bits = operands[0], operands[-1], 8 * dtype.itemsize
        in_range = f"({b} >= 0) & ({b} < {bits})"
        zero = f"{self.language}.zeros((), {triton_type(dtype)})"
        sign_only = zero if dtype in UNSIGNED else f"{a} >> {bits - 1}"
        # A GPU's quotient by zero is anything, so it could not be verified against the reference.
        divisor = f"({b} + ({b} == 0).to({triton_type(dtype)}))"
        return {
            "neg": f"{zero} - {a}",
            "abs": f"tl.abs({a})",
            # Triton 3.6's interpreter cannot invert an unsigned type.
            "not": f"{a} ^ {self.typed(literal(highest(dtype), dtype))}"
            if dtype in UNSIGNED
            else f"~{a}",
            "div": f"{a} // {divisor}",
            "rem": f"{a} - {a} // {divisor} * {b}",
            "shl": f"tl.where({in_range}, {a} << {b}, {zero})",
            "shr": f"tl.where({in_range}, {a} >> {b}, {sign_only})",
        }[op]
