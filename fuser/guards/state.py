"""The state of a model at one moment, and the guards that tell when it has changed."""

import functools
import gc
import operator
import sys
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from fuser.compat.pytorch import TensorGuards, dict_version, process_groups, version_guard
from fuser.guards.inventory import ARRAYS, Inventory, Scope, Variable, dotted
from fuser.guards.packages import is_library

# Between containers, so that an item that moves from one to the next is noticed.
_SEPARATOR = (object(),)
_code_of, _defaults_of = operator.attrgetter("__code__"), operator.attrgetter("__defaults__")


class State:
    """A set of weights. Two states with one `description` get the same plans."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.paths, self.tensors = list(weights), list(weights.values())
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self.description: Hashable = _Description(
            (_type_of(t)[:-1], t.data_ptr() % 16) for t in self.tensors
        )
        self.is_current = True

    def check(self) -> bool:
        """Whether the model is still in this state."""
        return self.is_current


class Guards(State):
    """The state of all that a scope covers of a live model. Each loop of `check` runs in C."""

    def __init__(self, model: Any, scope: Scope) -> None:
        found, self.scope = Inventory(model, scope), scope
        self.tensors, self.paths = (
            found.tensors,
            [dotted(found.paths[id(t)]) for t in found.tensors],
        )
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        mutables, ranks = [mutable for mutable, _ in found.mutables], None
        if dist.is_available() and dist.is_initialized():
            mutables.append(process_groups())
            ranks = dist.get_rank(), dist.get_world_size()
        self.description = _Description((scope, ranks, *found.facts))
        # A class's dict is behind a proxy.
        tables = [x for kind in _only(mutables, type) for x in gc.get_referents(vars(kind))]
        tables += _only(mutables, dict)
        variables = _only(mutables, Variable)
        # A library's globals seldom change, so they are compared only when their table has.
        self._globals = [(v, v.get()) for v in variables if _is_of_a_library(v.owner)]
        self._libraries = list({id(v.owner): v.owner for v, _ in self._globals}.values())
        variables = [v for v in variables if not _is_of_a_library(v.owner)]
        self._empty_tables = [table for table in tables if not table]
        self._tables = [table for table in tables if table]
        self._versions = list(map(dict_version, self._tables))
        self._are_unwritten = version_guard([*self._tables, *self._libraries])
        self._scopes = [v.owner for v in variables if isinstance(v.owner, dict)]
        self._names = [v.name for v in variables if isinstance(v.owner, dict)]
        containers = [x for x in mutables if not isinstance(x, (dict, type, Variable, *ARRAYS))]
        containers += (v.owner for v in variables if not isinstance(v.owner, dict))
        containers += _only(self._tables, OrderedDict)  # a new order gives no new version
        self._containers = [x for each in containers for x in (each, _SEPARATOR)]
        self._functions, self._objects = found.functions, found.objects
        self._codes = list(map(_code_of, self._functions))
        self._idle = [(function, function.__code__) for function in found.idle_functions]
        self._with_defaults = list(filter(_defaults_of, self._functions))
        self._held, self._classes = self._members(), list(map(type, self._objects))
        self._arrays = _only(mutables, ARRAYS)
        self._bytes = [(*form, bytearray(data)) for *form, data in map(_bytes_of, self._arrays)]
        # While these storages live, no other tensor can be given their addresses.
        self._storages = [tensor.detach() for tensor in self.tensors]
        self._types, self._guard = list(map(_type_of, self.tensors)), self._new_guard()

    def check(self) -> bool:
        members = self._members()
        return (
            (self._are_unwritten() or self._has_only_other_globals())
            and not any(self._empty_tables)
            and list(map(type, self._objects)) == self._classes
            and list(map(_code_of, self._functions)) == self._codes
            and len(members) == len(self._held)
            and all(map(operator.is_, members, self._held))
            and list(map(Tensor.data_ptr, self.tensors)) == self.addresses
            and (self._guard.check(*self.tensors) or self._has_same_types())
            and (not self._arrays or self._bytes == list(map(_bytes_of, self._arrays)))
        )

    def is_exact(self) -> bool:
        """Whether the description holds too. It covers code that no plan of this state runs."""
        return self.check() and all(function.__code__ is code for function, code in self._idle)

    def _members(self) -> list[Any]:
        members = gc.get_referents(*self._containers)
        members += map(dict.get, self._scopes, self._names)
        members += map(_defaults_of, self._with_defaults)
        return members

    def _has_only_other_globals(self) -> bool:
        """Whether only globals that the model does not read were written, as by an import."""
        if list(map(dict_version, self._tables)) != self._versions:
            return False
        guard = version_guard([*self._tables, *self._libraries])
        is_same = all(variable.get() is value for variable, value in self._globals)
        if is_same := is_same and list(map(dict_version, self._tables)) == self._versions:
            self._are_unwritten = guard
        return is_same

    def _new_guard(self) -> Any:
        return TensorGuards(*self.tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def _has_same_types(self) -> bool:
        """A guard also fails under another autocast or inference mode than it was made in."""
        guard = self._new_guard()
        if list(map(_type_of, self.tensors)) != self._types:
            return False
        self._guard = guard
        return True


class _Description(tuple):
    """A large tuple that is hashed once."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()


def _is_of_a_library(table: Any) -> bool:
    name = table.get("__name__") if isinstance(table, dict) else None
    return table is sys.modules or (isinstance(name, str) and is_library(name))


def _only(values: list[Any], kind: Any) -> list[Any]:
    return [value for value in values if isinstance(value, kind)]


def _bytes_of(array: Any) -> tuple[Any, ...]:
    """Its shape, type and bytes. Those are not copied if they lie in one piece."""
    data = np.asarray(array)
    is_bytes = data.flags.c_contiguous and not data.dtype.hasobject
    memory = data.reshape(-1).view(np.uint8).data if is_bytes else data.tobytes()
    return data.shape, data.dtype, memory


def _type_of(tensor: Tensor) -> tuple[Hashable, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
