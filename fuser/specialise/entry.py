"""An entry of the plan cache: a specialisation, and its executable for one set of weights."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fuser.errors import FuserError
from fuser.guards.state import State
from fuser.report.plan import Plan
from fuser.runtime.binding import loader, memory_of, strided_copy
from fuser.runtime.executable import Executable
from fuser.runtime.schedule import Schedule
from fuser.runtime.workspace import Workspace
from fuser.specialise.effects import History, Mutations
from fuser.specialise.snapshot import Snapshot
from fuser.specialise.specialisation import Specialisation

# A call's changes follow from the state that it read, so no other call may come between the two.
_mutating = threading.RLock()
_NO_STATE = State({})
_NO_STATE.is_current = False


def weights_read(made: Specialisation, state: State, snapshot: Snapshot) -> dict[str, Tensor]:
    """The model's own tensors, and the snapshot's in place of those that are frozen."""
    weights = made.weights.tensors(state)
    for name, tensor in weights.items():
        if tensor.is_meta:
            raise FuserError(
                "this weight is on the meta device, so it has no values",
                place=name,
                remedy="Load the model's weights. `fuser.explain` plans without them.",
            )
    names = snapshot.names() if made.frozen else {}
    for name in made.frozen:
        key = names.get(weights[name]) or (made.weights.key(name, state),)
        weights[name] = snapshot.of(key, weights[name], made.backend.device)
    return weights


class Entry:
    """A specialisation bound to the weights of a `state`. Create it inside `building()`."""

    def __init__(
        self, specialisation: Specialisation, state: State, snapshot: Snapshot, workspace: Workspace
    ) -> None:
        self.specialisation, self._capture = specialisation, specialisation.capture
        self.addresses, self.last_used = specialisation.weights.addresses(state), 0
        self._workspace, self._derived = workspace, snapshot.derived
        backend, schedule = specialisation.backend, specialisation.plan.schedule
        device, self.weights = backend.device, weights_read(specialisation, state, snapshot)
        # A model may move a tensor to its device at each call, and then so does its plan.
        moved = {n: strided_copy(t, device) for n, t in self.weights.items() if t.device != device}
        self._moves = [(loader(_flat(copy)), _flat(self.weights[n])) for n, copy in moved.items()]
        self.weights |= moved
        self.hidden = [tensor.to(device) for tensor in self._capture.hidden_inputs]
        self.executable = self._executable(schedule)
        # A run on stale weights must be harmless, and cheap to repeat.
        only_kernels = len(schedule.generated) == len(schedule.steps)
        self.can_run_unchecked = backend.target.is_gpu and only_kernels and not self._capture.writes
        self.enter_state(state)

    def enter_state(self, state: State) -> None:
        """Follows the model into a state in which its weights are at the same addresses."""
        own, writes = self.specialisation.weights.tensors(state), self._capture.writes
        self._mutations = Mutations(writes, own) if writes else None
        self._history, self.state = History(own.values()), state

    def leave_state(self) -> None:
        """A state holds all of the model's tensors, and not only this plan's."""
        self.state = _NO_STATE

    def switch_to(self, schedule: Schedule) -> None:
        """Runs another schedule of the same capture from now on."""
        if schedule is not self.executable.schedule:
            del self.executable  # its part of the arena is not needed
            self.executable, self.specialisation.plan = self._executable(schedule), Plan(schedule)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if self._mutations is None:
            return self.result(self.run(tensors), tensors)
        self._mutations.require_possible(tensors)
        with _mutating:
            outputs = self._history.attached(self.run(tensors), tensors)
            count = len(outputs) - len(self._capture.writes)
            self._mutations.apply(outputs[count:], tensors)
        return self._capture.rebuild(outputs[:count], tensors)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The graph's outputs. Nothing outside the arena is changed."""
        for load, original in self._moves:
            load(original)
        return self.executable([*tensors, *self.hidden] if self.hidden else tensors)

    def result(self, outputs: list[Tensor], tensors: Sequence[Tensor]) -> Any:
        return self._capture.rebuild(self._history.attached(outputs, tensors), tensors)

    def _executable(self, schedule: Schedule) -> Executable:
        backend, strides = self.specialisation.backend, self._capture.result_strides
        return Executable(schedule, backend, self.weights, strides, self._workspace, self._derived)


def _flat(tensor: Tensor) -> Tensor:
    return memory_of(tensor) if tensor.ndim else tensor.detach()
