"""Finds the plan for each call, makes those that are missing, and lets go of old ones."""

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fuser.api.bound import Bound, weights_read
from fuser.api.description import Unwatched
from fuser.api.options import Options
from fuser.api.signature import call_signature
from fuser.api.snapshot import Snapshot
from fuser.api.sources import Call, Source, common_device
from fuser.api.specialisation import Specialisation
from fuser.api.watch import Watch
from fuser.fusion.choices import Choices
from fuser.report.plan import Plan
from fuser.runtime.backend import Backend
from fuser.runtime.gpu import Gpu
from fuser.runtime.interpreter import Interpreter
from fuser.runtime.schedule import Schedule
from fuser.targets import target_of
from fuser.tuning.clock import device_time_us, gpu_clock
from fuser.tuning.replays import Replay, ReplayTuner
from fuser.tuning.tuner import Tuner

# Past these, the least recently used goes. A plan that has lost only its arena compiles nothing.
MOST_PLANS, MOST_ARENAS = 256, 16

# `torch.export` swaps a module's tensors for fakes while it traces, and is not thread-safe.
_compiling = threading.RLock()
_ticks = itertools.count(1)

# A call's signature, and the description of the model's state.
_Key = tuple[Hashable, Hashable]


class Dispatcher(Unwatched):
    """`home` is where a program from a file runs, if none of its arguments is on a GPU."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._snapshot = Snapshot(of_file=source.is_file)
        self._backends: dict[torch.device, Backend] = {}
        self._made: dict[_Key, Specialisation] = {}
        # For the state that tracing left the model in, the state that it found.
        self._traced: dict[Hashable, Hashable] = {}
        self._bound: dict[_Key, Bound] = {}
        # The state last seen, with its plans by signature. Threads read the pair without a lock.
        self._current: tuple[Watch, dict[Hashable, Bound]] | None = None
        self._latest: Bound | None = None
        self.latest_plan: Plan | None = None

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
            key: _Key = (signature, home), self._watched().description
            if key not in self._made:
                key = self._compile(call, tensors, key[0], self._backend(tensors, home))
            bound = self._bind(key)
            self._turn_to(bound)
            self._trim()
            return bound

    def refresh(self) -> None:
        with _exclusively():
            description = self._watched().description
            if self._options.freeze and not self._source.is_file:
                self._release(list(self._bound))
                self._snapshot.clear()
                for key in [key for key in self._made if key[1] == description]:
                    self._bind(key)
                    self._trim()

    def present_plans(self) -> list[tuple[Specialisation, dict[str, Tensor]]]:
        """The plans for the model as it now is, oldest first, with the weights that each reads."""
        with _exclusively():
            watch = self._watched()
            return [
                (made, weights_read(made, watch, self._snapshot))
                for (_, description), made in self._made.items()
                if description == watch.description
            ]

    def _turn_to(self, bound: Bound) -> None:
        previous, self._latest = self._latest, bound
        bound.last_used, self.latest_plan = next(_ticks), bound.made.plan
        if previous and previous is not bound:
            previous.executable.raise_if_flagged()

    def _watched(self) -> Watch:
        if self._current and self._current[0].holds():
            return self._current[0]
        watch = Watch(self._source.model)
        watch.description = self._traced.get(watch.description, watch.description)
        self._current = watch, {}
        # A plan would keep the weights that the model has dropped alive.
        present = set(watch.addresses)
        self._release([k for k, b in self._bound.items() if not present.issuperset(b.addresses)])
        return watch

    def _compile(
        self, call: Call, tensors: Sequence[Tensor], signature: Hashable, backend: Backend
    ) -> _Key:
        before = self._watched()
        capture = self._source.capture(call)
        watch = self._watched()
        if (watch.paths, watch.addresses) == (before.paths, before.addresses):
            # Tracing has run the model's Python, which may keep a log. That is no new state.
            self._traced[watch.description] = before.description
            watch.description = before.description
        key = signature, watch.description
        plan = functools.partial(self._options.schedule, self._source, capture, backend.target)
        frozen = self._options.frozen(self._source, capture)
        tuned = self._source.tuned_schedule(capture, backend)
        made = Specialisation(call, capture, tuned or plan(), backend, watch, frozen)
        if not backend.target.is_gpu:
            _say_once_that_the_cpu_is_for_checking()
        elif not tuned:
            with backend.building():
                self._bound[key] = self._tuned(made, plan, watch, tensors)
        self._made[key] = made
        return key

    def _tuned(
        self,
        made: Specialisation,
        plan: Callable[[Choices], Schedule],
        watch: Watch,
        tensors: Sequence[Tensor],
    ) -> Bound:
        card = torch.cuda.get_device_name(made.backend.device)
        effort, libraries = self._options.tune, self._options.libraries
        tuner = Tuner(made.backend, card, effort, gpu_clock, libraries=libraries)
        made.plan = Plan(tuner.tuned(made.plan.schedule))
        bound = Bound(made, watch, self._snapshot)

        def bind(schedule: Schedule) -> Replay:
            bound.switch_to(schedule)
            return lambda: bound.run(tensors)

        if self._options.tune != "off":
            replays = ReplayTuner(plan, tuner.tuned, bind, device_time_us, card)
            bound.switch_to(replays.best(made.plan.schedule))
        return bound

    def _bind(self, key: _Key) -> Bound:
        assert self._current
        watch = self._current[0]
        made = self._made[key] = self._made.pop(key)
        bound = self._bound.get(key)
        if bound and bound.made is made and bound.addresses == made.addresses(watch):
            bound.adopt(watch)
        else:
            self._release([key] if bound else [])
            with made.backend.building():
                bound = self._bound[key] = Bound(made, watch, self._snapshot)
        self._current[1][key[0]] = bound
        return bound

    def _trim(self) -> None:
        self._release(sorted(self._bound, key=lambda k: -self._bound[k].last_used)[MOST_ARENAS:])
        unbound = [key for key in self._made if key not in self._bound]
        for key in unbound[: max(0, len(self._made) - MOST_PLANS)]:
            del self._made[key]
        states = {description for _, description in self._made}
        self._traced = {after: found for after, found in self._traced.items() if found in states}

    def _release(self, keys: Sequence[_Key]) -> None:
        released = [self._bound.pop(key) for key in keys]
        if self._current and released:
            watch, plans = self._current
            self._current = watch, {key: b for key, b in plans.items() if b not in released}
        if self._latest in released:
            self._latest = None
        for bound in released:
            bound.executable.finish()

    def _backend(self, tensors: Sequence[Tensor], home: torch.device | None) -> Backend:
        places = {f"tensor argument {n}": tensor for n, tensor in enumerate(tensors, 1)}
        if home:
            device = common_device({k: t for k, t in places.items() if not t.is_cpu}) or home
        else:
            watch = self._watched()
            for path, tensor in zip(watch.paths, watch.tensors, strict=True):
                if isinstance(tensor, nn.Parameter):
                    places[".".join(map(str, path))] = tensor
            others = (tensor.device for tensor in watch.tensors if not tensor.is_cpu)
            device = common_device(places) or next(others, torch.device("cpu"))
        if device not in self._backends:
            target = target_of(device)
            self._backends[device] = (Gpu if target.is_gpu else Interpreter)(device, target)
        return self._backends[device]


@contextmanager
def _exclusively() -> Iterator[None]:
    """What is made here outlives the caller's inference mode."""
    with _compiling, torch.inference_mode(False), torch.no_grad():
        yield


@functools.cache
def _say_once_that_the_cpu_is_for_checking() -> None:
    print(
        "fuser: on the CPU, kernels run in Triton's interpreter, which is for checking, not speed.",
        file=sys.stderr,
    )
