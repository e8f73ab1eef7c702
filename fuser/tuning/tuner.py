"""Measures the cost model's first few configs for each distinct kernel, within a time budget."""

import itertools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import asdict, dataclass

import torch
import triton
from rich.console import Console
from rich.progress import track

from fuser.codegen.configs import estimate_us, needs_measuring, ranked_configs
from fuser.errors import FuserError
from fuser.fusion.large_tiles import specialised_configs
from fuser.runtime.backend import Backend
from fuser.runtime.cache import Cache
from fuser.runtime.libraries.offers import library_configs
from fuser.runtime.schedule import Generated, Schedule
from fuser.targets.config import Config
from fuser.tuning.clock import Clock
from fuser.tuning.trial import Trial

_log = logging.getLogger("fuser")


@dataclass(frozen=True)
class Effort:
    """Candidates for a kernel that multiplies, and for one that does not; and seconds in all."""

    for_products: int
    for_others: int
    seconds: float
    # They have never run on a GPU, and one that hung or strayed would end the user's process.
    tries_specialised: bool = False


EFFORTS = {
    "off": Effort(1, 1, 0),
    "quick": Effort(8, 4, 60),
    "full": Effort(48, 16, 1800, tries_specialised=True),
}

# A kernel that moves less than this takes as long as its launch, whatever its config.
_NEGLIGIBLE_BYTES = 64 << 10
_MOST_TILES = 16
# How far down the ranking to look for a config that builds.
_MOST_RETRIES = 8

# A step, and its candidates.
_Contest = tuple[Generated, list[Generated]]


class Tuner:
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
        """One budget covers every schedule that this tuner is given."""
        self._effort, self._seconds_left = effort, EFFORTS[effort].seconds
        self._backend, self._card, self._clock, self._now = backend, card, clock, now
        self._cache, self._libraries = Cache(), libraries

    def tuned(self, schedule: Schedule) -> Schedule:
        """Call it inside the backend's `building()`. The longest kernels are measured first."""
        self._deadline = self._now() + self._seconds_left
        try:
            return self._tuned(schedule)
        finally:
            self._seconds_left = self._deadline - self._now()

    def passes(self, step: Generated) -> bool:
        """Verifies a step without timing it. One that cannot be tried passes."""
        try:
            if trial := self._trial(step):
                trial.verify(step)
        except FuserError as error:
            _log.warning("dropped %s (%s): %s", step.kernels[0].name, step.config, error)
            return False
        except torch.OutOfMemoryError as error:  # the call itself needs less than its trial
            _log.info("%s is left untried: %s", step.kernels[0].name, error)
        return True

    def _tuned(self, schedule: Schedule) -> Schedule:
        target = schedule.target
        uses = Counter(step.signature for step in schedule.generated)
        steps = sorted(
            schedule.distinct.values(),
            key=lambda step: -uses[step.signature] * estimate_us(step.bundle, step.config, target),
        )
        chosen = {step.signature: config for step in steps if (config := self._recorded(step))}
        needed = schedule.configured(chosen).kernels
        self._backend.prepare(needed)  # the workers get on while the candidates are rendered
        unrecorded = (step for step in steps if step.signature not in chosen)
        contests = [
            (step, found) for step in unrecorded if len(found := self._candidates(step)) > 1
        ]
        entrants = [k for _, candidates in contests for each in candidates for k in each.kernels]
        self._backend.prepare([*needed, *entrants])
        console = Console(stderr=True)
        quiet = not (contests and console.is_terminal)
        winners = self._winners(contests)
        chosen.update(
            track(winners, "Tuning", len(contests), console=console, transient=True, disable=quiet)
        )
        self._backend.prepare(schedule.configured(chosen).kernels)
        for step in schedule.configured(chosen).distinct.values():
            chosen[step.signature] = self._buildable(step).config
        return schedule.configured(chosen)

    def _winners(self, contests: list[_Contest]) -> Iterator[tuple[Hashable, Config]]:
        """Processes share the contests out: each comes back last to those that another holds."""
        queue = [(contest, 0.0) for contest in contests]
        for (step, candidates), patience in queue:
            key, began = self._key(step, self._effort), self._now()
            with self._cache.claimed(key, patience) as granted:
                self._deadline += self._now() - began  # waiting spends none of the budget
                if not (granted or patience):
                    queue.append(((step, candidates), self._patience))
                    continue
                if (config := self._recorded(step)) is None:
                    has_time = self._now() < self._deadline
                    config = (self._contest(step, candidates) if has_time else step).config
                    if granted:
                        self._cache.put(key, asdict(config))
            yield step.signature, config

    @property
    def _patience(self) -> float:
        """No contest outlasts a budget by much, unless its process has been suspended."""
        return 2 * EFFORTS[self._effort].seconds

    def _key(self, step: Generated, effort: str) -> object:
        """The untuned source stands for the kernel, and changes when its templates do."""
        kernels = [kernel.key for kernel in step.kernels]
        versions = triton.__version__, torch.__version__ if self._offers(step) else None
        return "tuning", effort, asdict(step.config), kernels, step.signature, self._card, versions

    def _offers(self, step: Generated) -> list[Config]:
        return library_configs(step.bundle, self._backend.target) if self._libraries else []

    def _recorded(self, step: Generated) -> Config | None:
        """A wider search's result serves a narrower one too."""
        for recorded in {"off": [], "quick": ["full", "quick"], "full": ["full"]}[self._effort]:
            if fields := self._cache.get(self._key(step, recorded)):
                return Config(**fields)
        return None

    def _candidates(self, step: Generated) -> list[Generated]:
        effort, multiplies = EFFORTS[self._effort], any(group.flops for group in step.bundle)
        count = effort.for_products if multiplies else effort.for_others
        if count == 1 or (not multiplies and sum(g.bytes for g in step.bundle) < _NEGLIGIBLE_BYTES):
            return []
        configs = _varied([step.config, *ranked_configs(step.bundle, self._backend.target)], count)
        configs[1:1] = self._offers(step)  # early, as the budget may run out
        if effort.tries_specialised:
            configs += specialised_configs(step.bundle, self._backend.target)
        return [Generated.of(step.bundle, config, self._backend.target) for config in configs]

    def _contest(self, step: Generated, candidates: list[Generated]) -> Generated:
        """The fastest of the candidates that are right."""
        if (trial := self._trial(step)) is None:
            return step
        times: dict[Generated, float] = {}
        for candidate in candidates:
            if times and self._now() >= self._deadline:
                break
            try:
                trial.verify(candidate)
                times[candidate] = self._clock(candidate, trial.repetitions(candidate))
            except Exception as error:  # whatever stops one candidate, the others may be sound
                if candidate.config.library:  # it is ordinary for one to decline a shape or a card
                    _log.info("dropped %s: %s", candidate.config.template, error)
                else:
                    name = candidate.kernels[0].name
                    _log.warning("dropped %s (%s): %s", name, candidate.config, error)
        if not times:
            raise FuserError(
                f"no config of {step.kernels[0].name} both builds and agrees with the reference",
                place=step.bundle[0].nodes[-1].origin.place,
                remedy="Please report this, with the model. If its ops magnify rounding errors, "
                'tune="off" skips the comparison.',
            )
        return min(times, key=times.__getitem__)

    def _trial(self, step: Generated) -> Trial | None:
        try:
            return Trial(step.bundle, self._backend)
        except (FuserError, torch.OutOfMemoryError) as error:
            _log.info("%s is left untried: %s", step.kernels[0].name, error)
            return None

    def _buildable(self, step: Generated) -> Generated:
        """The step itself or, if it does not fit the card after all, the next config that does."""
        errors = []
        for candidate in self._alternatives(step):
            try:
                for kernel in candidate.kernels:
                    self._backend.launch(kernel, ())
                return candidate
            except FuserError as error:
                errors.append(error)
        raise errors[0]

    def _alternatives(self, step: Generated) -> Iterator[Generated]:
        yield step
        configs = ranked_configs(step.bundle, self._backend.target)
        for config in _varied([c for c in configs if not needs_measuring(c)], _MOST_RETRIES):
            yield Generated.of(step.bundle, config, self._backend.target)


def _varied(ranked: list[Config], count: int) -> list[Config]:
    """The best few tiles, taking turns: otherwise one tile's near twins would fill the list."""
    twins: defaultdict[Config, list[Config]] = defaultdict(list)
    for config in dict.fromkeys(ranked):
        tile = Config(
            config.template,
            config.block_m,
            config.block_n,
            0,
            config.warps,
            1,
            min(config.split, 2),
        )
        twins[tile].append(config)
    tiles = list(twins.values())[: min(_MOST_TILES, count - count // 4)]
    turns = itertools.chain.from_iterable(itertools.zip_longest(*tiles))
    return [config for config in turns if config][:count]
