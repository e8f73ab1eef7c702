"""Arithmetic on sizes and other numbers, all of which are known as the program is read."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuser.errors import FuserError
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.registry import lowers
from fuser.frontends.oplib.arguments import as_node
from fuser.ir.nodes import Node
from fuser.ir.scalar import COMPARISONS, Scalar, as_element

_BINARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", *COMPARISONS)},
    "div": operator.truediv,
    "remainder": operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        f"aten.{name}.{overload}": function
        for name, function in _BINARY.items()
        for overload in ("int", "float", "float_int", "int_float")
    },
    "aten.neg.int": operator.neg,
    "aten.neg.float": operator.neg,
    "aten.sqrt.int": math.sqrt,
    "aten.ceil.float": math.ceil,
    "aten.__not__": operator.not_,
    "aten.Int.Scalar": int,
    "aten.Int.float": int,
    "aten.Int.bool": int,
    "aten.Float.Scalar": float,
    "aten.Bool.int": bool,
    "aten.len.t": len,
    "aten.__getitem__.t": operator.getitem,
    "prim.max.int": max,
    "prim.min.int": min,
    "aten.size": lambda x: list(x.shape),
    "aten.size.int": lambda x, dim: x.shape[dim],
    "aten.dim": operator.attrgetter("rank"),
    "aten.numel": operator.attrgetter("numel"),
}


def _evaluated(function: Callable[..., Any], site: Site, *operands: Any) -> Any:
    if function in _BINARY.values() and not all(isinstance(x, Scalar) for x in operands):
        raise FuserError("its operands are not numbers")
    result = function(*operands)
    return as_element(result, torch.int64) if type(result) is int else result


for _name, _function in _FUNCTIONS.items():
    lowers(f"torch.{_name}")(partial(_evaluated, _function))


@lowers("torch.aten.item", "torch.aten.Int.Tensor", "torch.aten.Float.Tensor")
def item(site: Site, x: Node) -> Scalar:
    data = site.trace.value_of(x)
    if data is None:
        raise FuserError(
            "a number depends on the values of an input, but fuser fixes numbers for each call",
            remedy="Export the model with that value kept as a tensor.",
        )
    convert = {"!torch.int": int, "!torch.float": float}.get(site.result_type.kind)
    return convert(data.item()) if convert else data.item()


@lowers("torch.prim.NumToTensor.Scalar")
def number_as_tensor(site: Site, value: Scalar) -> Node:
    return as_node(value, site.result_type.dtype)


@lowers("torch.runtime.assert", positional=["message"])
def runtime_assert(site: Site, holds: bool, *, message: str) -> None:
    if not holds:
        raise FuserError(f"the program's own assertion fails: {message!r}")


@lowers("torch.aten._assert_tensor_metadata", "torch.aten.sym_constrain_range_for_size")
def restated_type(site: Site, *operands: Any) -> None:
    """The types that each op declares are checked already."""
