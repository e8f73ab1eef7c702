"""The frozen weights of a compiled model, which all its plans share."""

from collections.abc import Hashable

import torch
from torch import Tensor

from fuser.runtime.binding import strided_copy
from fuser.runtime.derived import DerivedWeights


class Snapshot:
    """A file's weights cannot change, so they need no copy but the one that puts them on a GPU."""

    def __init__(self, *, of_file: bool) -> None:
        self.of_file, self.derived = of_file, DerivedWeights()
        self._copies: dict[Hashable, tuple[Hashable, Tensor]] = {}

    def of(self, place: Hashable, tensor: Tensor, device: torch.device) -> Tensor:
        """The copy of the weight at `place`, which is taken again if its type has changed."""
        kind = tensor.shape, tensor.stride(), tensor.dtype, device
        if place not in self._copies or self._copies[place][0] != kind:
            is_there = self.of_file and tensor.device == device
            self._copies[place] = kind, tensor if is_there else strided_copy(tensor, device)
        return self._copies[place][1]

    def clear(self) -> None:
        self._copies.clear()
        self.derived.clear()
