"""Tensors as views of blocks of bytes. Memory that tensors share is stored once."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuser.frontends.saved import schema
from fuser.frontends.saved.container import require
from fuser.frontends.saved.values import dtype_named
from fuser.ir.scalar import type_name

# So that no offset, in elements or in bytes, comes near the end of 64 bits.
_MOST_ELEMENTS = 1 << 56


class _Span(NamedTuple):
    storage: tuple[str, int]
    start: int
    end: int
    number: int


class TensorTable:
    """It numbers tensors as they come, and gives each weight a name that no other has."""

    def __init__(self) -> None:
        self.names: list[str | None] = []
        self._tensors: list[Tensor] = []
        self._numbers: dict[Hashable, int] = {}
        self._taken: set[str] = set()

    def number(self, tensor: Tensor, name: str | None = None) -> int:
        place = tensor.device, tensor.data_ptr(), tensor.is_conj()
        key = name, place, tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._numbers:
            self._numbers[key] = len(self._tensors)
            if name is not None:
                while name in self._taken:
                    name += f"#{len(self._tensors)}"
                self._taken.add(name)
            self._tensors.append(tensor.detach().resolve_conj())
            self.names.append(name)
        return self._numbers[key]

    def stored(self, blocks: list[Tensor]) -> tuple[schema.Stored, ...]:
        """Each tensor's record. Their memory is added to `blocks`."""
        entries: dict[int, schema.Stored] = {}
        for run in self._overlapping_runs():
            tensors = [self._tensors[span.number] for span in run]
            start = run[0].start - run[0].start % max(tensor.itemsize for tensor in tensors)
            whole = tensors[0].new_empty(0, dtype=torch.uint8).set_(tensors[0].untyped_storage())
            for span, tensor in zip(run, tensors, strict=True):
                entries[span.number] = schema.Stored(
                    shape=tuple(tensor.shape),
                    strides=tensor.stride(),
                    dtype=type_name(tensor.dtype),
                    block=len(blocks),
                    offset=span.start - start,
                    name=self.names[span.number],
                )
            blocks.append(whole[start : max(span.end for span in run)])
        return tuple(entries[number] for number in range(len(entries)))

    def _overlapping_runs(self) -> list[list[_Span]]:
        runs: list[list[_Span]] = []
        reached = 0
        for span in sorted(map(self._span, range(len(self._tensors)))):
            if not runs or span.storage != runs[-1][0].storage or span.start >= reached:
                runs.append([])
                reached = 0
            runs[-1].append(span)
            reached = max(reached, span.end)
        return runs

    def _span(self, number: int) -> _Span:
        tensor = self._tensors[number]
        start = int(tensor.storage_offset()) * tensor.itemsize if tensor.numel() else 0
        end = start + _reach(tensor.shape, tensor.stride()) * tensor.itemsize
        return _Span((str(tensor.device), tensor.untyped_storage().data_ptr()), start, end, number)


def view_of(entry: schema.Stored, blocks: Sequence[Tensor]) -> Tensor:
    dtype, block = dtype_named(entry.dtype), blocks[entry.block]
    require_sound(entry.shape, entry.strides)
    end = entry.offset + _reach(entry.shape, entry.strides) * dtype.itemsize
    require(end <= len(block) and entry.offset % dtype.itemsize == 0, "a tensor overruns its data")
    start = entry.offset + int(block.storage_offset())
    return block.new_empty(0, dtype=dtype).set_(
        block.untyped_storage(), start // dtype.itemsize, entry.shape, entry.strides
    )


def require_sound(shape: Sequence[int], strides: Sequence[int] | None = None) -> None:
    require(math.prod(size or 1 for size in shape) <= _MOST_ELEMENTS, "a tensor is too large")
    if strides is not None:
        fits = len(strides) == len(shape) and max(strides, default=0) <= _MOST_ELEMENTS
        require(fits, "a tensor's strides do not fit its shape")


def require_dense(shape: Sequence[int], strides: Sequence[int]) -> None:
    require_sound(shape, strides)
    step = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        require(size == 1 or 0 in shape or stride == step, "a tensor's strides are not dense")
        step *= size


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    steps = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in steps)
