"""The op table: ATen ops on nodes and plain Python values, one module a family."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from fuser.compat.pytorch import OpOverload
from fuser.frontends.aten.table import (  # noqa: F401  (importing a family registers it)
    activations,
    arithmetic,
    contractions,
    creation,
    indexing,
    norms,
    pooling,
    reductions,
    resampling,
    scatters,
    shapes,
    transformers,
)
from fuser.frontends.aten.table.complex_numbers import is_complex, lower_complex
from fuser.frontends.aten.table.registry import LOWERINGS, Lowered, Lowering
from fuser.frontends.fallbacks import leaves
from fuser.frontends.oplib import Unsupported, require
from fuser.ir.nodes import Node
from fuser.ir.scalar import DTYPES, type_name

__all__ = ["IDEMPOTENT", "LOWERINGS", "Lowered", "lower", "lowering_of", "named_arguments"]

# In-place ops that give the same result when they are applied to an element twice.
IDEMPOTENT = frozenset(
    f"aten.{name}_"
    for name in (
        *("abs", "relu", "relu6", "hardtanh", "clamp", "clip", "clamp_min", "clamp_max", "sign"),
        *("floor", "ceil", "trunc", "fill", "zero"),
    )
)
# These give a tensor's device and layout, which a graph does not record.
_PLACEMENT = frozenset({"device", "layout", "memory_format", "non_blocking", "pin_memory"})
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_ENUMERATIONS: dict[str, dict[int, Any]] = {
    "ScalarType": dict(enumerate(_INTEGERS))
    | {5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16},
    "Layout": {0: torch.strided},
    "MemoryFormat": dict(
        enumerate(
            (
                torch.contiguous_format,
                torch.preserve_format,
                torch.channels_last,
                torch.channels_last_3d,
            )
        )
    ),
}
_signature = cache(inspect.signature)


@cache
def lowering_of(op: OpOverload) -> Lowering | None:
    name = str(op.overloadpacket).removeprefix("aten.")
    return LOWERINGS.get(f"{name}.{op._overloadname}") or LOWERINGS.get(name)


def lower(op: OpOverload, arguments: Mapping[str, Any]) -> Lowered:
    """The nodes for `op`, given every argument by name. Raises `Unsupported`."""
    if any(map(is_complex, leaves(list(arguments.values())))):
        return lower_complex(op, arguments, lower)
    lowering = lowering_of(op)
    if lowering is None:
        raise Unsupported("fuser has no lowering for it")
    positional, keywords = [], {}
    for parameter in op._schema.arguments:
        value = arguments[parameter.name]
        _require_supported_type(value)
        if parameter.name in _PLACEMENT:
            continue
        if not parameter.kwarg_only:
            positional.append(value)
        elif not parameter.has_default_value() or value != _default(parameter):
            keywords[parameter.name] = value
    while positional and positional[-1] is None:
        positional.pop()
    try:
        _signature(lowering).bind(*positional, **keywords)
    except TypeError as error:
        raise Unsupported(f"its lowering does not take these arguments ({error})") from None
    return lowering(*positional, **keywords)


def named_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Every argument of a call, in the schema's order, with the defaults filled in."""
    parameters = op._schema.arguments
    given = {p.name: value for p, value in zip(parameters, args, strict=False)} | dict(kwargs)
    return {
        p.name: _decoded(p, given[p.name]) if p.name in given else _default(p) for p in parameters
    }


def _default(parameter: torch.Argument) -> Any:
    return _decoded(parameter, parameter.default_value)


def _decoded(parameter: torch.Argument, value: Any) -> Any:
    """Schemas and MLIR give enumerations as numbers."""
    if type(value) is not int:
        return value
    kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
    if kind not in _ENUMERATIONS:
        return value
    require(value in _ENUMERATIONS[kind], f"fuser has no {kind} with the number {value}")
    return _ENUMERATIONS[kind][value]


def _require_supported_type(value: Any) -> None:
    if isinstance(value, list | tuple):
        for item in value:
            _require_supported_type(item)
        return
    require(not isinstance(value, complex), "kernels have no complex numbers")
    dtype = value.dtype if isinstance(value, Node) else value
    if isinstance(dtype, torch.dtype) and dtype not in DTYPES:
        raise Unsupported(f"kernels have no {type_name(dtype)}")
