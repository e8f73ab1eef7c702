"""Notices when a model has changed since it was walked, quickly enough to do at every call."""

import gc
import operator
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuser.api.description import Walk

# What `torch.compile` guards its own graphs with.
_guards = torch._C._dynamo.guards
# Between containers, so that an item that moves from one to the next is noticed.
_SEPARATOR = (object(),)


class Unguarded(tuple):
    """A state that cannot change, so that a `Watch` of it checks nothing."""


class Watch:
    """The state of a model at one moment. Each loop of `holds` runs in C."""

    def __init__(self, model: Any) -> None:
        self._is_fixed = isinstance(model, Unguarded)
        walk = Walk(tuple(model) if self._is_fixed else model)
        self.description: Hashable = walk.description
        self.tensors, self.paths = walk.tensors, walk.paths
        self._empty_tables = [table for table in walk.tables if not table]
        self._tables = [table for table in walk.tables if table]
        self._versions = list(map(_guards.dict_version, self._tables))
        # A change of order alone gives no new version.
        ordered = [table for table in self._tables if isinstance(table, OrderedDict)]
        self._containers = [x for each in (*walk.containers, *ordered) for x in (each, _SEPARATOR)]
        self._scopes, self._names = list(walk.globals.values()), [n for _, n in walk.globals]
        self._held = self._objects()
        self._arrays = walk.arrays
        self._contents = [(*form, bytearray(data)) for *form, data in map(_contents, walk.arrays)]
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        # While these storages live, no other tensor can be given their addresses.
        self._storages = [tensor.detach() for tensor in self.tensors]
        self._types = list(map(_type_of, self.tensors))
        self._guard = self._new_guard()

    def holds(self) -> bool:
        if self._is_fixed:
            return True
        objects = self._objects()
        return (
            list(map(_guards.dict_version, self._tables)) == self._versions
            and not any(self._empty_tables)
            and len(objects) == len(self._held)
            and all(map(operator.is_, objects, self._held))
            and list(map(Tensor.data_ptr, self.tensors)) == self.addresses
            and (self._guard.check(*self.tensors) or self._has_same_types())
            and (not self._arrays or self._contents == list(map(_contents, self._arrays)))
        )

    def _objects(self) -> list[Any]:
        objects = gc.get_referents(*self._containers)
        objects += map(dict.get, self._scopes, self._names)
        return objects

    def _new_guard(self) -> Any:
        return _guards.TensorGuards(
            *self.tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def _has_same_types(self) -> bool:
        """A guard also fails under another autocast or inference mode than it was made in."""
        guard = self._new_guard()
        if list(map(_type_of, self.tensors)) != self._types:
            return False
        self._guard = guard
        return True


def _contents(array: Any) -> tuple[Any, ...]:
    """Its shape, type and bytes. Those are not copied if they lie in one piece."""
    data = np.asarray(array)
    is_bytes = data.flags.c_contiguous and not data.dtype.hasobject
    memory = data.reshape(-1).view(np.uint8).data if is_bytes else data.tobytes()
    return data.shape, data.dtype, memory


def _type_of(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
