"""Element types, and the scalar operations that a `Map` applies, each defined by PyTorch code."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Scalar = bool | int | float

HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = HALVES | {torch.float32, torch.float64}
# Only for a contraction's operands: a cast makes them, and no other op takes them.
FP8 = frozenset({torch.float8_e4m3fn, torch.float8_e4m3fnuz})
UNSIGNED = frozenset({torch.uint8, torch.uint16, torch.uint32, torch.uint64})
INTEGERS = UNSIGNED | {torch.int8, torch.int16, torch.int32, torch.int64}
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {torch.bool}
DTYPES = NUMBERS | {torch.bool}


@dataclass(frozen=True)
class ScalarOp:
    """An elementwise op: its operand count and types, and the PyTorch function that defines it."""

    arity: int
    accepts: frozenset[torch.dtype]
    function: Callable[..., Tensor]
    # Its result jumps with its operands, so it must see fp16 and bf16 values rounded.
    discrete: bool = False


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero. Their quotient by zero is unspecified, but never traps."""
    if a.is_floating_point():
        return a / b
    quotient = torch.div(a, torch.where((b == 0) | (b.long() == -1), 1, b), rounding_mode="trunc")
    return torch.where(b.long() == -1, -a, quotient)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    """It has the sign of `a`, as in C."""
    return torch.fmod(a, b) if a.is_floating_point() else a - _divide(a, b) * b


def _round_tf32(x: Tensor) -> Tensor:
    rounded = ((x.float().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)


FLOAT_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "erf", "erfc", "erfinv", "lgamma"),
)
ROUNDINGS = ("floor", "ceil", "trunc", "round")  # `round` takes ties to even
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

OPS: dict[str, ScalarOp] = {
    **{name: ScalarOp(1, FLOATS, getattr(torch, name)) for name in FLOAT_FUNCTIONS},
    **{name: ScalarOp(1, FLOATS, getattr(torch, name), discrete=True) for name in ROUNDINGS},
    **{name: ScalarOp(2, DTYPES, getattr(torch, name), discrete=True) for name in COMPARISONS},
    # These three take their meaning from the result's type and layout.
    **dict.fromkeys(("copy", "cast"), ScalarOp(1, DTYPES, torch.clone)),
    "bitcast": ScalarOp(1, DTYPES | {torch.complex64}, torch.clone),
    # `1 + erf(x)`, with the absolute error of that sum in fp32.
    "erf1p": ScalarOp(1, FLOATS - {torch.float64}, lambda x: 1 + x.erf()),
    "round_tf32": ScalarOp(1, frozenset({torch.float32}), _round_tf32),
    "neg": ScalarOp(1, NUMBERS, torch.neg),
    "abs": ScalarOp(1, NUMBERS, torch.abs),
    "add": ScalarOp(2, NUMBERS, torch.add),
    "sub": ScalarOp(2, NUMBERS, torch.sub),
    "mul": ScalarOp(2, NUMBERS, torch.mul),
    # `a * b + c`, which a kernel rounds only once.
    "fma": ScalarOp(3, FLOATS, lambda a, b, c: a * b + c),
    "div": ScalarOp(2, NUMBERS, _divide),
    "rem": ScalarOp(2, NUMBERS, _remainder, discrete=True),
    "pow": ScalarOp(2, FLOATS, torch.pow),
    "atan2": ScalarOp(2, FLOATS, torch.atan2),
    # A NaN on either side wins.
    "maximum": ScalarOp(2, NUMBERS, torch.maximum),
    "minimum": ScalarOp(2, NUMBERS, torch.minimum),
    "not": ScalarOp(1, BITS, torch.bitwise_not),
    "and": ScalarOp(2, BITS, torch.bitwise_and),
    "or": ScalarOp(2, BITS, torch.bitwise_or),
    "xor": ScalarOp(2, BITS, torch.bitwise_xor),
    # A count outside the type's width shifts every bit out. `shr` keeps a signed type's sign.
    "shl": ScalarOp(2, INTEGERS, torch.bitwise_left_shift),
    "shr": ScalarOp(2, INTEGERS, torch.bitwise_right_shift),
    "where": ScalarOp(3, DTYPES, torch.where),
}


def cast_tensor(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As PyTorch's cast, but that on the way to fp8 it saturates, as a GPU's does."""
    if dtype in FP8:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which a kernel holds values of `dtype` between ops."""
    return torch.float32 if dtype in HALVES or dtype in FP8 else dtype


def holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether both are floats, and a cast from `narrow` to `wide` loses nothing."""
    return wide in FLOATS and narrow in FLOATS and wide.itemsize > narrow.itemsize


def lowest(dtype: torch.dtype) -> Scalar:
    if dtype == torch.bool:
        return False
    return -math.inf if dtype in FLOATS else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Scalar:
    if dtype == torch.bool:
        return True
    return math.inf if dtype in FLOATS else torch.iinfo(dtype).max


def as_element(value: Scalar, dtype: torch.dtype) -> Scalar:
    """`value` as the Python type of `dtype`'s elements. Integers wrap; floats keep their digits."""
    if dtype == torch.bool:
        return bool(value)
    if dtype in FLOATS:
        return float(value)
    limits = torch.iinfo(dtype)
    return (int(value) - limits.min) % (1 << limits.bits) + limits.min


def reduction_identity(op: str, dtype: torch.dtype) -> Scalar:
    if op in ("max", "min"):
        return lowest(dtype) if op == "max" else highest(dtype)
    return as_element(op == "prod", dtype)
