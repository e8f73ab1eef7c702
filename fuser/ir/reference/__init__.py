"""The reference evaluator: what a graph means, computed in plain PyTorch."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fuser.ir.graph import Graph
from fuser.ir.nodes import Node
from fuser.ir.reference.pieces import Deferred, Pieces, Value, in_order
from fuser.ir.reference.semantics import HELD_AS_INT64, Evaluator, index_error

__all__ = ["evaluate", "evaluate_nodes", "index_error"]

# A piece has this many elements, or more where it is still small beside the largest known tensor.
PIECE_ELEMENTS = 1 << 21
_PIECES_PER_TENSOR = 64


def evaluate(
    graph: Graph,
    inputs: Sequence[Tensor],
    weights: Mapping[str, Tensor] | None = None,
    *,
    float64: bool = False,
) -> list[Tensor]:
    """The graph's outputs. With `float64`, floats are rounded only where a cast says so."""
    known: dict[Node, Tensor] = dict(zip(graph.inputs, inputs, strict=True))
    known |= {weight: (weights or {})[weight.name] for weight in graph.weights}
    return evaluate_nodes(graph.outputs, known, floats=torch.float64 if float64 else None)


@torch.no_grad()
def evaluate_nodes(
    wanted: Sequence[Node],
    known: Mapping[Node, Tensor],
    *,
    floats: torch.dtype | None = None,
    rounded: bool = False,
    device: torch.device | None = None,
    strict: bool = True,
) -> list[Tensor]:
    """The values of `wanted`, given those of `known`.

    Floats are held in at least `floats`, and so are the results unless they are `rounded` to their
    own types. `device` defaults to that of the known values, or else the CPU. Unless `strict`, an
    index out of range is no error, and reads what a kernel would.
    """
    device = device or next((tensor.device for tensor in known.values()), torch.device("cpu"))
    evaluator = Evaluator(device, floats, strict)
    largest = max((tensor.numel() for tensor in known.values()), default=0)
    pieces = Pieces(evaluator, max(PIECE_ELEMENTS, largest // _PIECES_PER_TENSOR), known)

    def compute(node: Node, operands: list[Value]) -> Value:
        return pieces.stored(node, known[node]) if node in known else pieces.compute(node, operands)

    def result(node: Node, value: Value) -> Tensor:
        dtype = node.dtype if rounded or node.dtype in HELD_AS_INT64 else None
        if isinstance(value, Deferred):
            return pieces.materialised(value, dtype)
        return value.to(dtype) if dtype else evaluator.held(value, node.dtype)

    with torch.autocast(device.type, enabled=False):
        return list(map(result, wanted, in_order(wanted, known.__contains__, compute)))
