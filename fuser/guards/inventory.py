"""The inventory of a model: every object that its Python can get to by the names in a `Scope`."""

import array
import builtins
import enum
import functools
import gc
import os
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fuser.compat.pytorch import FakeTensor
from fuser.guards import packages
from fuser.guards.structure import PLAIN, Identity

Path = tuple[Hashable, ...]
ABSENT = object()
ARRAYS = (np.ndarray, bytearray, array.array)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_MEMBERS = ("_parameters", "_buffers", "_modules")
# Of the other tables that every module has, only its forward hooks bear on inference.
_SKIPPED = set(vars(nn.Module())) - {*_MEMBERS, "training", "_forward_hooks", "_forward_pre_hooks"}
_IMPLIED = (*_MEMBERS, "forward", "__wrapped__")
_PROCESS_STATE = {"argv", "stdin", "stdout", "stderr"}
_LONGEST_PATH = 64


class Reflection(enum.IntEnum):
    """Whose code gets to attributes by computed names."""

    NONE = 0
    # Every attribute that is plain data counts.
    LIBRARY = 1
    # So does every attribute of the user's own objects.
    OWN = 2


class Wrapper:
    """An object that a trace sees through, to the one that it wraps."""

    def _wrapped(self) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Scope:
    """What a trace read: attribute names, dotted paths from tables of globals, and other roots."""

    names: frozenset[str] = frozenset()
    variables: tuple[tuple[Identity, Path], ...] = ()
    reflection: Reflection = Reflection.NONE
    roots: tuple[Identity, ...] = ()
    # The code that ran, or None while any may.
    codes: frozenset[types.CodeType] | None = None

    @staticmethod
    def of_function(function: Any) -> "Scope":
        """What a function's own code names, for when there is no trace to go by."""
        if not isinstance(function, types.FunctionType):
            return Scope()
        code, table = function.__code__, Identity(function.__globals__)
        variables = tuple((table, (name,)) for name in code.co_names)
        return Scope(frozenset(code.co_names + code.co_freevars), variables)


@dataclass(frozen=True, eq=False)
class Variable:
    """One global, slot or cell. `owner` is a dict, or an object that has it as an attribute."""

    owner: Any
    name: Any

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, ABSENT)
        try:
            return getattr(self.owner, self.name)
        except (AttributeError, ValueError):
            return ABSENT


@dataclass
class Contents:
    """What an inventory has found. Two models with equal `facts` trace alike."""

    facts: list[Hashable] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    # By id, for tensors and modules.
    paths: dict[int, Path] = field(default_factory=dict)
    # Those with attributes, whose class may be swapped.
    objects: list[Any] = field(default_factory=list)
    # Those whose code ran, and the others.
    functions: list[types.FunctionType] = field(default_factory=list)
    idle_functions: list[types.FunctionType] = field(default_factory=list)
    # Those that `functools.lru_cache` wraps.
    memoised: list[Any] = field(default_factory=list)
    mode_getters: list[Callable[[], Hashable]] = field(default_factory=list)
    # Each dict, class, list, set, array or `Variable`, with its path.
    mutables: list[tuple[Any, Path]] = field(default_factory=list)


class Inventory(Contents):
    """A walk that goes on as its scope grows. `on_mutable` sees each mutable as it is found."""

    def __init__(self, model: Any, scope: Scope, on_mutable: Callable[..., object] = slice) -> None:
        super().__init__()
        self._names, self._reflection = {*_IMPLIED, *scope.names}, scope.reflection
        self._read: dict[tuple[Identity, Path], None] = {}
        self._roots, self._codes, self._on_mutable = scope.roots, scope.codes, on_mutable
        self.ran: set[types.CodeType] = set()
        # Each object is held, so that its id is not reused during the walk.
        self.numbers: dict[int, tuple[int, Any]] = {}
        self._pending: list[tuple[Any, Path, bool]] = []
        # Attributes that nothing has named yet, each with its holder's class.
        self._unnamed: defaultdict[str, list[tuple[Any, Path, type]]] = defaultdict(list)
        self._variables: set[tuple[int, Hashable]] = set()
        # The first thing in use that has state out of sight.
        self.unguardable = ""
        self.add(model)
        for root in (*scope.roots, Identity(Tensor)):
            self.add(root.value, ("argument",))
        for table, path in scope.variables:
            self.read(table.value, path)

    @property
    def scope(self) -> Scope:
        names, variables = frozenset(self._names), tuple(self._read)
        return Scope(names, variables, self._reflection, self._roots, frozenset(self.ran))

    def add(self, value: Any, path: Path = (), *, is_used: bool = True) -> None:
        self.facts.append(self._token(value, path, is_used))
        while self._pending:
            entry, start = self._pending.pop(), len(self._pending)
            self.facts.append(self._enter(*entry))
            self._pending[start:] = self._pending[start:][::-1]  # in the order of `named_modules`

    def name(self, names: Iterable[str]) -> None:
        for name in names:
            self._names.add(name)
            for value, path, _ in self._unnamed.pop(name, ()):
                self.add(value, path)

    def reflect(self, reflection: Reflection) -> None:
        if reflection > self._reflection:
            self._reflection = reflection
            for value, path, holder in [x for each in self._unnamed.values() for x in each]:
                if self._is_reflected(value, holder):
                    self.add(value, path, is_used=False)

    def read(self, table: dict[Any, Any], path: Path) -> None:
        """Follows a dotted path for as long as it leads through Python modules."""
        if (key := (Identity(table), path)) in self._read:
            return
        self._read[key] = None
        for name in path:
            value = self._variable(table, name, (name,))
            if value is ABSENT and name == path[0]:
                value = self._variable(vars(builtins), name, (name,))
            is_interpreter = value is sys and _PROCESS_STATE.isdisjoint(path)
            if not isinstance(value, types.ModuleType) or is_interpreter:
                break
            if packages.is_ignored(value.__name__):
                return
            self.add(type(value))  # PyTorch's switches are properties of a module's class
            table = vars(value)
        # A library's registries hold much that a call never uses.
        is_data = packages.is_library(table.get("__name__")) and isinstance(value, _CONTAINERS)
        self.add(value, (name,), is_used=not is_data)

    def _variable(self, owner: Any, name: Any, path: Path) -> Any:
        variable = Variable(owner, name)
        if (id(owner), name) not in self._variables:
            self._variables.add((id(owner), name))
            self._note(variable, path)
        return variable.get()

    def _note(self, mutable: Any, path: Path) -> None:
        self.mutables.append((mutable, path))
        self._on_mutable(mutable, path)

    def _token(self, value: Any, path: Path, is_used: bool) -> Any:
        """A value as it stands in its holder's facts. An object's own facts come later."""
        kind: Any = type(value)
        if issubclass(kind, PLAIN):
            return kind, value
        if issubclass(kind, float | complex | np.generic):  # -0.0 equals 0.0, and NaN nothing
            return kind, repr(value)
        if issubclass(kind, Wrapper):
            return self._token(kind._wrapped(value), path, is_used)
        if is_used and not self.unguardable and packages.is_unguardable(value):
            self.unguardable = f"`{dotted(path)}`" if path else f"a {kind.__name__}"
        if id(value) not in self.numbers or kind is tuple:  # equal tuples may or may not be one
            self.numbers[id(value)] = len(self.facts) + len(self._pending), value
            self._pending.append((value, path[-_LONGEST_PATH:], is_used))
            return None
        return self.numbers[id(value)][0]

    def _enter(self, value: Any, path: Path, is_used: bool) -> Any:
        kind: Any = type(value)

        def tokens(items: Iterable[tuple[Any, Any]]) -> Hashable:
            return tuple((key, self._token(x, (*path, key), is_used)) for key, x in items)

        if value is os.environ or value is sys or value is sys.modules:
            return None
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, (dict, list, set, deque, *ARRAYS)):
            self._note(value, path)
        if isinstance(value, ARRAYS):
            data = np.asarray(value)
            items = tokens(enumerate(data.flat)) if data.dtype.hasobject else hash(data.tobytes())
            return data.shape, data.dtype, items
        if isinstance(value, _CONTAINERS):
            # A hook has a new key each time that it is registered.
            has_keys = isinstance(value, dict) and not str(path[-1:]).endswith("_hooks',)")
            held = list(dict.values(value) if isinstance(value, dict) else value)
            items = tokens(zip(list(value) if has_keys else range(len(held)), held, strict=False))
            return kind, items, _is_trusted(kind) or self._object(value, path)
        if packages.is_mode_getter(value):
            self.mode_getters.append(value)
        if isinstance(value, type):
            return Identity(value), self._class(value)
        if isinstance(value, types.FunctionType):
            return self._function(value, path)
        if isinstance(value, types.ModuleType):
            variables = ((name, Variable(vars(value), name)) for name in list(vars(value)))
            is_open = not packages.is_trusted(value.__name__) or value in (torch, np)
            return Identity(value), is_open and self._attributes(variables, path, type(None))
        if isinstance(value, Variable):
            return self._token(self._variable(value.owner, value.name, path), path, is_used)
        if (parts := self._unwrapped(value)) is not None:
            return kind, tuple(self._token(part, path, is_used) for part in parts)
        has_attributes = packages.is_standard(kind.__module__) and hasattr(value, "__dict__")
        is_open = has_attributes or isinstance(value, nn.Module)
        if packages.is_ignored(kind.__module__) or (not is_open and _is_trusted(kind)):
            return Identity(value)
        return self._object(value, path)

    def _tensor(self, tensor: Tensor, path: Path) -> Hashable:
        if isinstance(tensor, FakeTensor):
            self.unguardable = f"`{dotted(path)}`, a traced tensor that it has stored"
            return None
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
            return Identity(tensor)
        self.tensors.append(tensor)
        self.paths[id(tensor)] = path
        tags = ((name, Variable(vars(tensor), name)) for name in list(vars(tensor)))
        layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16
        requires_grad = "requires_grad" in self._names and tensor.requires_grad
        return layout, requires_grad, self._attributes(tags, path, Tensor)

    def _object(self, value: Any, path: Path) -> Hashable:
        kind: Any = type(value)
        table = getattr(value, "__dict__", None)
        self.objects.append(value)
        self.paths[id(value)] = path
        slots = (x for base in kind.__mro__ for x in vars(base).get("__slots__", ()))
        items = [(name, Variable(value, name)) for name in slots if not name.startswith("__")]
        if isinstance(table, dict) and table is not value:
            self._note(table, path)
            items += ((k, x) for k, x in list(table.items()) if k not in _SKIPPED)
        identity = packages.has_hidden_state(kind) and Identity(value)
        return identity, self._attributes(items, path, kind), self._token(kind, (), False)

    def _class(self, kind: type) -> Hashable:
        if kind is not Tensor and _is_trusted(kind):
            return None
        self._note(kind, (kind.__name__,))
        members = dict(vars(kind))
        # Python calls these by itself.
        special = [x for k, x in members.items() if k.startswith("__") and callable(x)]
        named = ((k, x) for k, x in members.items() if not k.startswith("__"))
        implied = [self._token(x, (), False) for x in (*special, *kind.__bases__)]
        return tuple(implied), self._attributes(named, (kind.__name__,), type)

    def _function(self, function: types.FunctionType, path: Path) -> Hashable:
        code, module = function.__code__, function.__globals__.get("__name__")
        # PyTorch's decorators hold the model's own functions.
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if packages.is_trusted(module):
            return code, tuple(self._token(x, path, False) for x in _functions_in(cells))
        if self._codes is not None and code not in self._codes:
            self.idle_functions.append(function)
            return code
        self.functions.append(function)
        items = [(name, Variable(cell, "cell_contents")) for name, cell in cells]
        if not packages.is_library(module) or vars(function):
            self._note(vars(function), path)
        items += vars(function).copy().items()
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        return code, self._attributes(items, (), type(None)), self._token(defaults, path, False)

    def _attributes(self, items: Iterable[tuple[str, Any]], path: Path, holder: type) -> Hashable:
        facts = []
        for name, value in items:
            is_named, inner = name in self._names, path if name in _MEMBERS else (*path, name)
            if is_named or isinstance(value, Tensor) or self._is_reflected(value, holder):
                facts.append((name, self._token(value, inner, is_named)))
            if not is_named:
                self._unnamed[name].append((value, inner, holder))
        return tuple(facts)

    def _is_reflected(self, value: Any, holder: type) -> bool:
        if not self._reflection or holder is type(None):
            return False
        if isinstance(value, (*PLAIN, float)) or (
            holder is not type and type(value) in _CONTAINERS
        ):
            return True
        is_own = holder is types.SimpleNamespace or not packages.is_library(holder.__module__)
        return self._reflection is Reflection.OWN and is_own

    def _unwrapped(self, value: Any) -> Iterable[Any] | None:
        """The parts of an object that has no state of its own."""
        match value:
            case types.MethodType():
                return value.__self__, value.__func__
            case types.BuiltinFunctionType() if isinstance(value.__self__, _CONTAINERS):
                return value.__self__, value.__name__
            case functools.partial():
                return value.func, value.args, value.keywords
            case property():
                return (value.fget,)
            case staticmethod() | classmethod():
                return (value.__func__,)
            case functools.cached_property():
                return (value.func,)
            case functools._lru_cache_wrapper():
                self.memoised.append(value)
                return (value.__wrapped__,)
            case types.MappingProxyType():
                return gc.get_referents(value)
            case weakref.ReferenceType():
                return (value(),)
            case slice():
                return value.start, value.stop, value.step
        return None


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _is_trusted(kind: type) -> bool:
    return packages.is_trusted(kind.__module__)


def _functions_in(cells: Iterable[tuple[str, Any]]) -> list[Any]:
    held = (x for _, cell in cells for x in gc.get_referents(cell))
    return [x for x in held if isinstance(x, types.FunctionType | types.MethodType | nn.Module)]
