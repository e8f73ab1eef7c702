"""Error limits: how far a result may lie from the reference, in the tuner and `fuser.check`."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fuser.frontends.checks import FLOORS, TF32_FLOOR
from fuser.fusion.group import Group
from fuser.ir.nodes import Attention, Contract, Map, Node
from fuser.ir.reference.boxes import boxes
from fuser.ir.scalar import FLOATS, FP8, OPS

# Rounding can tip a comparison, so so large a share of its results may be anything at all.
_TIPPED_SHARE = 0.01
# sm90's tensor cores keep only about 14 bits of a sum of fp8 products, which also tips the
# rounding of an epilogue's results to fp8.
_FP8_FLOOR = 2e-2
# Tensors are compared in pieces, each of which is widened to float64.
_PIECE_ELEMENTS = 1 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MULTIPLIER = 1_000_003


@dataclass(frozen=True)
class Limits:
    """The relative error that fuser promises, and the share of elements left out of it."""

    floor: float
    excused: float

    @classmethod
    def of(cls, nodes: Iterable[Node]) -> "Limits":
        """For a computation, by the coarsest of its types."""
        floor, tips = 0.0, False
        for node in nodes:
            if node.dtype in FLOATS:
                floor = max(floor, FLOORS.get(node.dtype, FLOORS[torch.float32]))
            if uses_tf32(node):
                floor = max(floor, TF32_FLOOR)
            if node.dtype in FP8:
                floor = max(floor, _FP8_FLOOR)
            if isinstance(node, Map) and node.operands[-1].dtype in FLOATS:
                tips |= OPS[node.op].discrete or node.dtype not in FLOATS
        return cls(floor, _TIPPED_SHARE if tips else 0)

    @classmethod
    def of_group(cls, group: Group) -> "Limits":
        return cls.of((*group.inputs, *group.nodes))

    def error(self, result: Tensor, expected: Tensor) -> float:
        """The relative L2 error. It is NaN if only one of the two has a NaN somewhere."""
        pieces = boxes(result.shape, _PIECE_ELEMENTS)
        if not pieces:
            return 0
        norms = torch.stack([self._norms(result[box], expected[box]) for box in pieces])
        error, size = norms.norm(dim=0)
        return float(error / size) if error != 0 else 0

    def _norms(self, result: Tensor, expected: Tensor) -> Tensor:
        result, expected = result.double().flatten(), expected.double().flatten()
        same = (result == expected) | (result.isnan() & expected.isnan())
        errors = (result - expected).abs_().masked_fill_(same, 0)
        if count := int(self.excused * len(errors)):
            largest = errors.topk(count, sorted=False)
            errors[largest.indices] = largest.values.where(largest.values.isnan(), 0)
        return torch.stack([errors.norm(), expected.nan_to_num(0, 0, 0).norm()])


def is_finite(tensor: Tensor) -> bool:
    pieces = boxes(tensor.shape, _PIECE_ELEMENTS)
    return all(tensor[box].double().isfinite().all() for box in pieces)


def checksum(tensor: Tensor) -> Tensor:
    """A hash of a tensor's bits, on its device: keeping a copy to compare would take memory."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    bits, total = tensor.view(_INTEGERS[tensor.itemsize]), tensor.new_zeros((), dtype=torch.int64)
    for box in boxes(tensor.shape, _PIECE_ELEMENTS):
        piece = bits[box].flatten()
        # With an odd factor for each position, changes to a few elements do not cancel.
        factors = torch.arange(1, 2 * len(piece), 2, device=piece.device)
        total = total * _MULTIPLIER + factors.mul_(factors * factors).mul_(piece).sum()
    return total


def uses_tf32(node: Node) -> bool:
    if isinstance(node, Map):
        return node.op == "round_tf32"
    return isinstance(node, Contract | Attention) and node.tf32
