"""The weights that freezing computes, which the plans of one model share."""

import hashlib
import weakref
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from fuser.ir.graph import upstream
from fuser.ir.nodes import Constant, Node, Weight
from fuser.ir.printer import format_attributes
from fuser.ir.reference import evaluate_nodes


class DerivedWeights:
    """Each lasts as long as a plan reads it, and a plan holds the weights that it came from."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()

    def of(
        self, weight: Weight, value: Node, frozen: Mapping[str, Tensor], device: torch.device
    ) -> Tensor:
        numbers = {node: number for number, node in enumerate(upstream([value]))}
        sources: dict[Node, Tensor] = {n: frozen[n.name] for n in numbers if isinstance(n, Weight)}
        recipe = tuple(
            (*_described(node), *map(numbers.__getitem__, node.operands)) for node in numbers
        )
        key = recipe, weight.strides, device, *map(Tensor.data_ptr, sources.values())
        if (tensor := self._known.get(key)) is None:
            tensor = torch.empty_strided(
                weight.shape, weight.strides, dtype=weight.dtype, device=device
            )
            self._known[key] = tensor.copy_(
                evaluate_nodes([value], sources, floats=torch.float32)[0]
            )
        return tensor

    def clear(self) -> None:
        self._known.clear()


def _described(node: Node) -> tuple[Hashable, ...]:
    if isinstance(node, Constant):
        data = node.data.reshape(-1).view(torch.uint8).numpy()
        return node.shape, node.dtype, hashlib.sha256(data.tobytes()).digest()
    return type(node), node.shape, node.dtype, *format_attributes(node)
