"""Verifies each distinct kernel of a schedule, and times its candidates within a budget."""

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import asdict, replace

import torch
import triton
from rich.console import Console
from rich.progress import track

from fuser.errors import FuserError
from fuser.runtime.backend import Backend
from fuser.runtime.cache import Cache
from fuser.runtime.failures import CaptureError, ResourceError, is_out_of_memory
from fuser.runtime.schedule import Generated, Schedule
from fuser.targets.config import Config
from fuser.tuning.clock import Clock
from fuser.tuning.records import DROPPED, Record
from fuser.tuning.search import EFFORTS, Search, time_scale
from fuser.tuning.trial import Trial

_log = logging.getLogger("fuser")

# Rivals for each kernel in the first round. The second has all that still seem promising.
_FIRST_RIVALS = 2

# A search, and the configs to try in one round.
_Task = tuple[Search, list[Config]]


class Tuner:
    """Chooses kernels' configs. Use it inside the backend's `building()`.

    One budget covers every schedule that it is given. Verifying a kernel never waits for budget.
    """

    def __init__(
        self,
        backend: Backend,
        card: str,
        effort: str,
        clock: Clock,
        now: Callable[[], float] = time.monotonic,
        *,
        libraries: bool = True,
    ) -> None:
        self._effort, self._verifies = EFFORTS[effort], effort != "off"
        self._backend, self._card, self._clock, self._now = backend, card, clock, now
        self._cache, self._libraries, self._record = Cache(), libraries, backend.recorder()
        self._deadline = now() + self._effort.seconds
        self._known: dict[Hashable, Search] = {}
        # What later schedules will need, to compile after all that is needed now.
        self._backlog: list[Generated] = []
        # Why the search was cut short, for each kernel that has configs left to time.
        self.unfinished: dict[Hashable, str] = {}

    def tuned(self, schedule: Schedule, upcoming: Iterable[Schedule] = ()) -> Schedule:
        """The schedule in the best configs found, and `provisional` if some are left to time.

        Only if it has work to do, it iterates `upcoming`, and gives idle workers those kernels.
        """
        searches = self._searches(schedule)
        if not self._verifies:
            self._backend.prepare(schedule.kernels)
            return schedule.with_steps({s.step.signature: self._buildable(s) for s in searches})
        self._prepare(search.best for search in searches)  # before the rivals are rendered
        for most_rivals in _FIRST_RIVALS, None:
            if tasks := self._tasks(searches, most_rivals):
                steps = [*(search.best for search in searches), *self._candidates(tasks)]
                self._prepare(steps)
                for later in upcoming if most_rivals else ():
                    self._look_ahead(later, searches)
                    self._prepare(steps)
                self._round(tasks, is_last=most_rivals is None)
        chosen = schedule.with_steps({search.step.signature: search.best for search in searches})
        self._prepare(search.best for search in searches)
        return replace(chosen, provisional=not all(search.is_done for search in searches))

    def verified(self, step: Generated) -> Generated:
        """The step or, if it is wrong, the next config that is right. Nothing is timed."""
        search = self._search(step)
        if search.record.best is None:
            self._measure(search, [])
            self._save(search)
        return search.best

    def _searches(self, schedule: Schedule, busy: Container[Search] = ()) -> list[Search]:
        """The longest first. Schedules share them, so one that is `busy` is left out."""
        uses, searches = Counter(step.signature for step in schedule.generated), {}
        for signature, step in schedule.distinct.items():
            if signature not in self._known:
                self._known[signature] = self._search(step)
            searches[self._known[signature]] = uses[signature]
        call_us = sum(count * search.estimate for search, count in searches.items())
        free = [search for search in searches if search not in busy]
        for search in free:
            search.aim(searches[search], call_us)
        return sorted(free, key=lambda search: -search.uses * search.estimate)

    def _search(self, step: Generated) -> Search:
        search = Search(step, self._backend.target, self._effort, libraries=self._libraries)
        if self._verifies:
            self._load(search)
        return search

    def _tasks(self, searches: list[Search], most_rivals: int | None) -> list[_Task]:
        scale = time_scale(searches)
        return [(s, s.untimed(scale, most_rivals)) for s in searches if not s.is_done]

    def _candidates(self, tasks: list[_Task]) -> list[Generated]:
        return [s.rendered(c) for s, configs in tasks for c in configs if self._has_time]

    def _look_ahead(self, schedule: Schedule, busy: list[Search]) -> None:
        searches = self._searches(schedule, busy)
        self._backlog += [search.best for search in searches]
        self._backlog += self._candidates(self._tasks(searches, _FIRST_RIVALS))

    def _prepare(self, steps: Iterable[Generated]) -> None:
        queue = (*steps, *self._backlog) if self._has_time else steps
        self._backend.prepare(kernel for step in queue for kernel in step.kernels)

    def _round(self, tasks: list[_Task], *, is_last: bool) -> None:
        for search, configs in self._locked(_with_progress(tasks)):
            if not search.is_done and self._measure(search, configs) and is_last:
                search.record.resolution = search.resolution
                self.unfinished.pop(search.step.signature, None)

    def _locked(self, tasks: Iterable[_Task]) -> Iterator[_Task]:
        """Each task, with its record locked and up to date. The record is saved afterwards.

        Processes share the tasks out: each comes back last to those that another holds.
        """
        held: list[_Task] = []
        # No task outlasts a budget by much, unless its process has been suspended.
        for queue, timeout in (tasks, 0), (held, 2 * self._effort.seconds):
            for search, configs in queue:
                began = self._now()
                with self._cache.locked(self._key(search), timeout) as granted:
                    self._deadline += self._now() - began  # waiting spends none of the budget
                    if not granted and queue is not held:
                        held.append((search, configs))
                        continue
                    self._load(search)
                    yield search, configs
                    if granted:
                        self._save(search)

    def _key(self, search: Search) -> object:
        """The untuned source identifies the kernel, and changes when its templates do."""
        step = search.step
        versions = [triton.__version__] + [torch.__version__] * bool(search.offers)
        kernels = [kernel.key for kernel in step.kernels]
        return "measurements", asdict(step.config), kernels, step.signature, self._card, versions

    def _load(self, search: Search) -> None:
        if fields := self._cache.get(self._key(search)):
            record = Record.from_json(fields)
            if record.best and _keys(search.rendered(record.best)) == record.kernels:
                search.record = record

    def _save(self, search: Search) -> None:
        search.record.kernels = _keys(search.best)
        self._cache.put(self._key(search), search.record.to_json())

    @property
    def _has_time(self) -> bool:
        return self._now() < self._deadline

    def _measure(self, search: Search, configs: list[Config]) -> bool:
        """Leaves one config verified, and then times these. Returns whether it timed them all."""
        trial = functools.cache(lambda: Trial(search.step.bundle, self._backend, self._record))
        try:
            self._verify_one(search, trial)
            for config in configs:
                if search.record.times.get(config) is None:
                    if not self._has_time:
                        return self._stop(search, f"its {self._effort.seconds:g} s were spent")
                    self._run(search, config, trial(), timed=True)
        except Exception as error:
            if not (is_out_of_memory(error) or isinstance(error, CaptureError)):
                raise
            if search.record.best:
                return self._stop(
                    search, "memory ran out" if is_out_of_memory(error) else str(error)
                )
            raise ResourceError(
                f"there is not enough memory to verify {search.name}: {error}",
                remedy='Free some memory, or use a smaller batch. tune="off" skips verifying.',
            ) from error
        return True

    def _stop(self, search: Search, cause: str) -> bool:
        self.unfinished[search.step.signature] = cause
        return False

    def _verify_one(self, search: Search, trial: Callable[[], Trial]) -> None:
        if search.record.best:
            return
        faults = []
        for config in search.safe_configs():
            if (fault := self._run(search, config, trial(), timed=False)) is None:
                return
            faults.append(fault)
        raise FuserError(
            f"no config of {search.name} both builds and agrees with the reference: {faults[0]}",
            place=search.step.bundle[0].nodes[-1].origin.place,
            remedy='Please report this, with the model. tune="off" skips the comparison.',
        )

    def _run(self, search: Search, config: Config, trial: Trial, *, timed: bool) -> str | None:
        """Verifies one config, times it if asked, and records that. Returns its fault, if any."""
        candidate, times = search.rendered(config), search.record.times
        try:
            trial.verify(candidate)
            times[config] = None
            if timed:
                times[config] = self._clock(candidate, trial.benchmark(candidate))
        except Exception as error:  # whatever stops one candidate, the others may be sound
            is_spoilt = isinstance(error, CaptureError) and not config.library
            if is_spoilt or isinstance(error, ResourceError) or is_out_of_memory(error):
                raise
            self._require_working_device(search, config)
            times[config] = DROPPED
            fault = error.cause if isinstance(error, FuserError) else str(error)
            if config.library:  # it is ordinary for one to decline a shape or a card
                _log.info("dropped %s: %s", config.template, fault)
            else:
                _log.warning("dropped %s (%s): %s", search.name, config, fault)
            return fault
        return None

    def _require_working_device(self, search: Search, config: Config) -> None:
        """After an illegal access every launch fails, and the other candidates are not to blame."""
        try:
            torch.zeros(1, device=self._backend.device).item()
        except RuntimeError as error:
            raise ResourceError(
                f"the GPU failed while running {search.name} ({config}): {error}",
                remedy='Restart the process, and please report this. tune="off" runs no trials.',
            ) from error

    def _buildable(self, search: Search) -> Generated:
        """The step itself or, if it does not fit the card after all, the next config that does."""
        errors = []
        for candidate in map(search.rendered, search.safe_configs()):
            try:
                for kernel in candidate.kernels:
                    self._backend.launch(kernel, ())
                return candidate
            except ResourceError:
                raise
            except FuserError as error:
                errors.append(error)
        raise errors[0]


def _keys(step: Generated) -> list[str]:
    return [kernel.key for kernel in step.kernels]


def _with_progress(tasks: list[_Task]) -> Iterable[_Task]:
    console = Console(stderr=True)
    quiet = not (console.is_terminal and any(configs for _, configs in tasks))
    return track(tasks, "Tuning", console=console, transient=True, disable=quiet)
