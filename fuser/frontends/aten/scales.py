"""Scales that a module keeps in a table, as a LoRA layer keeps one for each of its adapters.

They change from request to request. Read from memory, and not written into a kernel's source, a
new one needs nothing to be compiled or tuned.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fuser.compat.pytorch import without_modes
from fuser.guards.inventory import Inventory
from fuser.ir.scalar import FLOATS, compute_type

_PRODUCTS = (Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul)
# Every trace is given the same tensor for one number.
_tensors: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


class Scales:
    """The finder of such scales among the numbers that a model multiplies by."""

    def __init__(self, inventory: Inventory) -> None:
        modules = (x for x in inventory.objects if isinstance(x, torch.nn.Module))
        tables = [x for module in modules for x in list(vars(module).values()) if type(x) is dict]
        self._tables = [x for x in tables if set(map(type, list(x.values()))) == {float}]
        self._paths = inventory.paths

    def tensor_for(self, function: Any, args: tuple, kwargs: Any) -> Tensor | None:
        """For the call's second argument, if it multiplies floats by one of the scales."""
        match args:
            case (Tensor() as x, float() as number) if function in _PRODUCTS and not kwargs:
                held = (each for table in self._tables for each in list(table.values()))
                if x.dtype in FLOATS and any(each is number for each in held):
                    return self._tensor(number, compute_type(x.dtype), x.device)
        return None

    def _tensor(self, number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        with without_modes():
            made = torch.full((), number, dtype=dtype, device=device)
        tensor = _tensors.setdefault((number.hex(), dtype, device), made)
        self._paths[id(tensor)] = (f"scale {number}",)
        return tensor
