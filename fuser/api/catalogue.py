"""The plans that have been made for a model. It holds none of the model's weights."""

import functools
from collections import deque
from collections.abc import Hashable

from fuser.api.resizer import Resizer
from fuser.api.specialisation import Specialisation
from fuser.runtime.schedule import Schedule

# Past these, the least recently used goes. A resized plan is cheap to make again.
MOST_COMPILED, MOST_RESIZED = 256, 32
# A size that is asked for again after its plan has gone is in steady use, as in generating text.
MOST_RECURRING = 512
_MOST_REMEMBERED = 4096

# What of a call decides its plan, and the description of the model's state.
Key = tuple[Hashable, Hashable]


class Catalogue:
    """Each table has the least recently used first. A `family` is a kind of call and a state."""

    def __init__(self) -> None:
        self._compiled: dict[Key, Specialisation] = {}
        self._resized: dict[Key, Specialisation] = {}
        self.recurring: dict[Key, Specialisation] = {}
        # The hashes of the resized plans that have gone: a key would keep a model's state alive.
        self._gone: deque[int] = deque(maxlen=_MOST_REMEMBERED)
        self._resizers: dict[Key, tuple[Key, Resizer]] = {}

    @property
    def plans(self) -> dict[Key, Specialisation]:
        return self._compiled | self.recurring | self._resized

    def plan(self, key: Key) -> Specialisation | None:
        for table in (self._compiled, self._resized, self.recurring):
            if key in table:
                table[key] = table.pop(key)
                return table[key]
        return None

    def resizer(self, family: Key) -> Resizer | None:
        first, resizer = self._resizers.get(family, (None, None))
        return resizer if first and self.plan(first) else None

    def kin(self, kind: Hashable, untuned: Schedule) -> Resizer | None:
        """The latest resizer for calls of this kind, in any state, whose kernels would do."""
        found = (r for (its, _), (_, r) in reversed(self._resizers.items()) if its == kind)
        covers = functools.cache(lambda shared: shared.lookup(untuned) is not None)
        return next((resizer for resizer in found if covers(resizer.kernel_cache)), None)

    def add_compiled(self, key: Key, made: Specialisation) -> None:
        self._compiled[key] = made
        _trim(self._compiled, MOST_COMPILED)
        self._resizers = {f: r for f, r in self._resizers.items() if r[0] in self._compiled}

    def add_resizer(self, family: Key, first: Key, resizer: Resizer) -> None:
        """Calls of other sizes will start from it, unless the family has one already."""
        self._resizers.setdefault(family, (first, resizer))

    def add_resized(self, key: Key, made: Specialisation) -> None:
        (self.recurring if hash(key) in self._gone else self._resized)[key] = made
        gone = _trim(self._resized, MOST_RESIZED) + _trim(self.recurring, MOST_RECURRING)
        self._gone += map(hash, gone)


def _trim(table: dict[Key, Specialisation], most: int) -> list[Key]:
    for key in (oldest := list(table)[:-most]):
        del table[key]
    return oldest
