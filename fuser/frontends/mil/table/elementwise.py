"""Elementwise ops and activations."""

from collections.abc import Callable
from functools import partial

import torch

from fuser.frontends.mil.constants import dtype_named
from fuser.frontends.mil.table.registry import lowers, require
from fuser.frontends.oplib import activations, arithmetic
from fuser.frontends.oplib.activations import rounded_once
from fuser.frontends.oplib.arguments import along
from fuser.frontends.oplib.attributes import checked_axis, chosen
from fuser.frontends.oplib.quantisation import dequantise, quantise
from fuser.ir import ops
from fuser.ir.nodes import Node

_SAME_NAME = (
    *("abs", "acos", "asin", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "exp2"),
    *("floor", "round", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh"),
)
_SCALAR_OPS = {name: name for name in ("add", "sub", "mul", "maximum", "minimum")} | {
    "real_div": "div",
    "equal": "eq",
    "not_equal": "ne",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "logical_and": "and",
    "logical_or": "or",
    "logical_xor": "xor",
}


@rounded_once
def _softplus(x: Node) -> Node:
    return ops.sub(0, activations.log_sigmoid(ops.apply("neg", x)))


@rounded_once
def _softsign(x: Node) -> Node:
    return ops.div(x, ops.add(ops.apply("abs", x), 1))


_UNARY: dict[str, Callable[[Node], Node]] = {
    **{name: partial(ops.apply, name) for name in _SAME_NAME},
    "identity": lambda x: x,
    "logical_not": partial(ops.apply, "not"),
    "relu": ops.relu,
    "relu6": activations.relu6,
    "sign": arithmetic.sign,
    "silu": ops.silu,
    "softplus": _softplus,
    "softsign": _softsign,
    "square": arithmetic.square,
}
_BINARY: dict[str, Callable[[Node, Node], Node]] = {
    **{name: partial(ops.apply, op) for name, op in _SCALAR_OPS.items()},
    "floor_div": arithmetic.floor_divide,
    "mod": arithmetic.remainder,
    "pow": arithmetic.power,
}


def _unary(function: Callable[[Node], Node], x: Node) -> Node:
    return function(x)


def _binary(function: Callable[[Node, Node], Node], x: Node, y: Node) -> Node:
    require(x.dtype == y.dtype, "x and y are of different types")
    return function(x, y)


for _name, _of_one in _UNARY.items():
    lowers(_name)(partial(_unary, _of_one))
for _name, _of_two in _BINARY.items():
    lowers(_name)(partial(_binary, _of_two))


@lowers("cast")
def cast(x: Node, dtype: str) -> Node:
    # Core ML computes in 32 bits at most, whatever a cast asks for.
    return ops.cast(x, dtype_named(dtype.replace("64", "32")))


@lowers("select")
def select(cond: Node, a: Node, b: Node) -> Node:
    return ops.where(cond, a, b)


def _shifted(x: Node, epsilon: float | None, default: float) -> Node:
    """`x + epsilon`. The default is rounded to the type of `x`, in which it may be zero."""
    epsilon = torch.tensor(default, dtype=x.dtype).item() if epsilon is None else epsilon
    return ops.add(ops.widen(x), epsilon)


@lowers("inverse")
def inverse(x: Node, epsilon: float | None = None) -> Node:
    return ops.cast(ops.div(1, _shifted(x, epsilon, 1e-4)), x.dtype)


@lowers("log")
def log(x: Node, epsilon: float | None = None) -> Node:
    return ops.cast(ops.apply("log", _shifted(x, epsilon, 1e-45)), x.dtype)


@lowers("rsqrt")
def rsqrt(x: Node, epsilon: float | None = None) -> Node:
    return ops.cast(ops.apply("rsqrt", _shifted(x, epsilon, 1e-12)), x.dtype)


@lowers("clip")
def clip(x: Node, alpha: float, beta: float) -> Node:
    return ops.minimum(ops.maximum(x, alpha), beta)


@lowers("threshold")
def threshold(x: Node, alpha: float) -> Node:
    return ops.maximum(x, alpha)


@lowers("thresholded_relu")
def thresholded_relu(x: Node, alpha: float) -> Node:
    return ops.where(ops.apply("lt", x, alpha), 0, x)


@lowers("leaky_relu")
def leaky_relu(x: Node, alpha: float) -> Node:
    return activations.leaky_relu(x, alpha)


@lowers("clamped_relu")
def clamped_relu(x: Node, alpha: float, beta: float) -> Node:
    return ops.minimum(leaky_relu(x, alpha), beta)


@lowers("prelu")
def prelu(x: Node, alpha: Node) -> Node:
    return activations.prelu(x, ops.cast(alpha, x.dtype))


@lowers("elu")
def elu(x: Node, alpha: float) -> Node:
    return activations.elu(x, alpha, 1, 1)


@lowers("gelu")
def gelu(x: Node, mode: str = "EXACT") -> Node:
    if mode == "SIGMOID_APPROXIMATION":
        wide = ops.widen(x)
        return ops.cast(ops.mul(wide, ops.apply("sigmoid", ops.mul(wide, 1.702))), x.dtype)
    return ops.gelu(x, tanh=chosen(mode, {"EXACT": False, "TANH_APPROXIMATION": True}))


@lowers("linear_activation")
@rounded_once
def linear_activation(x: Node, alpha: float, beta: float) -> Node:
    return ops.add(ops.mul(x, alpha), beta)


@lowers("sigmoid_hard")
@rounded_once
def sigmoid_hard(x: Node, alpha: float, beta: float) -> Node:
    return clip(linear_activation(x, alpha, beta), 0, 1)


@lowers("scaled_tanh")
@rounded_once
def scaled_tanh(x: Node, alpha: float, beta: float) -> Node:
    return ops.mul(ops.apply("tanh", ops.mul(x, beta)), alpha)


@lowers("softplus_parametric")
@rounded_once
def softplus_parametric(x: Node, alpha: Node, beta: Node) -> Node:
    alpha, beta = (along(ops.cast(vector, x.dtype), 1, x.rank) for vector in (alpha, beta))
    return ops.mul(_softplus(ops.mul(x, beta)), alpha)


def _per_channel(x: Node, vector: Node | None, axis: int | None) -> ops.Operand:
    if vector is None:
        return 0
    vector = ops.cast(vector, torch.float32)
    if not vector.rank:
        return vector
    require(axis is not None, "a scale or a zero point is a vector, but there is no axis")
    return along(vector, checked_axis(x.rank, axis or 0), x.rank)


@lowers("quantize")
def quantize(
    input: Node,
    scale: Node,
    output_dtype: str,
    zero_point: Node | None = None,
    axis: int | None = None,
) -> Node:
    dtype = chosen(output_dtype, {"int8": torch.int8, "uint8": torch.uint8})
    steps = ops.div(ops.widen(input), _per_channel(input, scale, axis))
    return quantise(steps, _per_channel(input, zero_point, axis), dtype)


@lowers("dequantize")
def dequantize(
    input: Node, scale: Node, zero_point: Node | None = None, axis: int | None = None
) -> Node:
    gain, offset = (_per_channel(input, vector, axis) for vector in (scale, zero_point))
    return dequantise(input, gain, offset, scale.dtype)
