"""Linear quantisation. Scales and zero points broadcast to the tensor."""

import torch

from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.ops import Operand


def quantise(steps: Node, zero_point: Operand, dtype: torch.dtype) -> Node:
    """`steps` is the tensor divided by its scale. Ties round to even, and the result saturates."""
    shifted = ops.add(_as_float(ops.apply("round", steps)), _as_float(zero_point))
    limits = torch.iinfo(dtype)
    return ops.cast(ops.minimum(ops.maximum(shifted, limits.min), limits.max), dtype)


def dequantise(x: Node, scale: Operand, zero_point: Operand, dtype: torch.dtype) -> Node:
    steps = ops.sub(_as_float(x), _as_float(zero_point))
    return ops.cast(ops.mul(steps, _as_float(scale)), dtype)


def _as_float(x: Operand) -> Operand:
    return ops.cast(x, torch.float32) if isinstance(x, Node) else x
