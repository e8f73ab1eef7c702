"""A journal of a model's Python state: what a trace has changed, and the way back."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from fuser.guards.inventory import ABSENT, ARRAYS, Path, Variable, dotted
from fuser.guards.structure import PLAIN, Identity

# What each mutable holds: a dict of attributes or items, a list of elements, or an array.
Values = Mapping[Identity, Any]


class Journal:
    """The contents of each mutable, as they were when it was first `note`d."""

    def __init__(self) -> None:
        self._before: dict[Identity, Any] = {}
        self._paths: dict[Identity, Path] = {}

    def note(self, mutable: Any, path: Path) -> None:
        if (key := Identity(mutable)) not in self._before:
            self._before[key], self._paths[key] = _read(mutable), path

    def before(self, mutable: Any) -> Any:
        return self._before[Identity(mutable)]

    def changes(self) -> Values:
        """The present contents of all that has changed. A difference of rounding is undone."""
        changed = {}
        for key, old in self._before.items():
            new = _read(key.value)
            if _same(new, old, exactly=True) or _is_import(key.value, old, new):
                continue
            if _same(new, old):
                write({key: old})
            else:
                changed[key] = new
        return changed

    def undo(self) -> None:
        write({key: self._before[key] for key in self.changes()})

    def places(self, changes: Values) -> str:
        """The paths of what differs, for a message."""
        paths = []
        for key, new in changes.items():
            old, path = self._before[key], self._paths[key]
            names = _differing(old, new) if isinstance(old, dict) else []
            paths += [dotted((*path, name)) for name in names] or [dotted(path)]
        return ", ".join(paths[:4])


def same_values(a: Values, b: Values) -> bool:
    return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)


def write(values: Values) -> None:
    """No dict is emptied on the way, since another thread may be reading it."""
    for key, value in values.items():
        match mutable := key.value:
            case Variable():
                _assign(mutable.owner, mutable.name, value[0])
            case dict() | type():
                for name in _differing(_read(mutable), value):
                    _assign(mutable, name, value.get(name, ABSENT))
            case list():
                mutable[:] = value
            case set() | deque():
                mutable.clear()
                (mutable.update if isinstance(mutable, set) else mutable.extend)(value)
            case _:
                np.asarray(mutable)[...] = value


def _read(mutable: Any) -> Any:
    if isinstance(mutable, dict):
        return dict(dict.items(mutable))
    if isinstance(mutable, Variable):
        return [mutable.get()]
    if isinstance(mutable, type):  # Python keeps caches of its own there
        return {name: x for name, x in vars(mutable).items() if not name.startswith("__")}
    return np.array(mutable) if isinstance(mutable, ARRAYS) else list(mutable)


def _assign(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, dict):
        owner.pop(name) if value is ABSENT else owner.__setitem__(name, value)
    else:
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def _differing(a: dict[Any, Any], b: dict[Any, Any]) -> list[Any]:
    return [name for name in a | b if a.get(name, ABSENT) is not b.get(name, ABSENT)]


def _same(a: Any, b: Any, *, exactly: bool = False) -> bool:
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, dict):
        return list(a) == list(b) and _same([*a.values()], [*b.values()], exactly=exactly)
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(x is y or (not exactly and _equal(x, y)) for x, y in pairs)


def _equal(x: Any, y: Any) -> bool:
    """A scale that is multiplied for one call, and then divided, may be off in its last digit."""
    if type(x) is not type(y):
        return False
    if isinstance(x, float):
        return math.isclose(x, y, rel_tol=1e-14)
    return _same(x, y) if isinstance(x, tuple) else isinstance(x, PLAIN) and x == y


def _is_import(mutable: Any, old: Any, new: Any) -> bool:
    """A lazy package fills in its names as they are first used."""
    is_lazy = isinstance(mutable, Variable) and old[0] is ABSENT and isinstance(mutable.owner, dict)
    return is_lazy and (callable(new[0]) or hasattr(new[0], "__spec__"))
