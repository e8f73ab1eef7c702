"""Inputs that share memory which a piece changes go in as one tensor, and are viewed inside."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuser.backend.roles import Function, Roles
from fuser.backend.steps import storage_of
from fuser.errors import FuserError
from fuser.runtime.binding import memory_of


class _View(NamedTuple):
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # From the start of the first view of its group.
    offset: int
    is_detached: bool


@dataclass(frozen=True)
class Overlaps:
    """The memory of each group takes the position of the group's first view."""

    groups: tuple[tuple[_View, ...], ...]

    @staticmethod
    def among(inputs: Sequence[Any], written: Set[int]) -> Overlaps | None:
        groups = [
            _views({n: inputs[n] for n in positions})
            for positions in _touching(inputs)
            if len(positions) > 1 and not written.isdisjoint(positions)
        ]
        return Overlaps(tuple(groups)) if groups else None

    def inputs(self, inputs: Sequence[Any]) -> list[Any]:
        merged = list(inputs)
        for group in self.groups:
            tensors = [inputs[view.position] for view in group]
            for view in group:
                merged[view.position] = None
            merged[group[0].position] = _memory(tensors)
        return merged

    def function(self, function: Function) -> Function:
        def on_memory(inputs: Sequence[Any], learning: bool) -> tuple[Tensor, ...]:
            apart = list(inputs)
            for group in self.groups:
                memory = inputs[group[0].position]
                for view in group:
                    with torch.set_grad_enabled(learning):
                        base = memory.detach() if view.is_detached else memory
                        base = base if base.dtype == view.dtype else base.view(view.dtype)
                        apart[view.position] = base.as_strided(
                            view.shape, view.strides, view.offset
                        )
            return function(apart, learning)

        return on_memory

    def roles(self, roles: Roles) -> Roles:
        first = {view.position: group[0].position for group in self.groups for view in group}
        return replace(
            roles,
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


def _views(tensors: dict[int, Tensor]) -> tuple[_View, ...]:
    start = min(tensor.data_ptr() for tensor in tensors.values())
    return tuple(
        _View(
            n,
            t.dtype,
            t.shape,
            t.stride(),
            (t.data_ptr() - start) // t.itemsize,
            _is_cut(t, tensors),
        )
        for n, t in tensors.items()
    )


def _is_cut(tensor: Tensor, group: dict[int, Tensor]) -> bool:
    return not tensor.requires_grad and any(other.requires_grad for other in group.values())


@torch.enable_grad()
def _memory(tensors: Sequence[Tensor]) -> Tensor:
    """All of their memory as a vector, which autograd knows for a view of their base."""
    bases = [t if t._base is None else t._base for t in tensors if t.requires_grad]
    if any(base is not bases[0] for base in bases):
        raise FuserError(
            "tensors that share memory, but not a history, require gradients and one is changed",
            remedy="Clone one of them, or call the model under torch.no_grad().",
        )
    first = tensors[0]
    base = bases[0] if bases else first if first._base is None else first._base
    count = (max(map(_end, tensors)) - first.data_ptr()) // base.itemsize
    return base.as_strided((count,), (1,), first.storage_offset() * first.itemsize // base.itemsize)


def _end(tensor: Tensor) -> int:
    return tensor.data_ptr() + memory_of(tensor).nbytes
