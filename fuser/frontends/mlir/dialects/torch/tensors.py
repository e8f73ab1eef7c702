"""ATen and prims ops, through the op table that `torch.export` uses."""

from functools import cache, partial
from typing import Any

import torch
from torch.fx.node import map_aggregate

from fuser.compat.pytorch import is_op, parameter_names
from fuser.errors import FuserError
from fuser.frontends.aten.standalone import can_lower, lower_call
from fuser.frontends.aten.table import Lowered
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.records import Operation
from fuser.frontends.mlir.registry import Lowering, lowers_family
from fuser.frontends.mlir.resolver import target
from fuser.frontends.oplib import Unsupported
from fuser.ir import ops
from fuser.ir.nodes import Node


@cache
def _lowering_named(name: str) -> Lowering | None:
    """For a name such as `torch.aten.add.Tensor`."""
    dialect, namespace, packet, overload, *_ = *name.split("."), "default", "", ""
    if dialect != "torch" or namespace not in ("aten", "prims") or name.count(".") > 3:
        return None
    op: Any = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    if not is_op(op) or not can_lower(op):
        return None
    return Lowering(partial(_tensor_op, op), positional=["name"], ignored=["name"])


def _tensor_op(op: Any, site: Site, *operands: Any) -> Lowered:
    if len(operands) > len(parameter_names(op)):
        raise FuserError(f"it takes {len(parameter_names(op))} operands, not {len(operands)}")
    try:
        results = lower_call(op, operands)
        declared = site.result_type.element
        if isinstance(results, Node) and declared and _is_widened(results.dtype, declared):
            # Unlike PyTorch, the dialect lets a product of narrow operands have a wide result.
            results = lower_call(op, _retyped(operands, results.dtype, declared))
    except Unsupported as refusal:
        raise FuserError(
            f"this form is not supported: {refusal}",
            remedy="Export the model without this op, or with it decomposed.",
        ) from None
    return results if isinstance(results, Node) else list(results)


def _is_widened(natural: torch.dtype, declared: torch.dtype) -> bool:
    same_kind = natural.is_floating_point == declared.is_floating_point
    return same_kind and declared.itemsize > natural.itemsize


def _retyped(operands: Any, narrow: torch.dtype, wide: torch.dtype) -> Any:
    def widened(x: Any) -> Any:
        return ops.cast(x, wide) if isinstance(x, Node) and x.dtype == narrow else x

    return map_aggregate(operands, widened)


def _find(op: Operation) -> Lowering | None:
    return _lowering_named(target(op) if op.name == "torch.operator" else op.name)


lowers_family("torch.", _find)
