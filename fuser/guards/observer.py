"""The observer: a Python tracer that reports each line of a model before it first runs."""

import dis
import functools
import importlib.util
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

from fuser.collector import collector_paused
from fuser.compat.pytorch import without_function_modes
from fuser.errors import NotOnePlan
from fuser.guards import packages
from fuser.guards.inventory import Inventory, Reflection

_ATTRIBUTES = {
    *("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"),
    *("LOAD_DEREF", "STORE_DEREF", "IMPORT_FROM"),
}
_GLOBALS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"}
# With these, code can get to an attribute that it does not name.
_REFLECTION = {
    *("getattr", "hasattr", "vars", "__dict__", "attrgetter", "methodcaller"),
    *("asdict", "astuple", "deepcopy"),
}
_SEEDING = {"manual_seed", "manual_seed_all"}
_ENVIRON: Any = os.environ
_GETENV = type(_ENVIRON).__getitem__.__code__
_IMPURE = (type(_ENVIRON).__iter__.__code__, threading.Thread.start.__code__)
# Beneath a dispatch mode there is only PyTorch's own machinery.
_DISPATCH = "__torch_dispatch__"


class Abort(BaseException):
    """Stops a trace before an impure step. A model's `except Exception` does not catch it."""

    def __init__(self, refusal: NotOnePlan) -> None:
        self.refusal = refusal


class _Line(NamedTuple):
    """What one line names: attributes, and dotted paths from its globals or from an import."""

    attributes: list[str]
    globals: list[list[str]]
    imports: list[list[str]]


class Observer:
    """Extends an inventory by all that the running Python can get to, before it gets there."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._seen: set[tuple[CodeType, int, int]] = set()
        self._is_muted = False
        # Whether the model's own code calls `type`, which tells a symbol from a number.
        self.tests_types = False

    @contextmanager
    def observing(self) -> Iterator[None]:
        previous, tracer, self._is_muted = sys.gettrace(), self._on_call, False
        # The collector would run other objects' finalisers here, as if the model had.
        with collector_paused():
            sys.settrace(tracer)
            try:
                yield
                if sys.gettrace() is not tracer:  # Python removes a tracer that has raised
                    raise NotOnePlan("the model has an impure step inside a bare `except`")
            finally:
                sys.settrace(previous)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._is_muted:
            return None
        code, module = frame.f_code, frame.f_globals.get("__name__")
        is_machinery = code.co_name == _DISPATCH or _is_for_pytorch(frame, module)
        if is_machinery or packages.is_ignored(module):
            self._is_muted, frame.f_trace_lines = True, False
            return self._until_return
        if any(code is each for each in _IMPURE) or packages.is_impure(module):
            raise Abort(NotOnePlan(f"the model calls {module}.{code.co_qualname}"))
        if packages.is_trusted(module):
            if packages.is_standard(module):  # a `UserDict`, say, gets to its own attributes
                with without_function_modes():
                    self._inventory.name(code.co_names)
            return None
        if code is _GETENV:  # only this variable matters, and not the whole environment
            self._inventory.read(_ENVIRON._data, (_ENVIRON.encodekey(frame.f_locals["key"]),))
            return None
        self._inventory.ran.add(code)
        return self._on_line

    def _until_return(self, frame: FrameType, event: str, _: Any) -> Any:
        self._is_muted = event != "return"
        return self._until_return

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        key = frame.f_code, frame.f_lineno, id(frame.f_globals)
        if event == "line" and key not in self._seen:
            self._seen.add(key)
            if line := _lines_of(frame.f_code).get(frame.f_lineno):
                with without_function_modes():  # the inventory looks at real tensors
                    self._read(line, frame.f_globals)
        return self._on_line

    def _read(self, line: _Line, variables: dict[str, Any]) -> None:
        inventory, module = self._inventory, variables.get("__name__")
        names, is_own = {*line.attributes, *(p[0] for p in line.globals)}, _is_own(module)
        self.tests_types |= is_own and ["type"] in line.globals
        if not _REFLECTION.isdisjoint(names) and packages.package_of(module) != "torch":
            inventory.reflect(Reflection.OWN if is_own else Reflection.LIBRARY)
        inventory.name(line.attributes)
        for path in line.globals:
            inventory.read(variables, tuple(path))
        for first, *rest in line.imports:
            imported = importlib.util.resolve_name(first, variables.get("__package__"))
            inventory.read(sys.modules, (imported, *rest))
        if not _SEEDING.isdisjoint(names) or (is_own and "Generator" in names):
            raise Abort(NotOnePlan("the model makes or seeds a random generator"))
        if inventory.unguardable:
            raise Abort(NotOnePlan(f"the model uses {inventory.unguardable}, which no guard sees"))


def _is_for_pytorch(frame: FrameType, module: str | None) -> bool:
    """Whether PyTorch's own machinery has called this function, to format a message, say."""
    if packages.is_trusted(module) or not (
        packages.is_standard(module) or packages.is_impure(module)
    ):
        return False
    callers = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame.f_back))
    caller = next((name for name in callers if not packages.is_standard(name)), None)
    return packages.package_of(caller) == "torch" and packages.is_trusted(caller)


def _is_own(module: str | None) -> bool:
    return not packages.is_library(module)


@functools.lru_cache(maxsize=4096)
def _lines_of(code: CodeType) -> dict[int | None, _Line]:
    lines: dict[int | None, _Line] = defaultdict(lambda: _Line([], [], []))
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    imported, path = dict(_local_imports(steps)), list[str]()
    for step in steps:
        line, name = lines[step.positions and step.positions.lineno], step.argval
        if step.opname in _ATTRIBUTES:
            line.attributes.append(name)
        elif step.opname == "LOAD_CONST":  # for `getattr`
            words = name if isinstance(name, tuple | frozenset) else [name]
            line.attributes.extend(w for w in words if isinstance(w, str) and w.isidentifier())
        local = name[-1] if isinstance(name, tuple) and "FAST" in step.opname else name
        if step.opname in _GLOBALS:
            line.globals.append(path := [name])
        elif "LOAD_FAST" in step.opname and local in imported:
            line.imports.append(path := imported[local].copy())
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            path.append(name)
        else:
            path = []
    return dict(lines)


def _local_imports(steps: list[dis.Instruction]) -> Iterator[tuple[str, list[str]]]:
    """Each local variable that an import assigns, with the path of its value in `sys.modules`."""
    module, path = "", list[str]()
    for number, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = (each.argval for each in steps[number - 2 : number])
            path = [module := "." * level + step.argval if members else step.argval.split(".")[0]]
        elif step.opname == "IMPORT_FROM":
            path = [*(path or [module]), step.argval]
        elif step.opname == "STORE_FAST" and path:
            yield step.argval, path
            path = []
        elif step.opname.startswith("STORE"):
            path = []
