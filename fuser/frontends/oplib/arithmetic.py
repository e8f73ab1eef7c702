"""Pointwise arithmetic with type promotion, and the ops that take several steps."""

import math

import torch

from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import as_node, float_type, promoted, result_type, widened
from fuser.ir import ops
from fuser.ir.nodes import Fill, Node
from fuser.ir.ops import Operand
from fuser.ir.scalar import FLOATS

_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
# Up to this exponent a power is a few products, which are exact where `pow` is not, and cheaper.
_LARGEST_UNROLLED_POWER = 8


def binary(op: str, a: Operand, b: Operand) -> Node:
    a, b = promoted(a, b)
    return ops.apply(_ON_BOOLS.get(op, op) if a.dtype == torch.bool else op, a, b)


def float_function(op: str, *operands: Operand) -> Node:
    dtype = float_type(*operands)
    return ops.apply(op, *(as_node(operand, dtype) for operand in operands))


def rounding(op: str, x: Node) -> Node:
    return ops.apply(op, x) if x.dtype in FLOATS else x


def sign(x: Node) -> Node:
    if x.dtype == torch.bool:
        return x
    above, under = (ops.cast(ops.apply(op, x, 0), x.dtype) for op in ("gt", "lt"))
    return ops.sub(above, under)


def _falls_short(rest: Node, divisor: Node) -> Node:
    """Whether the quotient that left `rest` was rounded up, toward zero."""
    signs_differ = ops.apply("ne", ops.apply("lt", rest, 0), ops.apply("lt", divisor, 0))
    return ops.apply("and", ops.apply("ne", rest, 0), signs_differ)


def floor_divide(a: Operand, b: Operand) -> Node:
    dtype = result_type(a, b)
    a, b = widened(dtype, a, b)
    rest = ops.apply("rem", a, b)
    excess = ops.cast(_falls_short(rest, b), a.dtype)
    if dtype not in FLOATS:
        return ops.sub(ops.div(a, b), excess)
    # floor(a / b) is one too high where the quotient rounds up to a whole number.
    whole = ops.apply("round", ops.sub(ops.div(ops.sub(a, rest), b), excess))
    return ops.cast(ops.where(ops.apply("eq", b, 0), ops.div(a, b), whole), dtype)


def remainder(a: Operand, b: Operand) -> Node:
    a, b = promoted(a, b)
    rest = ops.apply("rem", a, b)
    return ops.where(_falls_short(rest, b), ops.add(rest, b), rest)


def square(x: Node) -> Node:
    return power(x, 2)


def power(base: Operand, exponent: Operand) -> Node:
    dtype = result_type(base, exponent)
    require(dtype != torch.bool, "it is a power of bools")
    x, y = widened(dtype, base, exponent)
    known = y.value if isinstance(y, Fill) and not y.rank else math.nan
    if known in (0.5, -0.5):
        return ops.cast(ops.apply("sqrt" if known > 0 else "rsqrt", x), dtype)
    least = -_LARGEST_UNROLLED_POWER if dtype in FLOATS else 0
    if known in range(least, _LARGEST_UNROLLED_POWER + 1):
        product = _repeated_product(x, abs(int(known)))
        return ops.cast(ops.div(1, product) if known < 0 else product, dtype)
    if dtype in FLOATS:
        return ops.cast(ops.apply("pow", x, y), dtype)
    require(isinstance(x, Fill) and x.value == 2, "it is a power of integers")
    return ops.apply("shl", ops.full(x.shape, 1, dtype), y)


def _repeated_product(x: Node, count: int) -> Node:
    if count < 2:
        return x if count else ops.full(x.shape, 1, x.dtype)
    root = _repeated_product(x, count // 2)
    return ops.mul(ops.mul(root, root), x) if count % 2 else ops.mul(root, root)


def log10(x: Node) -> Node:
    dtype = float_type(x)
    return ops.cast(ops.mul(ops.apply("log2", *widened(dtype, x)), math.log10(2)), dtype)


def clamp(x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    dtype = result_type(x, *(bound for bound in (low, high) if bound is not None))
    x = ops.cast(x, dtype)
    for op, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            x = binary(op, x, as_node(bound, dtype))
    return x


def isnan(x: Node) -> Node:
    return ops.apply("ne", x, x)
