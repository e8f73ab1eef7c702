"""Elementwise ops, casts and activations."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from fuser.frontends.onnx.table.registry import RUNTIME, lowers
from fuser.frontends.onnx.tensors import dtype_of
from fuser.frontends.oplib import activations, arithmetic, require
from fuser.frontends.oplib.activations import rounded_once
from fuser.frontends.oplib.arguments import as_node
from fuser.frontends.oplib.attributes import chosen
from fuser.frontends.oplib.shapes import split
from fuser.ir import ops
from fuser.ir.nodes import Fill, Node
from fuser.ir.scalar import FLOATS

_SAME_NAME = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf"),
    *("Exp", "Expm1", "Floor", "Log", "Log1p", "Neg", "Not", "Round", "Sigmoid", "Sin", "Sinh"),
    *("Sqrt", "Tan", "Tanh"),
)
_UNARY: dict[str, Callable[[Node], Node]] = {
    **{name: partial(ops.apply, name.lower()) for name in _SAME_NAME},
    "BitwiseNot": partial(ops.apply, "not"),
    "HardSwish": activations.hardswish,
    "Identity": lambda x: x,
    "IsNaN": arithmetic.isnan,
    "Mish": activations.mish,
    "Reciprocal": partial(ops.div, 1),
    "Relu": ops.relu,
    "Sign": lambda x: ops.where(arithmetic.isnan(x), x, arithmetic.sign(x)),
    # From 40 on it is its operand, even in float64.
    "Softplus": lambda x: activations.softplus(x, 1, 40),
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
}


def _unary(function: Callable[[Node], Node], x: Node) -> Node:
    return function(x)


def _binary(op: str, a: Node, b: Node) -> Node:
    return ops.apply(op, a, b)


def _folded(op: str, *operands: Node) -> Node:
    return reduce(partial(ops.apply, op), operands)


for _name, _function in _UNARY.items():
    lowers(_name)(partial(_unary, _function))
for _name, _op in _BINARY.items():
    lowers(_name)(partial(_binary, _op))
for _name, _op in (("Max", "maximum"), ("Min", "minimum"), ("Sum", "add")):
    lowers(_name)(partial(_folded, _op))


@lowers("Mean")
def mean(*operands: Node) -> Node:
    total = reduce(ops.add, map(ops.widen, operands))
    return ops.cast(ops.div(total, len(operands)), operands[0].dtype)


@lowers("Mod")
def mod(a: Node, b: Node, *, fmod: bool = False) -> Node:
    return ops.apply("rem", a, b) if fmod else arithmetic.remainder(a, b)


@lowers("BitShift")
def bit_shift(x: Node, count: Node, *, direction: str) -> Node:
    return ops.apply(chosen(direction, {"LEFT": "shl", "RIGHT": "shr"}), x, count)


@lowers("Pow")
def power(x: Node, y: Node) -> Node:
    """The exponent may be of any type. Integers are raised in float64, as ONNX Runtime does."""
    shape = ops.broadcast_shapes([x.shape, y.shape])
    if isinstance(y, Fill) and (x.dtype in FLOATS or y.value in range(9)):
        exponent = y.value if x.dtype in FLOATS else int(y.value)
        return arithmetic.power(ops.broadcast(x, shape), exponent)
    wide = ops.widen(x).dtype if x.dtype in FLOATS else torch.float64
    raised = ops.apply("pow", ops.cast(x, wide), ops.cast(y, wide))
    is_whole = x.dtype not in FLOATS and y.dtype not in FLOATS
    if is_whole:  # a GPU's `pow` may fall just short of a whole number
        raised = ops.where(ops.apply("lt", y, 0), raised, ops.apply("round", raised))
    return ops.cast(raised, x.dtype)


@lowers("Where")
def where(condition: Node, chosen: Node, otherwise: Node) -> Node:
    return ops.where(condition, chosen, otherwise)


@lowers("Clip")
def clip(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    return arithmetic.clamp(x, min, max)


@lowers("IsInf")
def is_inf(x: Node, *, detect_negative: bool = True, detect_positive: bool = True) -> Node:
    wanted = [-math.inf] * detect_negative + [math.inf] * detect_positive
    found = (ops.apply("eq", x, infinity) for infinity in wanted)
    return reduce(partial(ops.apply, "or"), found, ops.full(x.shape, False, torch.bool))


@lowers("Cast")
def cast(x: Node, *, to: int, saturate: bool = True, round_mode: str = "up") -> Node:
    """The other attributes apply only to 8-bit floats."""
    return ops.cast(x, dtype_of(to))


@lowers("CastLike")
def cast_like(x: Node, other: Node, *, saturate: bool = True, round_mode: str = "up") -> Node:
    return ops.cast(x, other.dtype)


@lowers("BitCast")
def bit_cast(x: Node, *, to: int) -> Node:
    require(torch.bool not in (x.dtype, dtype_of(to)), "it reinterprets bools")
    return ops.bitcast(x, dtype_of(to))


@lowers("Dropout")
def dropout(
    x: Node, ratio: Any = None, training_mode: bool = False, *, seed: int = 0
) -> tuple[Node, Node]:
    require(not training_mode, "it is random in training mode")
    return x, ops.full(x.shape, True, torch.bool)


@lowers("LeakyRelu")
def leaky_relu(x: Node, *, alpha: float = 0.01) -> Node:
    return activations.leaky_relu(x, alpha)


@lowers("PRelu")
def prelu(x: Node, slope: Node) -> Node:
    return activations.leaky_relu(x, slope)


@lowers("Elu")
def elu(x: Node, *, alpha: float = 1.0) -> Node:
    return activations.elu(x, alpha, 1, 1)


@lowers("HardSigmoid")
@rounded_once
def hard_sigmoid(x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return arithmetic.clamp(ops.add(ops.mul(x, alpha), beta), 0, 1)


@lowers("Gelu", RUNTIME + "Gelu")
def gelu(x: Node, *, approximate: str = "none") -> Node:
    return ops.gelu(x, tanh=chosen(approximate, {"none": False, "tanh": True}))


@rounded_once
def _biased_gelu(x: Node, bias: Node | None, tanh: bool) -> Node:
    return ops.gelu(x if bias is None else ops.add(x, as_node(bias, x.dtype)), tanh=tanh)


@lowers(RUNTIME + "BiasGelu")
def bias_gelu(x: Node, bias: Node) -> Node:
    return _biased_gelu(x, bias, False)


@lowers(RUNTIME + "FastGelu")
def fast_gelu(x: Node, bias: Node | None = None) -> Node:
    return _biased_gelu(x, bias, True)


@lowers(RUNTIME + "QuickGelu")
@rounded_once
def quick_gelu(x: Node, *, alpha: float = 1.702) -> Node:
    return ops.mul(x, ops.apply("sigmoid", ops.mul(x, alpha)))


@lowers(RUNTIME + "BiasSplitGelu")
def bias_split_gelu(x: Node, bias: Node) -> Node:
    value, gate = split(ops.add(x, bias), x.shape[-1] // 2, -1)
    return ops.mul(value, ops.gelu(gate))


@lowers(RUNTIME + "BiasAdd")
def bias_add(x: Node, bias: Node, skip: Node) -> Node:
    return ops.add(ops.add(x, bias), skip)
