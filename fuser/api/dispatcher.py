"""Finds the plan for each call, gives it the model's weights, and lets go of old ones."""

import itertools
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fuser.api.bound import Bound, weights_read
from fuser.api.catalogue import Catalogue, Key
from fuser.api.description import Unwatched
from fuser.api.devices import Devices, device_for
from fuser.api.options import Options
from fuser.api.planner import Planner
from fuser.api.signature import call_signature
from fuser.api.snapshot import Snapshot
from fuser.api.sources import Call, Source
from fuser.api.specialisation import Specialisation
from fuser.api.states import States
from fuser.api.watch import Watch
from fuser.errors import FuserError
from fuser.report.plan import Plan
from fuser.runtime.backend import Backend

# Past this, the least recently used plan loses its recorded graph and its hold on the weights,
# unless the catalogue has found it to recur.
MOST_BOUND = 40

# Plans are made one at a time: tuning needs the device to itself.
_compiling = threading.RLock()
_ticks = itertools.count(1)


class Dispatcher(Unwatched):
    """`home` is where a program from a file runs, if none of its arguments is on a GPU."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._snapshot = Snapshot(of_file=source.is_file)
        self._states, self._catalogue, self._devices = States(source.model), Catalogue(), Devices()
        self._bound: dict[Key, Bound] = {}
        # The state last seen, with its plans by signature. Threads read the pair without a lock.
        self._current: tuple[Watch, dict[Hashable, Bound]] | None = None
        self._latest: Bound | None = None
        self.latest_plan: Plan | None = None

    def sibling(self, source: Source) -> "Dispatcher":
        """For a model of the same kind, with its own weights and this one's plans and arena."""
        other = Dispatcher(source, self._options)
        other._catalogue, other._devices = self._catalogue, self._devices
        return other

    def __call__(self, call: Call, home: torch.device | None) -> Any:
        tensors, signature = call_signature(*call)
        if self._current:
            watch, plans = self._current
            if bound := plans.get((signature, home)):
                if bound is not self._latest:
                    self._turn_to(bound)
                if bound.can_run_unchecked:  # the GPU gets on while the host checks the model
                    outputs = bound.run(tensors)
                    if watch.holds():
                        return bound.returned(outputs, tensors)
                elif watch.holds():
                    return bound(tensors)
                del bound  # its weights may be about to be let go
            del watch, plans
        return self.prepared(call, home)(tensors)

    def prepared(self, call: Call, home: torch.device | None) -> Bound:
        tensors, signature = call_signature(*call)
        with _exclusively():
            watch = self._watched()
            key: Key = (signature, home), watch.description
            made = self._catalogue.plan(key) or (key in self._bound and self._bound[key].made)
            if not made:
                key, made = self._made(call, key[0], device_for(tensors, watch, home))
            bound = self._bind(key, made)
            self._turn_to(bound)
            self._trim()
            return bound

    def refresh(self) -> None:
        with _exclusively():
            description = self._watched().description
            if self._options.freeze and not self._source.is_file:
                self._release(list(self._bound))
                self._snapshot.clear()
                for key, made in self._present(description).items():
                    self._bind(key, made)
                    self._trim()

    def present_plans(self) -> list[tuple[Specialisation, dict[str, Tensor]]]:
        """The plans for the model as it now is, oldest first, with the weights that each reads."""
        with _exclusively():
            watch = self._watched()
            plans = self._present(watch.description).values()
            return [(made, weights_read(made, watch, self._snapshot)) for made in plans]

    def _present(self, description: Hashable) -> dict[Key, Specialisation]:
        plans = {key: bound.made for key, bound in self._bound.items()} | self._catalogue.plans
        return {key: made for key, made in plans.items() if key[1] == description}

    def _turn_to(self, bound: Bound) -> None:
        previous, self._latest = self._latest, bound
        bound.last_used, self.latest_plan = next(_ticks), bound.made.plan
        if previous and previous is not bound:
            previous.executable.raise_if_flagged()

    def _watched(self) -> Watch:
        self._follow(watch := self._states.present())
        return watch

    def _follow(self, watch: Watch) -> None:
        if not (self._current and self._current[0] is watch):
            self._current = watch, {}
            # A plan would keep the weights that the model has dropped alive.
            held = set(watch.addresses)
            self._release([k for k, b in self._bound.items() if not held.issuperset(b.addresses)])

    def _made(
        self, call: Call, signature: Hashable, device: torch.device
    ) -> tuple[Key, Specialisation]:
        _require_no_capture(backend := self._devices[device].backend)
        planner = Planner(self._source, self._options, self._states, self._catalogue)
        watch, bound = planner.planned(call, signature, backend, self._new_bound)
        self._follow(watch)
        self._bound[key := (signature, watch.description)] = bound
        return key, bound.made

    def _bind(self, key: Key, made: Specialisation) -> Bound:
        assert self._current
        watch, bound = self._current[0], self._bound.get(key)
        if bound and bound.made is made and bound.addresses == made.weights.addresses(watch):
            bound.adopt(watch)
        else:
            _require_no_capture(made.backend)
            self._release([key] if bound else [])
            with made.backend.building():
                bound = self._bound[key] = self._new_bound(made, watch)
        self._current[1][key[0]] = bound
        return bound

    def _new_bound(self, made: Specialisation, watch: Watch) -> Bound:
        return Bound(made, watch, self._snapshot, self._devices[made.backend.device].workspace)

    def _trim(self) -> None:
        others = self._bound.keys() - self._catalogue.recurring.keys()
        self._release(sorted(others, key=lambda k: -self._bound[k].last_used)[MOST_BOUND:])
        self._states.forget_all_but({state for _, state in (*self._catalogue.plans, *self._bound)})

    def _release(self, keys: Sequence[Key]) -> None:
        released = [self._bound.pop(key) for key in keys]
        if self._current and released:
            watch, plans = self._current
            self._current = watch, {key: b for key, b in plans.items() if b not in released}
        if self._latest in released:
            self._latest = None
        for bound in released:
            bound.executable.finish()


def _require_no_capture(backend: Backend) -> None:
    if backend.is_capturing():
        raise FuserError(
            "this call needs a new plan, which cannot be made while a CUDA graph is being captured",
            remedy="Call the model once with arguments like these, just before the capture.",
        )


@contextmanager
def _exclusively() -> Iterator[None]:
    """What is made here outlives the caller's inference mode."""
    with _compiling, torch.inference_mode(False), torch.no_grad():
        yield
