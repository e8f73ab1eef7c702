"""Which of the objects that a model holds its Python could get to, judging by the names in it."""

import dis
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

# With these, code can read an attribute that it does not name.
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
# Python and PyTorch use these by themselves.
_IMPLIED = (
    *("forward", "_parameters", "_buffers", "_modules", "__wrapped__"),
    *("__call__", "__getattr__", "__getattribute__", "__getitem__", "__get__", "__iter__"),
    *("__len__", "__contains__", "__bool__", "__float__", "__int__", "__index__", "__eq__"),
)
# Of Python's own packages, those whose objects hold a program's data, and not its machinery.
_DATA_PACKAGES = {"builtins", "collections", "types", "functools", "argparse", "weakref"}


class Reach:
    """Iterating gives each object once. Links and names may be added on the way."""

    def __init__(self, root: Any, *, by_any_name: bool) -> None:
        self._names, self._by_any_name = set(_IMPLIED), by_any_name
        self._links: defaultdict[int, list[tuple[str | None, Any]]] = defaultdict(list)
        self._waiting: defaultdict[str, list[Any]] = defaultdict(list)
        # What code that uses reflection may reach: all of its own objects' attributes.
        self._reflects, self._unnamed = False, list[Any]()
        self._pending, self._reached = [root], set[int]()

    def link(self, holder: Any, name: str | None, held: Any) -> None:
        """An attribute has a name. A container's item has none."""
        self._links[id(holder)].append((name, held))

    def __iter__(self) -> Iterator[Any]:
        while self._pending:
            value = self._pending.pop()
            if id(value) in self._reached:
                continue
            self._reached.add(id(value))
            yield value
            if inspect.isfunction(value):
                self._learn(value)
            for name, held in reversed(self._links[id(value)]):
                if name is None or self._by_any_name or name in self._names:
                    self._pending.append(held)
                else:
                    self._waiting[name].append(held)
                    self._unnamed += [] if _is_of_a_library(value) else [held]
            while self._reflects and self._unnamed:
                self._pending.append(self._unnamed.pop())

    def _learn(self, function: Any) -> None:
        names, package = names_in(function.__code__), function.__globals__.get("__name__")
        if is_machinery(package):
            return
        self._names.update(names)
        # Libraries are full of reflection, but on what lies near: that is watched in any case.
        self._reflects |= not is_installed(package) and not _REFLECTION.isdisjoint(names)
        for name in names:
            self._pending += self._waiting.pop(name, ())


def is_machinery(module: str | None) -> bool:
    """Whether a Python module is PyTorch's, fuser's or Python's own: no part of any model."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:
        return package not in _DATA_PACKAGES
    return package in ("torch", "numpy", "fuser")


def is_installed(module: str | None) -> bool:
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return "-packages/" in file or str(module).partition(".")[0] in sys.stdlib_module_names


def _is_of_a_library(value: Any) -> bool:
    module = (value if inspect.isclass(value) else type(value)).__module__
    return is_installed(module) and str(module).partition(".")[0] not in _DATA_PACKAGES


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals, attributes and words in a function, its lambdas and its comprehensions."""
    words = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return *code.co_names, *words, *(name for each in _inner(code) for name in names_in(each))


@functools.lru_cache(maxsize=4096)
def globals_in(code: CodeType) -> tuple[str, ...]:
    own = (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    return *own, *(name for each in _inner(code) for name in globals_in(each))


def _inner(code: CodeType) -> Iterator[CodeType]:
    return filter(inspect.iscode, code.co_consts)
