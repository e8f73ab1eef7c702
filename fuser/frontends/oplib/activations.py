"""Activation functions."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from fuser.frontends.oplib.arguments import along
from fuser.frontends.oplib.arithmetic import clamp
from fuser.ir import ops
from fuser.ir.nodes import Node


def rounded_once(function: Callable[..., Node]) -> Callable[..., Node]:
    """Gives `function` its first operand widened, and casts the result back."""

    @wraps(function)
    def lowering(x: Node, *args: Any, **kwargs: Any) -> Node:
        return ops.cast(function(ops.widen(x), *args, **kwargs), x.dtype)

    return lowering


def relu6(x: Node) -> Node:
    return clamp(x, 0, 6)


@rounded_once
def hardsigmoid(x: Node) -> Node:
    return ops.mul(relu6(ops.add(x, 3)), 1 / 6)


@rounded_once
def hardswish(x: Node) -> Node:
    return ops.mul(x, hardsigmoid(x))


def leaky_relu(x: Node, slope: ops.Operand) -> Node:
    return ops.where(ops.apply("gt", x, 0), x, ops.mul(x, slope))


def prelu(x: Node, slopes: Node) -> Node:
    return leaky_relu(x, along(slopes, 1, x.rank) if slopes.numel > 1 else ops.reshape(slopes, ()))


@rounded_once
def elu(x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    negative = ops.mul(ops.apply("expm1", ops.mul(x, input_scale)), alpha * scale)
    return ops.where(ops.apply("gt", x, 0), ops.mul(x, scale), negative)


def _log_one_plus_exp(x: Node) -> Node:
    return ops.apply("log1p", ops.apply("exp", x))


@rounded_once
def softplus(x: Node, beta: float, threshold: float) -> Node:
    scaled = ops.mul(x, beta)
    return ops.where(
        ops.apply("gt", scaled, threshold), x, ops.div(_log_one_plus_exp(scaled), beta)
    )


@rounded_once
def mish(x: Node) -> Node:
    return ops.mul(x, ops.apply("tanh", _log_one_plus_exp(x)))


@rounded_once
def log_sigmoid(x: Node) -> Node:
    return ops.sub(ops.minimum(x, 0), _log_one_plus_exp(ops.apply("neg", ops.apply("abs", x))))
