"""A specialisation with its memory: a workspace, and the addresses of a model's weights."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.api.effects import Changes, History
from fuser.api.snapshot import Snapshot
from fuser.api.specialisation import Specialisation
from fuser.api.watch import Watch
from fuser.errors import FuserError
from fuser.report.plan import Plan
from fuser.runtime.binding import loader, memory_of, strided_copy
from fuser.runtime.executable import Executable
from fuser.runtime.schedule import Schedule
from fuser.runtime.workspace import Workspace

# A call's changes follow from the state that it read, so no other call may come between the two.
_changing = threading.RLock()


def weights_read(made: Specialisation, watch: Watch, snapshot: Snapshot) -> dict[str, Tensor]:
    """The model's own tensors, and the snapshot's in place of those that are frozen."""
    weights = made.weights.tensors(watch)
    for name, tensor in weights.items():
        if tensor.is_meta:
            raise FuserError(
                "this weight is on the meta device, so it has no values",
                place=name,
                remedy="Load the model's weights. `fuser.explain` plans without them.",
            )
        if name in made.frozen:
            place = made.weights.place(name, watch, of_file=snapshot.of_file)
            weights[name] = snapshot.of(place, tensor, made.backend.device)
    return weights


class Bound:
    """Make it inside the backend's `building()`."""

    def __init__(
        self, made: Specialisation, watch: Watch, snapshot: Snapshot, workspace: Workspace
    ) -> None:
        self.made, self.addresses, self.last_used = made, made.weights.addresses(watch), 0
        self._workspace, self._derived = workspace, snapshot.derived
        device, self.weights = made.backend.device, weights_read(made, watch, snapshot)
        # A model may move a tensor to its device at each call, and then so does its plan.
        strays = {n: strided_copy(t, device) for n, t in self.weights.items() if t.device != device}
        self._moves = [(loader(_flat(copy)), _flat(self.weights[n])) for n, copy in strays.items()]
        self.weights |= strays
        self.hidden = [tensor.to(device) for tensor in made.hidden_inputs]
        schedule = made.plan.schedule
        self.executable = self._executable(schedule)
        # A run on stale weights must be harmless, and cheap to repeat.
        only_kernels = len(schedule.generated) == len(schedule.steps)
        self.can_run_unchecked = made.backend.target.is_gpu and only_kernels and not made.writes
        self.adopt(watch)

    def adopt(self, watch: Watch) -> None:
        """Follows the model into a state in which its weights lie where they did."""
        own = self.made.weights.tensors(watch)
        self._changes = Changes(self.made.writes, own) if self.made.writes else None
        self._history = History(own.values())

    def switch_to(self, schedule: Schedule) -> None:
        """Runs another schedule of the same capture from now on."""
        if schedule is not self.executable.schedule:
            del self.executable  # its part of the arena is not needed
            self.executable, self.made.plan = self._executable(schedule), Plan(schedule)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if self._changes is None:
            return self.returned(self.run(tensors), tensors)
        self._changes.require_possible(tensors)
        with _changing:
            outputs = self._without_gradients(self.run(tensors), tensors)
            count = len(outputs) - len(self.made.writes)
            self._changes.make(outputs[count:], tensors)
        return self.made.rebuild(outputs[:count], tensors)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The graph's outputs. Nothing outside the arena is changed."""
        for load, original in self._moves:
            load(original)
        return self.executable([*tensors, *self.hidden] if self.hidden else tensors)

    def returned(self, outputs: list[Tensor], tensors: Sequence[Tensor]) -> Any:
        return self.made.rebuild(self._without_gradients(outputs, tensors), tensors)

    def _without_gradients(self, outputs: list[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._history.given_to(outputs, tensors) if torch.is_grad_enabled() else outputs

    def _executable(self, schedule: Schedule) -> Executable:
        backend, strides = self.made.backend, self.made.result_strides
        return Executable(schedule, backend, self.weights, strides, self._workspace, self._derived)


def _flat(tensor: Tensor) -> Tensor:
    return memory_of(tensor) if tensor.ndim else tensor.detach()
