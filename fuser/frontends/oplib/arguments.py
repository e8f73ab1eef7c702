"""PyTorch's conventions for arguments: type promotion, axes and per-axis sizes."""

from collections.abc import Sequence
from functools import reduce

import torch

from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.ops import Operand
from fuser.ir.scalar import FLOATS, compute_type

Axes = int | Sequence[int] | None
# Where a lowering loops over an axis, a size read from a file must not hold it up for long.
LONGEST_LOOP = 1 << 16


def result_type(*operands: Operand) -> torch.dtype:
    """Tensors outrank 0-d tensors, which outrank numbers, unless those are of a higher kind."""
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    tiers = (
        [node.dtype for node in nodes if node.rank],
        [node.dtype for node in nodes if not node.rank],
        [_number_type(operand) for operand in operands if not isinstance(operand, Node)],
    )
    return max((reduce(torch.promote_types, tier) for tier in tiers if tier), key=_kind)


def float_type(*operands: Operand) -> torch.dtype:
    """The type of an op that turns integers into floats."""
    dtype = result_type(*operands)
    return dtype if dtype in FLOATS else torch.get_default_dtype()


def as_node(operand: Operand, dtype: torch.dtype) -> Node:
    return ops.cast(operand, dtype) if isinstance(operand, Node) else ops.full((), operand, dtype)


def promoted(*operands: Operand) -> list[Node]:
    dtype = result_type(*operands)
    return [as_node(operand, dtype) for operand in operands]


def widened(dtype: torch.dtype, *operands: Operand) -> list[Node]:
    """The operands of an op of several steps whose result is `dtype`."""
    return [as_node(operand, compute_type(dtype)) for operand in operands]


def axis_of(x: Node, dim: int) -> int:
    return dim % max(x.rank, 1)


def axes_of(x: Node, dims: Axes) -> list[int]:
    """No axes at all means every axis."""
    if not x.rank:
        return []
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [dim % x.rank for dim in listed]


def at_least_1d(x: Node) -> Node:
    return x if x.rank else ops.reshape(x, (1,))


def per_axis(sizes: int | Sequence[int], count: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * count if len(listed) == 1 else listed


def along(vector: Node, axis: int, rank: int) -> Node:
    """`vector`, shaped to broadcast along `axis` of a tensor of `rank` axes."""
    return ops.reshape(vector, (vector.numel, *[1] * (rank - axis - 1)))


def _number_type(number: object) -> torch.dtype:
    if isinstance(number, bool):
        return torch.bool
    return torch.int64 if isinstance(number, int) else torch.get_default_dtype()


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)
