"""The weights that freezing computes, which the plans of one model share."""

import weakref
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from fuser.ir.fingerprint import fingerprint
from fuser.ir.graph import Graph
from fuser.ir.nodes import Node, Weight
from fuser.ir.reference import evaluate_nodes


class DerivedWeights:
    """A cache of derived weights. Each lasts as long as a plan reads it, and holds its sources."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()

    def of(
        self, weight: Weight, value: Node, frozen: Mapping[str, Tensor], device: torch.device
    ) -> Tensor:
        graph = Graph([], [value])
        sources: dict[Node, Tensor] = {node: frozen[node.name] for node in graph.weights}
        key = fingerprint(graph), weight.strides, device, *map(Tensor.data_ptr, sources.values())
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
