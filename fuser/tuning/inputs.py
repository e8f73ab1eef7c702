"""Random inputs on which to verify a kernel."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from fuser.ir.index import Shape
from fuser.ir.nodes import Constant, Fill, Iota, Node, Weight
from fuser.ir.reference import evaluate_nodes
from fuser.runtime.binding import memory_of

# The lowest float, and the range of integers. Later ones suit roots, divisors and short tables.
_RANGES = (-1.0, (0, 2)), (0.25, (0, 2)), (0.25, (1, 3)), (0.25, (0, 1)), (0.25, (1, 2))
_PIECE_ELEMENTS = 1 << 22


def draws(strides: Mapping[Node, Shape], device: torch.device) -> Iterator[dict[Node, Tensor]]:
    """The same tensors again and again, each time with values from a narrower range."""
    generator = torch.Generator(device).manual_seed(0)
    inputs = {
        node: torch.empty_strided(node.shape, its, dtype=node.dtype, device=device)
        for node, its in strides.items()
    }
    # Kernels and the reference may both rely on the values of these.
    fixed: list[Node] = [node for node in inputs if isinstance(node, Constant | Fill | Iota)]
    for node, value in zip(fixed, evaluate_nodes(fixed, {}, device=device), strict=True):
        inputs[node].copy_(value)
    for lowest, integers in _RANGES:
        for node, tensor in inputs.items():
            if node not in fixed:
                low, high = _floats(node, lowest) if node.dtype.is_floating_point else integers
                _fill(tensor, low, high, generator)
        yield inputs


def _floats(node: Node, lowest: float) -> tuple[float, float]:
    """A vector of weights may be a variance, and a matrix is scaled as a trained one is."""
    if not (isinstance(node, Weight) and node.rank):
        return lowest, 1
    scale = (node.numel / node.shape[0]) ** -0.5
    return (0.25 if node.rank == 1 else lowest) * scale, scale


def _fill(tensor: Tensor, low: float, high: float, generator: torch.Generator) -> None:
    for piece in memory_of(tensor).split(_PIECE_ELEMENTS):
        values = torch.empty_like(piece, dtype=torch.float32).uniform_(
            low, high, generator=generator
        )
        piece.copy_(values if tensor.is_floating_point() else values.floor_())
