"""Times whole replays, to decide what no single kernel can show: fusion choices, and overlap."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import triton
from torch import Tensor

from fuser.errors import FuserError
from fuser.fusion.choices import USUAL, Choices
from fuser.runtime.cache import Cache
from fuser.runtime.comparison import checksum
from fuser.runtime.failures import ResourceError, is_out_of_memory
from fuser.runtime.schedule import Schedule

# One call, on the caller's own arguments. It changes nothing outside its arena.
Replay = Callable[[], Sequence[Tensor]]

_log = logging.getLogger("fuser")

_REPLAYS = 20
# Below this much work for each launch, a plan is bound by its launches, and all choices matter.
# Above it, only those that save a trip through memory do.
_LATENCY_BOUND_FLOPS = 1 << 30
_SAVING_TRAFFIC = {"own_queries"}
# Another plan must win by more than the noise.
_MARGIN = 0.98
# Seconds to wait for another process's search: that process may have been suspended.
_LOCK_TIMEOUT = 300


@dataclass(frozen=True)
class ReplayTuner:
    """Chooses among whole plans, by the time of a call on the caller's arguments.

    `plan` makes an untuned schedule, `tune` chooses its configs, and `bind` gives it memory. A plan
    with fallbacks is left as it is, since replaying it might use up random numbers.
    """

    plan: Callable[[Choices], Schedule]
    tune: Callable[[Schedule], Schedule]
    bind: Callable[[Schedule], Replay]
    clock: Callable[[Replay], float]
    card: str

    def best(self, usual: Schedule) -> Schedule:
        """`usual` is the tuned plan for the usual choices. Only a finished search is recorded."""
        if not _is_worth_a_search(usual):
            return usual
        cache, key = Cache(), ("plans", _launches(usual), self.card, triton.__version__)
        if schedule := self._recorded(usual, cache.get(key)):
            return schedule
        with cache.locked(key, _LOCK_TIMEOUT):  # another process may be at the same search
            if schedule := self._recorded(usual, cache.get(key)):
                return schedule
            if (schedule := self._search(usual)) is None:
                return usual
            if not schedule.provisional:
                found = {"launches": _launches(schedule), "overlapped": schedule.overlapped}
                cache.put(key, found | {"choices": asdict(schedule.choices)})
        return schedule

    def alternatives(self, usual: Schedule) -> Iterator[Schedule]:
        """The untuned plans that `best` will try, if none of them wins."""
        if _is_worth_a_search(usual):
            yield from (self.plan(_flipped(USUAL, name)) for name in _open_choices(usual))

    def overlapped_if_faster(self, schedule: Schedule) -> Schedule:
        """For a schedule whose choices are already made."""
        timed = self._timed(schedule) if _can_replay(schedule) else None
        return timed[1] if timed else schedule

    def _recorded(self, usual: Schedule, record: dict[str, Any] | None) -> Schedule | None:
        if not record:
            return None
        choices = Choices(**record["choices"])
        schedule = usual if choices == USUAL else self.tune(self.plan(choices))
        is_proved = _launches(schedule) == record["launches"]  # for these very kernels
        return replace(schedule, overlapped=record["overlapped"]) if is_proved else None

    def _search(self, usual: Schedule) -> Schedule | None:
        """Flips each choice in turn, and keeps what wins. None if the call itself fails."""
        if (timed := self._timed(usual)) is None:
            return None
        time, best = timed
        for name in _open_choices(usual):
            if best.provisional:
                break
            other = self.plan(_flipped(best.choices, name))
            if _signatures(other) != _signatures(best):
                its_time, other = self._tuned_and_timed(other)
                if its_time < _MARGIN * time:
                    time, best = its_time, other
                elif other.provisional:
                    best = replace(best, provisional=True)
        return best

    def _tuned_and_timed(self, schedule: Schedule) -> tuple[float, Schedule]:
        try:
            schedule = self.tune(schedule)
        except FuserError as error:
            if is_out_of_memory(error):
                return torch.inf, replace(schedule, provisional=True)
            if isinstance(error, ResourceError):
                raise
            _log.warning("dropped a plan: %s", error.cause)
            return torch.inf, schedule
        return self._timed(schedule) or (torch.inf, schedule)

    def _timed(self, schedule: Schedule) -> tuple[float, Schedule] | None:
        """Launches overlap only if every replay then gives the same bits as without, and sooner."""
        time = torch.inf
        try:
            replay = self.bind(schedule)
            expected, time = _checksums(replay()), self.clock(replay)
            if schedule.target.can_overlap:
                replay = self.bind(overlapped := replace(schedule, overlapped=True))
                if any(_checksums(replay()) != expected for _ in range(_REPLAYS)):
                    _log.warning("launches will not overlap: replays differ")
                elif (its_time := self.clock(replay)) < time:
                    return its_time, overlapped
        except (FuserError, RuntimeError) as error:
            if is_out_of_memory(error):
                return time, replace(schedule, provisional=True)
            if isinstance(error, RuntimeError) and time < torch.inf:  # as under an old driver
                _log.warning("launches will not overlap: %s", error)
            elif isinstance(error, ResourceError | RuntimeError):
                raise
            else:
                return None  # an index is out of range, as the call will say
        return time, schedule


def _open_choices(usual: Schedule) -> list[str]:
    flops = sum(group.flops for step in usual.steps for group in step.bundle)
    latency_bound = flops <= _LATENCY_BOUND_FLOPS * len(usual.steps)
    return [name for name in asdict(USUAL) if latency_bound or name in _SAVING_TRAFFIC]


def _flipped(choices: Choices, name: str) -> Choices:
    return replace(choices, **{name: not getattr(choices, name)})


def _is_worth_a_search(usual: Schedule) -> bool:
    return _can_replay(usual) and len(_launches(usual)) > 1


def _can_replay(schedule: Schedule) -> bool:
    return len(schedule.generated) == len(schedule.steps)


def _launches(schedule: Schedule) -> list[str]:
    return [
        name
        for step in schedule.generated
        for name in [step.config.template] * step.config.library + [k.key for k in step.kernels]
    ]


def _signatures(schedule: Schedule) -> list[object]:
    return [step.signature for step in schedule.generated]


def _checksums(results: Sequence[Tensor]) -> list[int]:
    return [int(checksum(result)) for result in results]
