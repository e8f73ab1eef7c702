"""The snapshot that `freeze=True` takes, which all of a compiled model's plans share."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from fuser.guards.inventory import Inventory, Scope, dotted
from fuser.runtime.binding import strided_copy
from fuser.runtime.derived import DerivedWeights


class Snapshot:
    """Frozen copies of weights. A file's cannot change, and need no `copies` but those on a GPU.

    A weight of `model` is known by its name there, so it stays frozen when it is replaced.
    """

    def __init__(self, model: Any = None, *, copies: bool = True) -> None:
        self.derived, self._model, self._always_copies = DerivedWeights(), model, copies
        self._copies: dict[Hashable, tuple[Hashable, Tensor]] = {}

    def names(self) -> dict[Tensor, str]:
        """The model's tensors as it now is, with their paths."""
        found = Inventory(self._model, Scope.of_function(self._model))
        return {t: dotted(found.paths[id(t)]) for t in found.tensors if _is_plain(t)}

    def take(self) -> None:
        """Copies the model's parameters now, whichever of them later calls turn out to read."""
        with torch.inference_mode(False):
            for tensor, name in () if self._copies else self.names().items():
                if isinstance(tensor, nn.Parameter):
                    self.of(name, tensor, tensor.device)

    def clear(self) -> None:
        self._copies.clear()
        self.derived.clear()

    def of(self, name: Hashable, tensor: Tensor, device: torch.device) -> Tensor:
        """The copy of the weight of this name, which is taken again if its type has changed."""
        kind = tensor.shape, tensor.stride(), tensor.dtype, device
        if name not in self._copies or self._copies[name][0] != kind:
            is_there = not self._always_copies and tensor.device == device
            self._copies[name] = kind, tensor if is_there else strided_copy(tensor, device)
        return self._copies[name][1]


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_quantized)
