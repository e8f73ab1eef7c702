"""Nodes for an op that runs in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from fuser.compat.pytorch import parameter_names
from fuser.frontends.fallbacks import OpCall, Operand
from fuser.ir.index import Shape
from fuser.ir.nodes import Node, Opaque, TorchCall

SORTS = "it sorts, and there is no template for that"


def in_pytorch(
    name: str, reason: str, op: Any, arguments: Sequence[Any], *types: tuple[Shape, torch.dtype]
) -> list[Node]:
    """The results, of the given `types`, of a registered op. `arguments` follow its schema."""
    operands: list[Node] = []

    def placed(value: Any) -> Any:
        if not isinstance(value, Node):
            return value
        operands.append(value)
        return Operand(len(operands) - 1)

    pairs = zip(parameter_names(op), arguments, strict=True)
    named = {parameter: map_aggregate(value, placed) for parameter, value in pairs}
    call = TorchCall(name, reason, OpCall(op, named, kept=tuple(range(len(types)))))
    return [
        Opaque(shape=shape, dtype=dtype, operands=tuple(operands), call=call, position=position)
        for position, (shape, dtype) in enumerate(types)
    ]
