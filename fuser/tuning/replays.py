"""Decides by whole replays what no single kernel can show: close calls in fusion, and overlap."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import triton
from torch import Tensor

from fuser.errors import FuserError
from fuser.fusion.choices import USUAL, Choices
from fuser.runtime.binding import memory_of
from fuser.runtime.cache import Cache
from fuser.runtime.schedule import Schedule

# One call, on the caller's own arguments. It changes nothing outside its arena.
Replay = Callable[[], Sequence[Tensor]]

_REPLAYS = 20
# Below this much work for each launch, a plan is bound by its launches, and all close calls
# matter. Above it, only those that save a trip through memory do.
_LATENCY_BOUND_FLOPS = 1 << 30
_SAVING_TRAFFIC = {"own_queries"}
# Another plan must win by more than the noise.
_MARGIN = 0.98
# Seconds to wait for another process's search: that process may have been suspended.
_PATIENCE = 300


@dataclass(frozen=True)
class ReplayTuner:
    """`plan` makes an untuned schedule, `tune` chooses its configs, and `bind` gives it memory."""

    plan: Callable[[Choices], Schedule]
    tune: Callable[[Schedule], Schedule]
    bind: Callable[[Schedule], Replay]
    clock: Callable[[Replay], float]
    card: str

    def best(self, usual: Schedule) -> Schedule:
        """`usual` is the tuned plan for the usual choices.

        A plan with fallbacks is left as it is, as replaying it might use up random numbers.
        """
        if len(usual.generated) != len(usual.steps) or len(_launches(usual)) < 2:
            return usual
        cache, key = Cache(), ("replays", _launches(usual), self.card, triton.__version__)
        if schedule := self._recorded(usual, cache.get(key)):
            return schedule
        with cache.claimed(key, _PATIENCE):  # another process may be at the same search
            if schedule := self._recorded(usual, cache.get(key)):
                return schedule
            try:
                choices, schedule = self._search(usual)
            except FuserError:  # an index is out of range, as the call will say
                return usual
            found = {"launches": _launches(schedule), "overlapped": schedule.overlapped}
            cache.put(key, found | {"choices": asdict(choices)})
        return schedule

    def _recorded(self, usual: Schedule, record: dict[str, Any] | None) -> Schedule | None:
        if not record:
            return None
        choices = Choices(**record["choices"])
        schedule = usual if choices == USUAL else self.tune(self.plan(choices))
        is_proved = _launches(schedule) == record["launches"]  # for these very kernels
        return replace(schedule, overlapped=record["overlapped"]) if is_proved else None

    def overlapped_if_proved(self, schedule: Schedule) -> Schedule:
        if len(schedule.generated) == len(schedule.steps):
            with contextlib.suppress(FuserError):  # an index is out of range, as the call will say
                return self._timed(schedule)[1]
        return schedule

    def _search(self, usual: Schedule) -> tuple[Choices, Schedule]:
        choices, (time, best) = USUAL, self._timed(usual)
        flops = sum(group.flops for step in usual.steps for group in step.bundle)
        latency_bound = flops <= _LATENCY_BOUND_FLOPS * len(_launches(usual))
        for name, usually in asdict(USUAL).items():
            if latency_bound or name in _SAVING_TRAFFIC:
                other = replace(choices, **{name: not usually})
                if _signatures(schedule := self.plan(other)) != _signatures(best):
                    its_time, schedule = self._timed_if_tunable(schedule)
                    if its_time < _MARGIN * time:
                        choices, time, best = other, its_time, schedule
        return choices, best

    def _timed_if_tunable(self, schedule: Schedule) -> tuple[float, Schedule]:
        try:
            schedule = self.tune(schedule)
        except FuserError as error:
            logging.getLogger("fuser").warning("dropped a plan: %s", error.cause)
            return torch.inf, schedule
        return self._timed(schedule)

    def _timed(self, schedule: Schedule) -> tuple[float, Schedule]:
        """Launches overlap only if every replay then gives the same bits as without, and sooner."""
        replay = self.bind(schedule)
        expected, time = replay(), self.clock(replay)
        if schedule.target.can_overlap:
            try:
                replay = self.bind(overlapped := replace(schedule, overlapped=True))
                if not all(_same(replay(), expected) for _ in range(_REPLAYS)):
                    raise RuntimeError("replays differ")
                if (its_time := self.clock(replay)) < time:
                    return its_time, overlapped
            except RuntimeError as error:  # an old driver cannot record such launches in a graph
                logging.getLogger("fuser").warning("launches will not overlap: %s", error)
        return time, schedule


def _launches(schedule: Schedule) -> list[str]:
    return [
        name
        for step in schedule.generated
        for name in [step.config.template] * step.config.library + [k.key for k in step.kernels]
    ]


def _signatures(schedule: Schedule) -> list[object]:
    return [step.signature for step in schedule.generated]


def _same(a: Sequence[Tensor], b: Sequence[Tensor]) -> bool:
    bits = ([memory_of(tensor).view(torch.uint8) for tensor in side] for side in (a, b))
    return all(map(torch.equal, *bits))
