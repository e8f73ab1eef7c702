"""The `math` dialect's functions."""

import math
from collections.abc import Callable
from functools import partial

import torch

from fuser.frontends.mlir.dialects.arith import HINTS, is_nan
from fuser.frontends.mlir.dialects.stablehlo import elementwise
from fuser.frontends.mlir.dialects.stablehlo.bits import (
    count_leading_zeros,
    count_ones,
    total_order,
)
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.registry import lowers
from fuser.frontends.oplib.arithmetic import log10
from fuser.ir import ops
from fuser.ir.nodes import Node

_SAME_NAME = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil", "trunc"),
)


def _copy_sign(x: Node, model: Node) -> Node:
    size = ops.apply("abs", x)
    return ops.where(ops.apply("lt", total_order(model), 0), ops.apply("neg", size), size)


def _count_trailing_zeros(x: Node) -> Node:
    return count_ones(ops.apply("and", ops.apply("not", x), ops.sub(x, 1)))


def _multiply_add(a: Node, b: Node, c: Node) -> Node:
    return ops.cast(ops.add(ops.mul(ops.widen(a), ops.widen(b)), ops.widen(c)), a.dtype)


def _to_integer_power(x: Node, exponent: Node) -> Node:
    wide = ops.widen(x)
    return ops.cast(ops.apply("pow", wide, ops.cast(exponent, wide.dtype)), x.dtype)


def _is_normal(x: Node) -> Node:
    size = ops.apply("abs", x)
    large_enough = ops.apply("ge", size, torch.finfo(x.dtype).tiny)
    return ops.apply("and", large_enough, ops.apply("lt", size, math.inf))


FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{name: partial(ops.apply, name) for name in _SAME_NAME},
    **dict.fromkeys(("abs", "absf", "absi"), partial(ops.apply, "abs")),
    "powf": partial(ops.apply, "pow"),
    "fpowi": _to_integer_power,
    "ipowi": elementwise.FUNCTIONS["power"],
    "roundeven": partial(ops.apply, "round"),
    "round": elementwise.FUNCTIONS["round_nearest_afz"],
    "cbrt": elementwise.FUNCTIONS["cbrt"],
    "copysign": _copy_sign,
    "log10": log10,
    "ctpop": count_ones,
    "ctlz": count_leading_zeros,
    "cttz": _count_trailing_zeros,
    "fma": _multiply_add,
    "isnan": is_nan,
    "isinf": lambda x: ops.apply("eq", ops.apply("abs", x), math.inf),
    "isfinite": elementwise.FUNCTIONS["is_finite"],
    "isnormal": _is_normal,
}


@lowers(*(f"math.{name}" for name in FUNCTIONS), ignored=HINTS)
def function(site: Site, *operands: Node) -> Node:
    return FUNCTIONS[site.op.name.removeprefix("math.")](*operands)


@lowers("math.sincos", ignored=HINTS)
def sine_and_cosine(site: Site, x: Node) -> tuple[Node, Node]:
    return ops.apply("sin", x), ops.apply("cos", x)


@lowers("math.clampf", positional=["bounds"], ignored=[*HINTS, "bounds"])
def clamp(site: Site, x: Node, low: Node, high: Node) -> Node:
    return ops.maximum(ops.minimum(x, high), low)
