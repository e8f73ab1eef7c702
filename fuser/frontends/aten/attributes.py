"""Attributes that a module changes as it runs: `self.steps += 1`, or a first `self.hidden = x`.

A compiled call runs no Python, so it cannot change them. That matters if the graph follows them.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from fuser.compat.pytorch import patched_in_this_thread

Attributes = Mapping[tuple[nn.Module, str], Any]

_CONTAINERS = (dict, OrderedDict, list)
_ABSENT = object()


class Assignments:
    """What a model's Python stores in its modules while it is traced.

    With no sign that it has stored anything, a change is taken for another thread's, and is kept.
    """

    def __init__(self, root: nn.Module, has_changed_weights: Callable[[], bool]) -> None:
        self._modules, self._has_changed_weights = list(root.modules()), has_changed_weights
        held = (x for module in self._modules for x in (vars(module), *vars(module).values()))
        self._saved = {id(x): (x, x.copy()) for x in list(held) if type(x) in _CONTAINERS}
        self._is_storing = threading.active_count() == 1

    @contextmanager
    def undone(self) -> Iterator[None]:
        usual, own = nn.Module.__setattr__, set(map(id, self._modules))

        def assign(module: nn.Module, name: str, value: Any) -> None:
            self._is_storing |= id(module) in own
            usual(module, name, value)

        try:
            with patched_in_this_thread(nn.Module, "__setattr__", assign):
                yield
        finally:
            for container, contents in self._changed().values():
                _restore(container, contents)

    def attributes(self) -> Attributes:
        """The numbers, lists and dicts that have changed, and tensors where there was none."""
        changed, found = self._changed(), {}
        for module in self._modules if changed else ():
            before = self._saved[id(vars(module))][1]
            for name, new in vars(module).copy().items():
                old, is_number = before.get(name), isinstance(new, int | float)
                if id(new) in changed and not (_is_traced(new) or _close(*changed[id(new)])):
                    found[module, name] = new.copy()
                elif (is_number and new is not old) or (isinstance(new, Tensor) and old is None):
                    found[module, name] = new
        return found

    def _changed(self) -> dict[int, tuple[Any, Any]]:
        changed = {
            key: (container, contents)
            for key, (container, contents) in self._saved.items()
            if list(map(id, _items(container.copy()))) != list(map(id, _items(contents)))
        }
        is_own = self._is_storing or any(_is_traced(each) for each, _ in changed.values())
        return changed if is_own or self._has_changed_weights() else {}


@contextmanager
def assigned(attributes: Attributes) -> Iterator[None]:
    before = {(module, name): vars(module).get(name, _ABSENT) for module, name in attributes}
    try:
        _assign(attributes)
        yield
    finally:
        _assign(before)


def _assign(attributes: Attributes) -> None:
    for (module, name), value in attributes.items():
        if value is _ABSENT:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value


def _items(container: Any) -> list[Any]:
    return container if isinstance(container, list) else [*container, *container.values()]


def _is_traced(container: Any) -> bool:
    leaves = pytree.tree_leaves(container.copy())
    return any(isinstance(leaf, FakeTensor | torch.SymInt) for leaf in leaves)


def _close(a: Any, b: Any) -> bool:
    """A scale that is multiplied for one call, and then divided, may be off in its last digit."""
    return len(a) == len(b) and all(
        x is y or (type(x) is type(y) is float and math.isclose(x, y, rel_tol=1e-14))
        for x, y in zip(_items(a), _items(b), strict=True)
    )


def _restore(container: Any, contents: Any) -> None:
    """It never empties the container on the way, since another thread may be reading it."""
    if isinstance(container, list):
        container[:] = contents
        return
    container.update(contents)
    for added in container.keys() - contents.keys():
        del container[added]
