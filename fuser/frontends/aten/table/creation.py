"""New tensors, copies and casts."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import as_node, result_type
from fuser.ir import ops
from fuser.ir.index import axes
from fuser.ir.nodes import Node
from fuser.ir.ops import Operand
from fuser.ir.scalar import FLOATS, Scalar, compute_type


@lowers("alias clone contiguous detach lift_fresh lift_fresh_copy positive")
@lowers("resolve_conj resolve_neg")
def identity(x: Node) -> Node:
    return x


@lowers("to.dtype to.device to.dtype_layout _to_copy prims.convert_element_type")
def to(x: Node, dtype: torch.dtype | None = None, copy: bool = False) -> Node:
    return ops.cast(x, dtype or x.dtype)


@lowers("to.other type_as")
def type_as(x: Node, other: Node, copy: bool = False) -> Node:
    return ops.cast(x, other.dtype)


@lowers("copy fill")
def fill(x: Node, value: Operand) -> Node:
    return ops.broadcast(as_node(value, x.dtype), x.shape)


@lowers("full")
def full(size: Sequence[int], value: Scalar, *, dtype: torch.dtype | None = None) -> Node:
    return ops.full(size, value, dtype or result_type(value))


@lowers("full_like")
def full_like(x: Node, value: Scalar, *, dtype: torch.dtype | None = None) -> Node:
    return ops.full(x.shape, value, dtype or x.dtype)


@lowers("new_full")
def new_full(
    x: Node, size: Sequence[int], value: Scalar, *, dtype: torch.dtype | None = None
) -> Node:
    return ops.full(size, value, dtype or x.dtype)


for _name, _value in (("zeros", 0.0), ("ones", 1.0), ("empty", 0.0)):
    lowers(_name)(partial(full, value=_value))
    lowers(f"{_name}_like")(partial(full_like, value=_value))
    lowers(f"new_{_name}")(partial(new_full, value=_value))
lowers("zero")(partial(full_like, value=0))


@lowers("empty_strided empty_permuted")
def empty_strided(
    size: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype | None = None
) -> Node:
    return full(size, 0.0, dtype=dtype)


@lowers("scalar_tensor")
def scalar_tensor(value: Scalar, *, dtype: torch.dtype | None = None) -> Node:
    return ops.full((), value, dtype or torch.get_default_dtype())


@lowers("arange.default")
def arange_to(end: Scalar, *, dtype: torch.dtype | None = None) -> Node:
    return arange(0, end, dtype=dtype)


@lowers("arange.start arange.start_step")
def arange(
    start: Scalar, end: Scalar, step: Scalar = 1, *, dtype: torch.dtype | None = None
) -> Node:
    dtype = dtype or result_type(start, end, step)
    shape = (math.ceil((end - start) / step),)
    if start == int(start) and step == int(step):
        counted = axes(shape)[0] * int(step) + int(start)
        return ops.cast(ops.index_values(shape, counted), dtype)
    require(dtype in FLOATS, "it counts integers in fractions")
    steps = ops.mul(ops.cast(ops.iota(shape, 0), torch.float64), step)
    return ops.cast(ops.add(steps, start), dtype)


@lowers("linspace")
def linspace(start: Scalar, end: Scalar, count: int, *, dtype: torch.dtype | None = None) -> Node:
    dtype = dtype or torch.get_default_dtype()
    require(dtype in FLOATS, "it spaces integers")
    require(isinstance(start, Scalar) and isinstance(end, Scalar), "its ends are tensors")
    if count < 2:
        return ops.full((count,), start, dtype)
    # Each half counts from its own end, so that both ends are exact.
    position, step = (
        ops.cast(ops.iota((count,), 0), compute_type(dtype)),
        (end - start) / (count - 1),
    )
    rising = ops.add(ops.mul(position, step), start)
    falling = ops.sub(end, ops.mul(ops.sub(count - 1, position), step))
    return ops.cast(ops.where(ops.apply("lt", position, count // 2), rising, falling), dtype)


@lowers("eye")
def eye(rows: int, columns: int | None = None, *, dtype: torch.dtype | None = None) -> Node:
    shape = (rows, rows if columns is None else columns)
    diagonal = ops.apply("eq", ops.iota(shape, 0), ops.iota(shape, 1))
    return ops.cast(diagonal, dtype or torch.get_default_dtype())
