"""What a call does beside computing: its changes in place, and its mark on autograd."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fuser.errors import FuserError, NotOnePlan
from fuser.runtime.binding import memory_of


class Mutations:
    """The arguments and weights that a call changes in place, by position and by name."""

    def __init__(self, writes: Sequence[int | str], weights: Mapping[str, Tensor]) -> None:
        self._writes, self._weights = writes, weights
        self._by_storage = defaultdict(list)
        for name, tensor in weights.items():
            self._by_storage[_storage(tensor)].append(name)
        self._changed_storages = {_storage(weights[k]) for k in writes if isinstance(k, str)}
        self._weights_are_apart = False

    def require_possible(self, arguments: Sequence[Tensor]) -> None:
        """Kernels read all the old values, so a change must not be one to another tensor too."""
        storages = list(map(_storage, arguments))
        suspects: Sequence[int | str] = self._writes
        if self._weights_are_apart and self._changed_storages.isdisjoint(storages):
            suspects = [key for key in self._writes if isinstance(key, int)]
        for key in suspects:
            tensor = self._target(key, arguments)
            storage = _storage(tensor)
            others = [*self._by_storage.get(storage, ())]
            others += (position for position, other in enumerate(storages) if other == storage)
            for other in others:
                if other != key and _overlap(tensor, self._target(other, arguments)):
                    raise _refusal(key, f"it shares memory with {_named(other)}")
            if 0 in tensor.stride() and any(
                size > 1 and not step
                for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            ):
                raise _refusal(key, "its elements share memory, as after expand()")
        self._weights_are_apart = True

    def apply(self, values: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
        for key, value in zip(self._writes, values, strict=True):
            tensor = self._target(key, arguments)
            base = tensor if tensor._base is None else tensor._base
            # An argument takes on its new value's history, which refuses `backward()` too.
            tracked = isinstance(key, int) and not (base.is_leaf and base.requires_grad)
            with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
                tensor.copy_(value)

    def _target(self, key: int | str, arguments: Sequence[Tensor]) -> Tensor:
        return arguments[key] if isinstance(key, int) else self._weights[key]


class History:
    """An autograd history that refuses `backward()`, so that no loss gets a partial gradient."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._learnable = [weight for weight in weights if weight.requires_grad]

    def attached(self, outputs: list[Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, following from all that can learn by a step that refuses `backward()`."""
        if not torch.is_grad_enabled():
            return outputs
        sources = [tensor for tensor in arguments if tensor.requires_grad] + self._from_weights
        return _NoBackward.apply(outputs, *sources) if outputs and sources else outputs

    @cached_property
    def _from_weights(self) -> list[Tensor]:
        """One value that follows from every weight, so that a call need not list them all."""
        empty = torch.empty(0, device="cpu")
        return [*_NoBackward.apply([empty], *self._learnable)] if self._learnable else []


class _NoBackward(torch.autograd.Function):
    """The identity, with no derivative."""

    @staticmethod
    def forward(context: Any, results: list[Tensor], *learnable: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        refuse_backward()


def refuse_backward() -> None:
    raise FuserError(
        "fuser is for inference, and its results have no gradients",
        remedy="Train with the module itself, or detach the result.",
    )


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _overlap(a: Tensor, b: Tensor) -> bool:
    start = max(a.data_ptr(), b.data_ptr())
    return start < min(t.data_ptr() + memory_of(t).nbytes for t in (a, b))


def _named(key: int | str) -> str:
    return f"tensor argument {key + 1}" if isinstance(key, int) else key


def _refusal(key: int | str, why: str) -> FuserError:
    return NotOnePlan(
        f"the call changes this tensor in place, but {why}",
        place=_named(key),
        remedy="Use a clone of it.",
    )
