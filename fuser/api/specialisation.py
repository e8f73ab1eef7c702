"""A model compiled for one kind of call, in one state."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from fuser.api.sources import Call
from fuser.api.watch import Watch
from fuser.frontends.aten.structure import dismantle
from fuser.frontends.capture import Capture
from fuser.frontends.fallbacks import ambient_autocast
from fuser.report.plan import Plan
from fuser.runtime.backend import Backend
from fuser.runtime.schedule import Schedule


class Whereabouts:
    """A watched weight is kept by its number, as the next state may have another in its place."""

    def __init__(self, weights: Mapping[str, Tensor], watch: Watch) -> None:
        numbers = {id(tensor): number for number, tensor in enumerate(watch.tensors)}
        weights = dict(weights)
        self._numbers = {name: numbers[id(t)] for name, t in weights.items() if id(t) in numbers}
        self._unwatched = {name: t for name, t in weights.items() if name not in self._numbers}

    def tensors(self, watch: Watch) -> dict[str, Tensor]:
        """The model's tensors, in a state that has the captured state's description."""
        return {name: watch.tensors[n] for name, n in self._numbers.items()} | self._unwatched

    def addresses(self, watch: Watch) -> list[int]:
        return [watch.addresses[number] for number in self._numbers.values()]

    def place(self, name: str, watch: Watch, *, of_file: bool) -> Hashable:
        """What tells a weight from all others, in every plan: a capture's names may not."""
        if name in self._numbers:
            return watch.paths[self._numbers[name]]
        return name if of_file else self._unwatched[name]


class Specialisation:
    """It holds no memory on the device, and none of the weights that a `Watch` can find."""

    def __init__(
        self,
        call: Call,
        capture: Capture,
        schedule: Schedule,
        backend: Backend,
        watch: Watch,
        frozen: set[str],
    ) -> None:
        tensors, build = dismantle(call, copy_all=True)
        # The call that it was made for, with tensors that have no memory.
        self.call: Call = build([*map(_without_memory, tensors)])
        self.autocast, self.weights = ambient_autocast(), Whereabouts(capture.weights, watch)
        self.plan, self.backend, self.frozen = Plan(schedule), backend, frozen
        self.graph, self.result_strides = capture.graph, capture.result_strides
        self.rebuild = capture.rebuild
        self.writes, self.hidden_inputs = capture.writes, capture.hidden_inputs


def _without_memory(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
