"""The kernel cache: a model's kernels with sizes as arguments, so that new sizes reuse them."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuser.codegen.configs import (
    estimate_us,
    is_like_any,
    needs_measuring,
    offered_configs,
    untuned_config,
)
from fuser.codegen.kernels import Kernel, draft
from fuser.codegen.sizes import lifts_for
from fuser.fusion.siblings import Bundle
from fuser.ir.nodes import Node, View
from fuser.runtime.schedule import Generated, Schedule
from fuser.targets.config import Config

_MOST_EXAMPLES, _MOST_ENTRIES = 10, 24
# A tile is worth a binary of its own only if the nearest one would be this much slower, or larger.
_SLOWER, _LARGER = 1.25, 4
# A plan that would be this much slower in known kernels is worth waiting for new ones.
_MUCH_SLOWER = 2
_LAST_NAME = re.compile(r"\.[^.:]+$")


@dataclass(frozen=True)
class _Entry:
    """A config that serves many sizes, and the work of the bundle that it was chosen for."""

    config: Config
    work: int


class KernelCache:
    """The size-generic kernels of one model, seeded from its `tuned` schedule.

    Entries are keyed by *site*: a step's place in the model, which is the same at every size.
    """

    def __init__(self, tuned: Schedule) -> None:
        self._target, self.tuned = tuned.target, tuned
        self._tuned_steps = tuned.distinct
        self._keys = {kernel.key for kernel in tuned.kernels}
        self._passed = set(self._keys)
        self._examples: deque[dict[Hashable, Generated]] = deque(maxlen=_MOST_EXAMPLES)
        self._entries: dict[Hashable, deque[_Entry]] = defaultdict(
            lambda: deque(maxlen=_MOST_ENTRIES)
        )

    def lookup(self, schedule: Schedule) -> Schedule | None:
        """An untuned schedule in cached kernels, each of the nearest size, or None on a miss."""
        steps = {}
        for site, step in _distinct(schedule):
            known = self._tuned_steps.get(step.signature) or next(
                self._fits(site, step.bundle), None
            )
            if known is None:
                return None
            steps[step.signature] = known
        covered = schedule.with_steps(steps)
        return covered if _estimate_us(covered) <= _MUCH_SLOWER * _estimate_us(schedule) else None

    def extend(self, schedules: Sequence[Schedule]) -> list[Kernel]:
        """Adds entries that cover these untuned schedules, and returns the kernels to compile."""
        tuned = [] if self._examples else [self.tuned]
        self._examples += (dict(_sites(schedule)) for schedule in (*tuned, *schedules))
        needed = {site for each in schedules for site, _ in self._untuned_steps(each)}
        steps = [
            self._generalised(site, step.bundle, self._portable(step))
            for schedule in tuned
            for site, step in _distinct(schedule)
            if site in needed
        ]
        for schedule in schedules:
            for site, step in self._untuned_steps(schedule):
                if not any(
                    self._suits(each.config, step) for each in self._fits(site, step.bundle)
                ):
                    configs = (entry.config for entry in self._nearest(site, step.bundle))
                    config = next((c for c in configs if self._suits(c, step)), step.config)
                    steps.append(self._generalised(site, step.bundle, config))
        return [kernel for step in steps for kernel in step.kernels]

    def verified(self, schedule: Schedule, passes: Callable[[Generated], bool]) -> Schedule:
        """Checks each binary at its first use, and replaces one that fails by an exact kernel."""
        exact = {}
        for _, step in _distinct(schedule):
            keys = {kernel.key for kernel in step.kernels}
            if keys <= self._passed or passes(step):
                self._passed |= keys
            else:
                self._keys -= keys
                exact[step.signature] = untuned_config(step.bundle, self._target)
        return schedule.configured(exact)

    def evict(self, kernel: Kernel) -> None:
        """Drops a kernel that does not compile."""
        self._keys.discard(kernel.key)

    def _untuned_steps(self, schedule: Schedule) -> list[tuple[Hashable, Generated]]:
        return [pair for pair in _distinct(schedule) if pair[1].signature not in self._tuned_steps]

    def _nearest(self, site: Hashable, bundle: Bundle) -> list[_Entry]:
        work = _work(bundle)
        entries = (
            entry for entry in self._entries.get(site, ()) if self._can_take(bundle, entry.config)
        )
        return sorted(entries, key=lambda entry: abs(math.log(entry.work / work)))

    def _can_take(self, bundle: Bundle, config: Config) -> bool:
        return is_like_any(config, offered_configs(bundle, self._target), bundle)

    def _fits(self, site: Hashable, bundle: Bundle) -> Iterator[Generated]:
        for entry in self._nearest(site, bundle):
            step = Generated.of(bundle, entry.config, self._target)
            if all(kernel.key in self._keys for kernel in step.kernels):
                yield step

    def _suits(self, config: Config, untuned: Generated) -> bool:
        ours, own = (estimate_us(untuned.bundle, c, self._target) for c in (config, untuned.config))
        tile, own_tile = (c.block_m * c.block_n for c in (config, untuned.config))
        return ours <= _SLOWER * own and tile <= _LARGER * own_tile

    def _portable(self, tuned: Generated) -> Config:
        """What needs measuring has been verified for one size, and one binary, only."""
        config = replace(tuned.config, counted=False)
        return untuned_config(tuned.bundle, self._target) if needs_measuring(config) else config

    def _generalised(self, site: Hashable, bundle: Bundle, config: Config) -> Generated:
        """What differs between this bundle and the site's at other sizes becomes an argument."""
        others = [example[site].bundle for example in self._examples if site in example]
        others = [other for other in others if self._can_take(other, config)]
        config = replace(config, varying=(), lifted=())
        ranges = [draft(each, config, self._target).ranges for each in (bundle, *others)]
        varying = {name for name, _ in frozenset.union(*ranges) - frozenset.intersection(*ranges)}
        config = replace(config, varying=tuple(sorted(varying)))
        lifted = lifts_for([draft(each, config, self._target) for each in (bundle, *others)])
        step = Generated.of(bundle, replace(config, lifted=lifted), self._target)
        self._entries[site].append(_Entry(step.config, _work(bundle)))
        self._keys.update(kernel.key for kernel in step.kernels)
        return step


def _work(bundle: Bundle) -> int:
    return 1 + sum(group.flops + group.bytes for group in bundle)


def _estimate_us(schedule: Schedule) -> float:
    uses = Counter(step.signature for step in schedule.generated)
    steps = schedule.distinct.items()
    return sum(uses[key] * estimate_us(s.bundle, s.config, schedule.target) for key, s in steps)


def _sites(schedule: Schedule) -> Iterator[tuple[Hashable, Generated]]:
    """Steps of one site compute the same ops, whatever their sizes."""
    seen: Counter[Hashable] = Counter()
    for step in schedule.generated:
        kind: Any = tuple(
            (
                type(group.anchor),
                group.block,
                bool(group.contractions) and group.contractions[0].uses_tensor_cores,
                *(_role(node) for node in group.nodes if node.operands and type(node) is not View),
            )
            for group in step.bundle
        )
        seen[kind] += 1
        yield (kind, seen[kind]), step


def _role(node: Node) -> tuple[type, str, str]:
    """Without its module's own name, which may be that of an adapter."""
    return type(node), node.origin.op, _LAST_NAME.sub("", node.origin.place)


def _distinct(schedule: Schedule) -> list[tuple[Hashable, Generated]]:
    """The first step of each signature, with its site."""
    first: dict[Hashable, tuple[Hashable, Generated]] = {}
    for site, step in _sites(schedule):
        first.setdefault(step.signature, (site, step))
    return list(first.values())
