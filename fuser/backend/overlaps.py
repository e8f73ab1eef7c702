"""Inputs that share memory which a piece changes go in as one tensor, and are viewed inside."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuser.backend.gradients import base_of
from fuser.backend.roles import Function, Roles
from fuser.backend.steps import storage_of
from fuser.errors import FuserError
from fuser.runtime.binding import memory_of


class _View(NamedTuple):
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # In bytes, from the start of the first view of its group.
    offset: int
    # Whether autograd takes it for another tensor than the one whose history the group has.
    is_detached: bool

    def of(self, memory: Tensor) -> Tensor:
        memory = memory.detach() if self.is_detached else memory
        memory = memory if memory.dtype == self.dtype else memory.view(self.dtype)
        return memory[self.offset // self.dtype.itemsize :].as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Overlaps:
    """The memory of each group takes the position of the group's first view."""

    groups: tuple[tuple[_View, ...], ...]

    @staticmethod
    def among(inputs: Sequence[Any], written: Set[int]) -> Overlaps | None:
        groups = [
            _views({n: inputs[n] for n in positions}, written)
            for positions in _touching(inputs)
            if len(positions) > 1 and not written.isdisjoint(positions)
        ]
        return Overlaps(tuple(groups)) if groups else None

    def inputs(self, inputs: Sequence[Any]) -> list[Any]:
        merged = list(inputs)
        for group in self.groups:
            base = next(base_of(inputs[view.position]) for view in group if not view.is_detached)
            for view in group:
                merged[view.position] = None
            merged[group[0].position] = _memory(base, [inputs[view.position] for view in group])
        return merged

    def function(self, function: Function) -> Function:
        def on_memory(inputs: Sequence[Any], learning: bool) -> tuple[Tensor, ...]:
            apart = list(inputs)
            with torch.set_grad_enabled(learning):
                for group in self.groups:
                    for view in group:
                        apart[view.position] = view.of(inputs[group[0].position])
            return function(apart, learning)

        return on_memory

    def roles(self, roles: Roles) -> Roles:
        first = {view.position: group[0].position for group in self.groups for view in group}
        roles = roles if roles.recorded.isdisjoint(first) else roles.all_learning()
        return replace(
            roles,
            inert=tuple(n for n in roles.inert if n not in first),
            weights={n: name for n, name in roles.weights.items() if n not in first},
            constant=roles.constant.difference(first),
            written=frozenset(first.get(n, n) for n in roles.written),
            recorded=frozenset(first.get(n, n) for n in roles.recorded),
        )


def _touching(inputs: Sequence[Any]) -> Iterator[list[int]]:
    """The positions of tensors whose spans of memory run into each other, by rising address."""
    by_storage = defaultdict(list)
    for position, value in enumerate(inputs):
        if isinstance(value, Tensor) and value.numel():
            by_storage[storage_of(value)].append((value.data_ptr(), position))
    for starts in by_storage.values():
        group: list[int] = []
        end = 0
        for start, position in sorted(starts):
            if start >= end:
                yield group
                group = []
            group.append(position)
            end = max(end, _end(inputs[position]))
        yield group


def _views(tensors: dict[int, Tensor], written: Set[int]) -> tuple[_View, ...]:
    bases = [base_of(tensor) for tensor in tensors.values() if tensor.requires_grad]
    if torch.is_grad_enabled() and any(base is not bases[0] for base in bases):
        raise FuserError(
            "tensors that share memory, but not a history, require gradients, and one is changed",
            remedy="Clone one of them, or call the model under torch.no_grad().",
        )
    base = bases[0] if bases else next(base_of(t) for n, t in tensors.items() if n in written)
    start = min(tensor.data_ptr() for tensor in tensors.values())
    return tuple(
        _View(n, t.dtype, t.shape, t.stride(), t.data_ptr() - start, base_of(t) is not base)
        for n, t in tensors.items()
    )


def _memory(base: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """All of their memory as a vector, which autograd knows for a view of `base`."""
    start = tensors[0].data_ptr()
    count, offset = max(map(_end, tensors)) - start, start - base.untyped_storage().data_ptr()
    return base.as_strided((count // base.itemsize,), (1,), offset // base.itemsize)


def _end(tensor: Tensor) -> int:
    return tensor.data_ptr() + memory_of(tensor).nbytes
