"""Which of a kernel's configs are worth compiling and timing."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fuser.codegen.configs import estimate_us, needs_measuring, ranked_configs
from fuser.fusion.large_tiles import specialised_configs
from fuser.runtime.libraries.offers import library_configs
from fuser.runtime.schedule import Generated
from fuser.targets import Target
from fuser.targets.config import Config
from fuser.tuning.records import Record


@dataclass(frozen=True)
class Effort:
    """How widely to search, for one value of `tune`."""

    # The most candidates for a kernel that multiplies, and for one that does not.
    for_products: int
    for_others: int
    seconds: float
    # A candidate is tried only if it might save this share of a call.
    least_gain: float = 0
    # A specialised kernel that hung, or read an illegal address, would end the user's process.
    tries_specialised: bool = False


EFFORTS = {
    "off": Effort(1, 1, 0),
    "quick": Effort(8, 4, 60, least_gain=0.01),
    "full": Effort(48, 16, 1800, tries_specialised=True),
}

# A gain of this much is always worth a trial: a long call has many kernels with a small share each.
_LARGE_GAIN_US = 10
# How much faster than estimated a config's work may be, relative to one whose time is known.
_DOUBT = 1.5
# A kernel that moves less than this takes as long as its launch, whatever its config.
_NEGLIGIBLE_BYTES = 64 << 10
_MOST_TILES = 16
# How far down the ranking to look for a config that builds and is right.
_MOST_FALLBACKS = 8


class Search:
    """The state of tuning one distinct step, which a call runs `uses` times."""

    def __init__(self, step: Generated, target: Target, effort: Effort, *, libraries: bool) -> None:
        self.step, self.uses, self._target, self._effort = step, 1, target, effort
        self.offers = library_configs(step.bundle, target) if libraries else []
        self.estimate = estimate_us(step.bundle, step.config, target)
        self._multiplies = any(group.flops for group in step.bundle)
        self.record = Record()
        # The least gain in one launch that is worth a trial, in the cost model's microseconds.
        self.resolution = math.inf
        self._rendered = {step.config: step}

    @property
    def name(self) -> str:
        return self.step.kernels[0].name

    def aim(self, uses: int, call_us: float) -> None:
        """Sets the resolution, for a call that is estimated to take so long."""
        self.uses = uses
        self.resolution = min(self._effort.least_gain * call_us, _LARGE_GAIN_US) / self.uses

    @property
    def is_done(self) -> bool:
        """A finished search serves every model in which the kernel matters about as much."""
        return self.record.best is not None and self.record.resolution <= 2 * self.resolution

    def rendered(self, config: Config) -> Generated:
        if config not in self._rendered:
            self._rendered[config] = Generated.of(self.step.bundle, config, self._target)
        return self._rendered[config]

    @property
    def best(self) -> Generated:
        return self.rendered(self.record.best or self.step.config)

    def untimed(self, scale: float, most_rivals: int | None) -> list[Config]:
        """What to time next, the default first. `scale` is the ratio of time taken to estimated."""
        default, times = self.step.config, self.record.times
        rivals = [c for c in self.rivals if times.get(c) is None and self._might_win(c, scale)]
        # The default is timed even if no rival seems promising, in case it is slower than thought.
        return [default] * bool(self.rivals and times.get(default) is None) + rivals[:most_rivals]

    @cached_property
    def rivals(self) -> dict[Config, float]:
        """The candidates besides the default, in the order to try them, with their estimates."""
        bundle, effort = self.step.bundle, self._effort
        multiplies = self._multiplies
        count = effort.for_products if multiplies else effort.for_others
        if count == 1 or (not multiplies and sum(g.bytes for g in bundle) < _NEGLIGIBLE_BYTES):
            return {}
        configs = _varied([self.step.config, *ranked_configs(bundle, self._target)], count)
        estimates = {config: estimate_us(bundle, config, self._target) for config in configs}
        # The cost model knows nothing of these, so they count as equal to its best.
        best = min(estimates.values())
        specialised = specialised_configs(bundle, self._target) if effort.tries_specialised else []
        del estimates[self.step.config]
        return dict.fromkeys(self.offers, best) | estimates | dict.fromkeys(specialised, best)

    def safe_configs(self) -> Iterator[Config]:
        """The default, and then the configs to fall back on if it does not build or is wrong."""
        yield self.step.config
        ranked = ranked_configs(self.step.bundle, self._target)
        safe = [c for c in ranked if c != self.step.config and not needs_measuring(c)]
        yield from _varied(safe, _MOST_FALLBACKS)

    def _might_win(self, config: Config, scale: float) -> bool:
        if not self._effort.least_gain:
            return True
        timed, costs = self.record.timed, self._target.costs
        estimates = self.rivals | {self.step.config: self.estimate}
        ratios = [time / estimates[c] for c, time in timed.items() if c in estimates]
        # If several configs miss their estimates alike, it is the kernel. One may just be bad.
        own = min(ratios if len(ratios) > 1 else [scale * _DOUBT, *ratios]) if ratios else scale
        # No config saves the launch, or the latency of the first load and of an epilogue's.
        fixed = min(costs.launch_us + (1 + self._multiplies) * costs.latency_us, estimates[config])
        hoped = own * (fixed + (estimates[config] - fixed) / _DOUBT)
        return min(timed.values(), default=scale * self.estimate) - hoped >= scale * self.resolution


def time_scale(searches: Sequence[Search]) -> float:
    """The ratio of the time that the default configs took to their estimates, or 1 before any."""
    timed = [each for each in searches if each.step.config in each.record.timed]
    taken = sum(each.uses * each.record.timed[each.step.config] for each in timed)
    return taken / sum(each.uses * each.estimate for each in timed) if timed else 1


def _varied(ranked: list[Config], count: int) -> list[Config]:
    """The best few tiles, taking turns: otherwise one tile's near twins would fill the list."""
    twins: defaultdict[object, list[Config]] = defaultdict(list)
    for c in dict.fromkeys(ranked):
        twins[c.template, c.block_m, c.block_n, c.warps, c.split > 1].append(c)
    tiles = list(twins.values())[: min(_MOST_TILES, count - count // 4)]
    turns = itertools.chain.from_iterable(itertools.zip_longest(*tiles))
    return [config for config in turns if config][:count]
