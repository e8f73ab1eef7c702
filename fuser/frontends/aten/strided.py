"""Lowering of the `as_strided` family, which addresses a tensor's storage and not its elements.

A plan has an argument's elements, but not its offset or the rest of its storage.
"""

from collections.abc import Container
from dataclasses import replace

from fuser.errors import FuserError
from fuser.frontends.aten.calls import Call
from fuser.frontends.aten.memory import Layout, Storage, Value, read_view
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import DTYPES

STRIDED = ("aten.as_strided", "aten.as_strided_", "aten.as_strided_copy", "aten.as_strided_scatter")

_REMEDY = (
    "Take it from a contiguous tensor that holds all that it reads, and slice that tensor in "
    "place of giving a storage_offset."
)


def strided_result(call: Call, arguments: Container[Storage]) -> Node | None:
    """None for a type that kernels lack, if PyTorch can make the call on a copy of its tensor."""
    x, *patches = call.operands
    size, stride, offset = (call.arguments[name] for name in ("size", "stride", "storage_offset"))
    is_generated = x.example.dtype in DTYPES and x.example.dtype == x.storage.node.dtype
    if offset is not None and (x.storage in arguments or not is_generated):
        raise FuserError(
            f"{call.name} counts its storage_offset from a place that a plan does not know",
            remedy=_REMEDY,
        )
    layout = Layout(tuple(size), tuple(stride), x.layout.offset if offset is None else offset)
    if not is_generated and x.example.is_contiguous() and x.layout.holds(layout):
        return None
    if not (is_generated and x.storage.layout.holds(layout)):
        raise FuserError(f"{call.name} reaches memory outside its tensor", remedy=_REMEDY)
    window = x.example.detach().as_strided(size, stride, layout.offset)
    if not patches:
        return read_view(x.storage, window)
    copy, patch = replace(x.storage), ops.cast(patches[0].read(), window.dtype)
    Value(patch, window, copy).write(patch)
    return read_view(copy, x.example)
