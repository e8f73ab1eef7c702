"""A specialisation: a model compiled for one signature, in one state."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fuser.frontends.capture import Capture
from fuser.frontends.fallbacks import ambient_autocast
from fuser.guards.signature import Call, call_signature, with_tensors
from fuser.guards.state import State
from fuser.report.plan import Plan
from fuser.runtime.backend import Backend
from fuser.runtime.schedule import Schedule


class WeightReferences:
    """Weights by their positions in a state, as the next state may have others in their places."""

    def __init__(self, weights: Mapping[str, Tensor], state: State) -> None:
        numbers = {id(tensor): number for number, tensor in enumerate(state.tensors)}
        weights = dict(weights)
        self._numbers = {name: numbers[id(t)] for name, t in weights.items() if id(t) in numbers}
        self._fixed = {name: t for name, t in weights.items() if name not in self._numbers}

    def tensors(self, state: State) -> dict[str, Tensor]:
        """The model's tensors, in a state that has the captured state's description."""
        return {name: state.tensors[n] for name, n in self._numbers.items()} | self._fixed

    def addresses(self, state: State) -> list[int]:
        return [state.addresses[number] for number in self._numbers.values()]

    def key(self, name: str, state: State) -> Hashable:
        """What tells a weight from all others, in every plan: a capture's names may not."""
        if name in self._numbers:
            return state.paths[self._numbers[name]]
        return name, id(self._fixed[name]) if name.startswith("tensor") else None


class Specialisation:
    """A plan with its capture. It holds no memory on the device, and none of a state's weights."""

    def __init__(
        self,
        call: Call,
        capture: Capture,
        schedule: Schedule,
        backend: Backend,
        state: State,
        frozen: set[str],
    ) -> None:
        # The call that it was made for, with tensors that have no memory.
        self.call = with_tensors(call, list(map(_without_memory, call_signature(*call)[0])))
        self.capture, self.autocast = replace(capture, weights={}), ambient_autocast()
        self.weights = WeightReferences(capture.weights, state)
        self.plan, self.backend, self.frozen = Plan(schedule), backend, frozen


def _without_memory(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
