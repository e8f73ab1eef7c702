"""The plan cache: from a call to its plan, bound to the model's present weights."""

import functools
import itertools
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fuser.guards.signature import Call, call_signature
from fuser.guards.state import State
from fuser.report.plan import Plan
from fuser.specialise.devices import Devices
from fuser.specialise.entry import Entry, weights_read
from fuser.specialise.options import Options
from fuser.specialise.planning import for_any_mode, specialise
from fuser.specialise.snapshot import Snapshot
from fuser.specialise.source import Source
from fuser.specialise.specialisation import Specialisation
from fuser.specialise.table import Key, PlanTable

# Past this, the least recently used plan loses its recorded graph and its hold on the weights,
# unless the table has found it to recur.
MOST_BOUND = 40

# While a caller has set this, each plan that runs is entered in it.
collected_plans: ContextVar[dict[Plan, None] | None] = ContextVar("plans", default=None)
# Plans are made one at a time: tuning needs the device to itself.
_compiling = threading.RLock()
_ticks = itertools.count(1)


class PlanCache:
    """All the plans of one source. `device` is where to run if no argument is on a GPU."""

    def __init__(self, source: Source, options: Options, snapshot: Snapshot | None = None) -> None:
        self._source, self._options = source, options
        self._snapshot = snapshot or Snapshot(copies=not source.is_file)
        self._table, self._devices = PlanTable(), Devices()
        self._entries: dict[Key, Entry] = {}
        # By signature, the entry for the state last seen. Threads read it without a lock.
        self._warm: dict[Hashable, Entry] = {}
        self._latest: Entry | None = None
        self.latest_plan: Plan | None = None

    def sibling(self, source: Source, snapshot: Snapshot) -> "PlanCache":
        """A cache for a like source with other weights, which shares these plans and the arena."""
        other = PlanCache(source, self._options, snapshot)
        other._table, other._devices = self._table, self._devices
        return other

    def __call__(self, call: Call, device: torch.device | None = None) -> Any:
        tensors, signature = call_signature(*call, device, self._source.mode_getters)
        if entry := self._warm.get(signature):
            if entry.can_run_unchecked:  # the GPU gets on while the host checks the model
                state, outputs = entry.state, self._selected(entry).run(tensors)
                if state.check():
                    return entry.result(outputs, tensors)
                del state
            elif entry.state.check():
                return self._selected(entry)(tensors)
            del entry  # its weights may be about to be freed
        return self._selected(self.prepare(call, device))(tensors)

    def prepare(self, call: Call, device: torch.device | None = None) -> Entry:
        """The entry for a call, which is made if need be. It raises `NotOnePlan`."""
        with _compiling:
            states, signature = self._present_states(), self._signature(call, device)
            for state in states:
                if found := self._specialisation((signature, state.description)):
                    with for_any_mode():
                        entry = self._bound((signature, state.description), found, state)
                    break
            else:
                entry = self._specialised(call, device)
            self._warm[self._signature(call, device)] = entry
            entry.last_used, self.latest_plan = next(_ticks), entry.specialisation.plan
            self._evict()
            return entry

    def refresh(self) -> None:
        """Binds the present plans again, after the snapshot has been cleared."""
        with _compiling, for_any_mode():
            present = list(self._present())
            self._release(list(self._entries))
            for key, specialisation, state in present:
                self._bound(key, specialisation, state)
                self._evict()

    def present_plans(self) -> list[tuple[Specialisation, dict[str, Tensor]]]:
        """The plans for the model as it now is, oldest first, with the weights that each reads."""
        with _compiling, for_any_mode():
            return [(s, weights_read(s, state, self._snapshot)) for _, s, state in self._present()]

    def _signature(self, call: Call, device: torch.device | None) -> Hashable:
        return call_signature(*call, device, self._source.mode_getters)[1]

    def _selected(self, entry: Entry) -> Entry:
        if entry is not (previous := self._latest):
            self._latest, entry.last_used = entry, next(_ticks)
            if previous:
                previous.executable.raise_if_flagged()
        self.latest_plan = plan = entry.specialisation.plan
        if (plans := collected_plans.get()) is not None:
            plans[plan] = None
        return entry

    def _present_states(self) -> Sequence[State]:
        states = self._source.states()
        self._warm = {key: entry for key, entry in self._warm.items() if entry.state in states}
        # An entry would keep the weights that the model has dropped alive.
        held = {address for state in states for address in state.addresses}
        self._release([k for k, e in self._entries.items() if not held.issuperset(e.addresses)])
        for entry in self._entries.values():
            if entry.state not in states:
                entry.leave_state()
        return states

    def _present(self) -> Iterator[tuple[Key, Specialisation, State]]:
        states = {state.description: state for state in self._present_states()}
        known = {key: e.specialisation for key, e in self._entries.items()} | self._table.plans
        return ((key, each, states[key[1]]) for key, each in known.items() if key[1] in states)

    def _specialisation(self, key: Key) -> Specialisation | None:
        entry = self._entries.get(key)
        return self._table.plan(key) or (entry.specialisation if entry else None)

    def _specialised(self, call: Call, device: torch.device | None) -> Entry:
        def bind(specialisation: Specialisation, state: State) -> Entry:
            if specialisation.frozen:
                self._snapshot.take()
            return self._new_entry(specialisation, state)

        shared = self._source, self._options, self._table, self._devices
        signature_of = functools.partial(self._signature, device=device)
        key, entry = specialise(call, *shared, device, signature_of, bind)
        self._entries[key] = entry
        return entry

    def _bound(self, key: Key, specialisation: Specialisation, state: State) -> Entry:
        entry = self._entries.get(key)
        is_same = entry and entry.specialisation is specialisation
        if entry and is_same and entry.addresses == specialisation.weights.addresses(state):
            entry.enter_state(state)
            return entry
        self._devices.idle(specialisation.backend.device)
        self._release([key] if entry else [])
        with specialisation.backend.building():
            self._entries[key] = self._new_entry(specialisation, state)
        return self._entries[key]

    def _new_entry(self, specialisation: Specialisation, state: State) -> Entry:
        workspace = self._devices[specialisation.backend.device].workspace
        return Entry(specialisation, state, self._snapshot, workspace)

    def _evict(self) -> None:
        others = self._entries.keys() - self._table.recurring.keys()
        self._release(sorted(others, key=lambda k: -self._entries[k].last_used)[MOST_BOUND:])

    def _release(self, keys: Sequence[Key]) -> None:
        released = [self._entries.pop(key) for key in keys]
        if released:
            self._warm = {key: e for key, e in self._warm.items() if e not in released}
        if self._latest in released:
            self._latest = None
        for entry in released:
            entry.executable.finish()
