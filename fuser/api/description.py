"""Walks a model: what of it decides its plan, and where that could change."""

import array
import enum
import functools
import gc
import inspect
import logging
import types
import weakref
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.nn.modules import module as module_internals

from fuser.api.reach import Reach, globals_in, is_installed, is_machinery, names_in
from fuser.errors import FuserError

_PLAIN = (type(None), bool, int, str, bytes, range, enum.Enum, torch.dtype, torch.device)
_ARRAYS = (np.ndarray, bytearray, array.array)
_METHODS = (types.FunctionType, property, functools.cached_property, staticmethod, classmethod)
_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
# Of the other tables that every module has, only its hooks bear on `forward`.
_SKIPPED = set(vars(nn.Module())).difference(_MEMBER_TABLES, ["training"])
# All that is this near a module, and this small, is watched. The rest is, if it is within reach.
_NEAR, _SMALL_BYTES = 4, 1 << 16
_LONGEST_PATH = 64

Path = tuple[Hashable, ...]


class Unwatched:
    """An object whose changing insides have no bearing on what its holder computes."""


@dataclass(eq=False)
class _Variable:
    """One entry of a table whose others may change freely."""

    table: dict[str, Any]
    name: str


class Walk:
    """Two states with one `description` are captured alike, but for which `tensors` they hold.

    What an argument holds is reached `by_any_name`, since the Python that reads it is elsewhere.
    """

    def __init__(self, model: Any, *, by_any_name: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.paths: list[Path] = []
        self.tables: list[dict[Any, Any]] = []
        # Lists, sets, cells and the like, whose contents the garbage collector can list.
        self.containers: list[Any] = []
        self.globals: dict[tuple[int, str], dict[str, Any]] = {}
        self.arrays: list[Any] = []
        # Each object is held, so that its id is not reused during the walk.
        self._numbers: dict[int, tuple[int, Any]] = {}
        # What has been put off until it proves to be within reach: its number, itself and its path.
        self._far: dict[int, tuple[int, Any, list[Hashable]]] = {}
        self._path: list[Hashable] = []
        self._holder: Any = self
        self._reach = Reach(self, by_any_name=by_any_name)
        if isinstance(model, ExportedProgram):
            model = model.state_dict, model.constants
        hooks = module_internals._global_forward_hooks, module_internals._global_forward_pre_hooks
        near = self._of(model, _NEAR), self._of_hooks(*hooks), self._of_ranks()
        self.description = _Description((near, self._of_far()))
        del self._holder, self._reach  # a cycle would keep dropped weights until it is collected

    def _of(self, value: Any, depth: int, name: str | None = None) -> Any:
        """`name` is that of the attribute that holds the value."""
        if isinstance(value, float | complex | np.generic):
            return type(value), repr(value)  # as numbers, -0.0 is 0.0, and NaN is not itself
        if isinstance(value, _PLAIN):
            return type(value), value
        if isinstance(value, slice):
            return slice, self._of((value.start, value.stop, value.step), depth, name)
        if isinstance(value, _Identity):
            return value
        if isinstance(value, Unwatched | logging.Logger):
            return _Identity(value)
        self._reach.link(self._holder, name, value)
        if id(value) in self._numbers and not isinstance(value, tuple | frozenset):
            return "again", self._numbers[id(value)][0]
        if _is_near(value, depth):
            return self._entered(value, depth)
        return "far", self._far.setdefault(id(value), (len(self._far), value, self._path[:]))[0]

    def _of_far(self) -> Hashable:
        described = {}
        for value in self._reach:
            if id(value) in self._far and id(value) not in self._numbers and _is_followed(value):
                number, _, path = self._far[id(value)]
                self._path = path[:] if len(path) < _LONGEST_PATH else [number]
                described[id(value)] = self._entered(value, _NEAR, is_far=True)
        return tuple(
            described.get(key) or self._numbers.get(key, [None])[0] or _stand_in(value)
            for key, (_, value, _) in self._far.items()
        )

    def _entered(self, value: Any, depth: int, *, is_far: bool = False) -> Any:
        if not isinstance(value, tuple | frozenset):
            self._numbers[id(value)] = len(self._numbers) + 1, value
        holder, self._holder = self._holder, value
        parts = self._of_parts(value, depth, is_far)
        self._holder = holder
        return parts if isinstance(value, Tensor) else (type(value), parts)

    def _of_items(
        self, items: Iterable[tuple[Any, Any]], depth: int, *, named: bool = False
    ) -> Hashable:
        described = []
        for key, item in items:
            self._path.append(key)
            described.append((key, self._of(item, depth, key if named else None)))
            self._path.pop()
        return tuple(described)

    def _of_parts(self, value: Any, depth: int, is_far: bool) -> Hashable:
        if isinstance(value, Tensor):
            self._note_variables(value)
            return self._of_tensor(value)
        if isinstance(value, nn.Module):
            self.tables.append(vars(value))
            own = [(k, v) for k, v in vars(value).copy().items() if k not in _SKIPPED]
            hooks = self._of_hooks(value._forward_hooks, value._forward_pre_hooks)
            return self._of_items(own, _NEAR, named=True), hooks, self._of(type(value), 0)
        if isinstance(value, tuple | frozenset):
            return self._of_items(enumerate(value), depth)
        if isinstance(value, dict):
            self.tables.append(value)
            has_attributes = getattr(value, "__dict__", None) and vars(value) is not value
            attributes = self._of_object(value, depth) if has_attributes else None
            return self._of_items(list(value.items()), depth - 1), attributes
        if isinstance(value, list | set | deque):
            self.containers.append(value)
            return self._of_items(enumerate(list(value)), depth - 1)
        if isinstance(value, _ARRAYS):
            return self._of_array(value, depth)
        if isinstance(value, _Variable):
            self.globals[id(value.table), value.name] = value.table
            return self._of(value.table.get(value.name), depth)
        if inspect.isfunction(value):
            return self._of_function(value, depth, is_far)
        if inspect.isclass(value):
            return self._of_class(value)
        if inspect.ismodule(value):
            self._note_variables(value)
            return _Identity(value)
        if (wrapped := _wrapped_by(value)) is not None:
            return self._of(wrapped, depth)
        return self._of_object(value, depth)

    def _of_tensor(self, tensor: Tensor) -> Hashable:
        if isinstance(tensor, FakeTensor):
            raise FuserError(
                "the model, or a hook, stores a tensor outside its result, and a compiled call "
                "runs no Python that could: what is there now is only tracing's stand-in",
                place=".".join(map(str, self._path)),
                remedy="Return the tensor instead, or copy it into a buffer. Remove the stand-in.",
            )
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
            return _Identity(tensor)
        self.tensors.append(tensor)
        self.paths.append(tuple(key for key in self._path if key not in _MEMBER_TABLES))
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16

    def _of_array(self, value: Any, depth: int) -> Hashable:
        self.arrays.append(value)
        data = np.asarray(value)
        if data.dtype.hasobject:
            return data.shape, self._of(tuple(data.flat), depth - 1)
        return data.shape, data.dtype, hash(data.tobytes())

    def _of_hooks(self, *tables: dict[int, Any]) -> Hashable:
        """Without their keys, which are new each time a hook is registered."""
        self.tables += tables
        hooks = tuple(tuple(table.values()) for table in tables)
        return self._of(hooks, _NEAR - 1) if any(hooks) else None

    def _of_ranks(self) -> Hashable:
        """A process may leave its group, and join another as another rank."""
        if not (dist.is_available() and dist.is_initialized()):
            return None
        self.tables.append(vars(dist.distributed_c10d._world))
        return dist.get_rank(), dist.get_world_size()

    def _of_object(self, value: Any, depth: int) -> Hashable:
        table, parts = getattr(value, "__dict__", None), []
        if isinstance(table, dict):
            self.tables.append(table)
            parts.append(self._of_items(list(table.items()), depth - 1, named=True))
        if any(vars(kind).get("__slots__") for kind in type(value).__mro__):
            self.containers.append(value)
            slots = tuple(held for held in gc.get_referents(value) if held is not table)
            parts.append(self._of(slots, depth - 1))
        # With no attributes, what sets it apart is out of sight.
        return *parts, self._of(type(value), 0), None if any(parts) else _Identity(value)

    def _of_class(self, kind: type) -> Hashable:
        bases = self._of(kind.__bases__, 0)
        if is_machinery(kind.__module__):
            return _Identity(kind), bases
        members = {k: v for k, v in vars(kind).items() if _is_member(k, v)}
        is_own = not is_installed(kind.__module__)
        if is_own or issubclass(kind, nn.Module):
            self.tables += gc.get_referents(vars(kind))  # the dict behind the proxy
        else:
            members = {k: v for k, v in members.items() if isinstance(v, _METHODS)}
        members = members if is_own else _without_insides(members)
        return _Identity(kind), bases, self._of_items(members.items(), 0, named=True)

    def _of_function(self, function: Any, depth: int, is_far: bool) -> Hashable:
        code, cells, table = function.__code__, function.__closure__ or (), function.__globals__
        enclosed = zip(code.co_freevars, map(gc.get_referents, cells), strict=True)
        held = {name: item for name, contents in enclosed for item in contents}
        held["<defaults>"] = function.__defaults__, *(function.__kwdefaults__ or {}).values()
        package = table.get("__name__")
        is_library = is_installed(package) or is_machinery(package)
        if is_far and is_library and code.co_name != "forward":
            # A library's own functions are taken as fixed. They matter for the names in them.
            helpers = {n: table[n] for n in names_in(code) if _is_helper(table.get(n), package)}
            wrapped = {n: item for n, item in held.items() if isinstance(item, _METHODS)}
            return code, self._of_items((helpers | wrapped).items(), 0)
        named = {name: table[name] for name in globals_in(code) if name in table}
        self.containers += cells
        self.globals |= {(id(table), n): table for n, v in named.items() if not _is_import(v)}
        named = _without_insides(named) if is_library and is_far else named
        near = self._of_items(held.items(), depth - 1)
        return code, near, self._of_items(named.items(), 0 if is_far else depth - 1)

    def _note_variables(self, value: Any) -> None:
        """Attributes that are watched only if the model's Python names them."""
        table = getattr(value, "__dict__", {})
        self._of_items([(n, _Variable(table, n)) for n in list(table)], 0, named=True)


def _is_near(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor | nn.Module | tuple | frozenset):
        return True
    if isinstance(value, type | types.ModuleType):
        return False
    return depth > 0 and not (isinstance(value, np.ndarray) and value.nbytes > _SMALL_BYTES)


def _is_followed(value: Any) -> bool:
    """Whether to look into a far object that is within reach."""
    if inspect.ismodule(value):
        return not is_installed(value.__name__) and not is_machinery(value.__name__)
    return isinstance(value, (type, _Variable, *_ARRAYS)) or not is_machinery(
        type(value).__module__
    )


def _stand_in(value: Any) -> Hashable:
    return None if isinstance(value, _Variable) else _Identity(value)


def _is_helper(value: Any, package: str) -> bool:
    own = str(package).partition(".")[0] + "."
    return (
        inspect.isfunction(value)
        and not is_machinery(own)
        and str(value.__module__).startswith(own)
    )


def _is_import(value: Any) -> bool:
    return inspect.ismodule(value) and not _is_followed(value)


def _without_insides(table: dict[str, Any]) -> dict[str, Any]:
    """A library's registries lead to all of it, and its caches change by themselves."""
    kept = (*_PLAIN, float, Tensor, *_METHODS)
    return {k: v if isinstance(v, kept) else _Identity(v) for k, v in table.items()}


def _is_member(name: str, value: Any) -> bool:
    return not name.startswith(("__", "_abc_")) or inspect.isfunction(value)


def _wrapped_by(value: Any) -> Any:
    """What an object that has no state of its own stands for."""
    match value:
        case types.MethodType():
            return value.__self__, value.__func__
        case functools.partial():
            return value.func, value.args, value.keywords
        case property():
            return value.fget
        case staticmethod() | classmethod():
            return value.__func__
        case functools.cached_property():
            return value.func
        case types.MappingProxyType():
            return gc.get_referents(value)[0]
        case weakref.ReferenceType():
            return value()
    return None


class _Identity:
    """Stands for an object that cannot be looked into, and keeps its id from being reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value


class _Description(tuple):
    """A large tuple that is hashed once."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()
