"""The table of a model's specialisations, and their eviction. It holds none of its weights."""

import functools
from collections import deque
from collections.abc import Hashable

from fuser.runtime.schedule import Schedule
from fuser.specialise.sizes import SizeFamily
from fuser.specialise.specialisation import Specialisation

# Past these, the least recently used goes. A resized plan is cheap to make again.
MOST_COMPILED, MOST_RESIZED = 256, 32
# A size that is asked for again after its plan has gone is in steady use, as in generating text.
MOST_RECURRING = 512
_MOST_REMEMBERED = 4096

# A call's signature, and the description of the model's state.
Key = tuple[Hashable, Hashable]


class PlanTable:
    """Specialisations by key, least recently used first, and size families by a sizeless key."""

    def __init__(self) -> None:
        self._compiled: dict[Key, Specialisation] = {}
        self._resized: dict[Key, Specialisation] = {}
        self.recurring: dict[Key, Specialisation] = {}
        # The hashes of the resized plans that have gone: a key would keep a model's state alive.
        self._evicted: deque[int] = deque(maxlen=_MOST_REMEMBERED)
        self._families: dict[Key, tuple[Key, SizeFamily]] = {}

    @property
    def plans(self) -> dict[Key, Specialisation]:
        return self._compiled | self.recurring | self._resized

    def plan(self, key: Key) -> Specialisation | None:
        for table in (self._compiled, self._resized, self.recurring):
            if key in table:
                table[key] = table.pop(key)
                return table[key]
        return None

    def family(self, key: Key) -> SizeFamily | None:
        first, family = self._families.get(key, (None, None))
        return family if first and self.plan(first) else None

    def family_with_kernels(self, kind: Hashable, untuned: Schedule) -> SizeFamily | None:
        """The latest family of this sizeless signature, in any state, whose kernels would do."""
        found = (f for (its, _), (_, f) in reversed(self._families.items()) if its == kind)
        covers = functools.cache(lambda kernels: kernels.lookup(untuned) is not None)
        return next((family for family in found if covers(family.kernel_cache)), None)

    def add(self, key: Key, made: Specialisation, *, is_resized: bool) -> None:
        if is_resized:
            (self.recurring if hash(key) in self._evicted else self._resized)[key] = made
            evicted = _trim(self._resized, MOST_RESIZED) + _trim(self.recurring, MOST_RECURRING)
            self._evicted += map(hash, evicted)
        else:
            self._compiled[key] = made
            _trim(self._compiled, MOST_COMPILED)
            self._families = {k: f for k, f in self._families.items() if f[0] in self._compiled}

    def add_family(self, key: Key, first: Key, family: SizeFamily) -> None:
        """Calls of other sizes will start from it, unless there is one already."""
        self._families.setdefault(key, (first, family))


def _trim(table: dict[Key, Specialisation], most: int) -> list[Key]:
    for key in (oldest := list(table)[:-most]):
        del table[key]
    return oldest
