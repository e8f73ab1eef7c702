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
from fuser.api.catalogue import Catalogue, Key
from fuser.api.description import Unwatched
from fuser.api.options import Options
from fuser.api.resizer import Resizer, without_sizes
from fuser.api.signature import call_signature
from fuser.api.snapshot import Snapshot
from fuser.api.sources import Call, Source, common_device
from fuser.api.specialisation import Specialisation
from fuser.api.watch import Watch
from fuser.errors import FuserError
from fuser.frontends.capture import Capture
from fuser.fusion.choices import Choices
from fuser.ir.printer import format_graph
from fuser.report.plan import Plan
from fuser.runtime.backend import Backend
from fuser.runtime.gpu import Gpu
from fuser.runtime.interpreter import Interpreter
from fuser.runtime.schedule import Schedule
from fuser.runtime.workspace import Workspace
from fuser.targets import target_of
from fuser.tuning.clock import device_time_us, gpu_clock
from fuser.tuning.replays import Replay, ReplayTuner
from fuser.tuning.tuner import Tuner

# Past this, the least recently used plan loses its recorded graph and its hold on the weights.
MOST_BOUND = 32
_MOST_CAPTURES = 5

# Plans are made one at a time: tuning needs the device to itself.
_compiling = threading.RLock()
_ticks = itertools.count(1)


class Dispatcher(Unwatched):
    """`home` is where a program from a file runs, if none of its arguments is on a GPU."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._snapshot = Snapshot(of_file=source.is_file)
        self._catalogue = Catalogue()
        self._devices: dict[torch.device, tuple[Backend, Workspace]] = {}
        # For the state that tracing left the model in, the state that it found.
        self._traced: dict[Hashable, Hashable] = {}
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
            key: Key = (signature, home), self._watched().description
            made = self._catalogue.plan(key) or (key in self._bound and self._bound[key].made)
            if not made:
                key, made = self._made(call, key[0], self._backend(tensors, home))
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
        if self._current and self._current[0].holds():
            return self._current[0]
        watch = Watch(self._source.model)
        watch.description = self._traced.get(watch.description, watch.description)
        self._current = watch, {}
        # A plan would keep the weights that the model has dropped alive.
        present = set(watch.addresses)
        self._release([k for k, b in self._bound.items() if not present.issuperset(b.addresses)])
        return watch

    def _made(
        self, call: Call, signature: Hashable, backend: Backend
    ) -> tuple[Key, Specialisation]:
        _require_no_capture(backend)
        source, options = self._source, self._options
        source.move_to(backend.device)
        kind = without_sizes(call), backend.device
        watch, resizer, capture = self._captured(call, kind)
        key, frozen = (signature, watch.description), options.frozen(source, capture)
        plan = functools.partial(options.schedule, source, capture, backend.target)
        with backend.building():
            saved = source.tuned_schedule(capture, backend)
            schedule = resizer.schedule(source, options, call, capture, watch) if resizer else saved
            made = Specialisation(call, capture, schedule or plan(), backend, watch, frozen)
            if not backend.target.is_gpu:
                _say_once_that_the_cpu_is_for_checking()
            elif not saved:
                self._bound[key] = self._tuned(call, made, plan, watch, resizer)
        if resizer:
            self._catalogue.add_resized(key, made)
        else:
            resizable = options.dynamic and source.is_resizable
            self._catalogue.add_compiled(
                key, made, (kind, watch.description) if resizable else None
            )
        return key, made

    def _captured(self, call: Call, kind: Hashable) -> tuple[Watch, Resizer | None, Capture]:
        """It starts again if the model changes meanwhile, as another thread may make it."""
        source = self._source
        previous: tuple[Capture, Watch] | None = None
        for _ in range(_MOST_CAPTURES):
            before = self._watched()
            resizer = self._catalogue.resizer((kind, before.description))
            if resizer and not resizer.resizes(call):
                resizer = None
            capture = resizer.capture(source, call, before) if resizer else source.capture(call)
            if before.holds():
                return before, resizer, capture
            if previous and _same(capture, previous[0]):
                watch, found = self._watched(), previous[1]
                if (watch.paths, watch.addresses) == (found.paths, found.addresses):
                    # Tracing has run the model's Python, which keeps a log. That is no new state.
                    self._traced[watch.description] = found.description
                    watch.description = found.description
                return watch, resizer, capture
            previous = capture, before
            if resizer:
                resizer.forget_traces()
        raise FuserError(
            "what the model computes changes each time that it is traced",
            remedy="Keep a count of its calls in a buffer. If another thread keeps changing the "
            "model, let a first call finish before it does.",
        )

    def _tuned(
        self,
        call: Call,
        made: Specialisation,
        plan: Callable[[Choices], Schedule],
        watch: Watch,
        resizer: Resizer | None,
    ) -> Bound:
        """A resized plan has its configs already. Only its overlap is proved again."""
        card, tensors = torch.cuda.get_device_name(made.backend.device), call_signature(*call)[0]
        effort, libraries = "off" if resizer else self._options.tune, self._options.libraries
        tuner = Tuner(made.backend, card, effort, gpu_clock, libraries=libraries)
        made.plan = Plan(tuner.tuned(made.plan.schedule))
        bound = self._new_bound(made, watch)

        def bind(schedule: Schedule) -> Replay:
            bound.switch_to(schedule)
            return lambda: bound.run(tensors)

        replays = ReplayTuner(plan, tuner.tuned, bind, device_time_us, card)
        if effort != "off":
            bound.switch_to(replays.best(made.plan.schedule))
        elif resizer and resizer.first.plan.schedule.overlapped:
            bound.switch_to(replays.overlapped_if_proved(made.plan.schedule))
        return bound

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
        return Bound(made, watch, self._snapshot, self._devices[made.backend.device][1])

    def _trim(self) -> None:
        self._release(sorted(self._bound, key=lambda k: -self._bound[k].last_used)[MOST_BOUND:])
        states = {description for _, description in (*self._catalogue.plans, *self._bound)}
        self._traced = {after: found for after, found in self._traced.items() if found in states}

    def _release(self, keys: Sequence[Key]) -> None:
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
        if device not in self._devices:
            target = target_of(device)
            backend = (Gpu if target.is_gpu else Interpreter)(device, target)
            self._devices[device] = backend, Workspace(device)
        return self._devices[device][0]


def _same(a: Capture, b: Capture) -> bool:
    weights = [list(map(id, each.weights.values())) for each in (a, b)]
    return format_graph(a.graph) == format_graph(b.graph) and weights[0] == weights[1]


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


@functools.cache
def _say_once_that_the_cpu_is_for_checking() -> None:
    print(
        "fuser: on the CPU, kernels run in Triton's interpreter, which is for checking, not speed.",
        file=sys.stderr,
    )
