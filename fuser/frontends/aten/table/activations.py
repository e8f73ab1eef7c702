"""Activation functions, softmax and dropout."""

from collections.abc import Callable
from functools import partial

import torch

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.activations import (
    elu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    log_sigmoid,
    mish,
    prelu,
    relu6,
    softplus,
)
from fuser.frontends.oplib.arguments import axis_of
from fuser.frontends.oplib.arithmetic import clamp
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import Scalar, as_element

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


lowers("relu6")(relu6)
lowers("hardsigmoid")(hardsigmoid)
lowers("hardswish")(hardswish)
lowers("leaky_relu")(leaky_relu)
lowers("prelu")(prelu)
lowers("elu")(elu)
lowers("softplus")(softplus)
lowers("mish")(mish)
lowers("log_sigmoid")(log_sigmoid)
lowers("relu")(ops.relu)
lowers("silu")(ops.silu)


@lowers("gelu")
def gelu(x: Node, *, approximate: str = "none") -> Node:
    return ops.gelu(x, tanh=approximate == "tanh")


@lowers("hardtanh")
def hardtanh(x: Node, low: Scalar, high: Scalar) -> Node:
    return clamp(x, as_element(low, x.dtype), as_element(high, x.dtype))


@lowers("selu")
def selu(x: Node) -> Node:
    return elu(x, _SELU_ALPHA, _SELU_SCALE, 1)


@lowers("celu")
def celu(x: Node, alpha: float) -> Node:
    return elu(x, alpha, 1, 1 / alpha)


@lowers("threshold")
def threshold(x: Node, limit: Scalar, value: Scalar) -> Node:
    return ops.where(ops.apply("le", x, limit), value, x)


@lowers("glu")
def glu(x: Node, dim: int) -> Node:
    half = x.shape[dim] // 2
    value, gate = (ops.widen(ops.narrow(x, dim, start, half)) for start in (0, half))
    return ops.cast(ops.mul(value, ops.apply("sigmoid", gate)), x.dtype)


def _normalised(
    function: Callable[[Node, int], Node], x: Node, dim: int, dtype: torch.dtype | None = None
) -> Node:
    return function(ops.cast(x, dtype or x.dtype), axis_of(x, dim))


def _normalised_to_float(
    function: Callable[[Node, int], Node], x: Node, dim: int, half_to_float: bool
) -> Node:
    return _normalised(function, x, dim, torch.float32 if half_to_float else None)


lowers("softmax")(partial(_normalised, ops.softmax))
lowers("log_softmax")(partial(_normalised, ops.log_softmax))
lowers("_safe_softmax")(partial(_normalised, partial(ops.softmax, zero_empty_rows=True)))
lowers("_softmax")(partial(_normalised_to_float, ops.softmax))
lowers("_log_softmax")(partial(_normalised_to_float, ops.log_softmax))


@lowers("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(x: Node, probability: float, training: bool) -> Node:
    require(not training or not probability, "dropout is random in training mode; call eval()")
    return x
