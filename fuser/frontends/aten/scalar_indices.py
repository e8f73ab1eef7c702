"""Indexing by a 0-d tensor, as in `alphas[step]`.

PyTorch reads such an index as a Python number, which a graph cannot. As a vector of one element it
picks the same values, but gives a copy where eager gives a view.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.compat.pytorch import storage_id
from fuser.errors import FuserError
from fuser.frontends.aten.calls import overwritten
from fuser.frontends.aten.recorder import Op, Slot
from fuser.frontends.aten.table import named_arguments
from fuser.ir.scalar import INTEGERS


class ScalarIndices:
    """The parts that a trace has picked by 0-d indices, each with the tensor that it is of."""

    def __init__(self) -> None:
        self._picks: list[tuple[Tensor, Tensor]] = []

    def call(self, function: Callable[..., Any], x: Tensor, key: Any, *value: Any) -> Any:
        """Runs `Tensor.__getitem__` or `Tensor.__setitem__`."""
        items = key if isinstance(key, tuple) else (key,)
        is_basic = all(_is_scalar(i) or not isinstance(i, Tensor | list | tuple) for i in items)
        if is_basic and not any(map(_is_scalar, items)):
            x, key = _without_symbols(x, items) or (x, key)
        if not is_basic or not any(map(_is_scalar, items)):
            return function(x, key, *value)
        vectors = tuple(i[None] if _is_scalar(i) else i for i in items)
        shape, picked = x[tuple(0 if _is_scalar(i) else i for i in items)].shape, x[vectors]
        if value:
            patch = picked.new_empty(shape)
            patch[...] = value[0]
            return function(x, vectors, patch.view(picked.shape))
        picked = picked.reshape(shape)
        self._picks.append((x, picked))
        return picked

    def require_unchanged(self, recorded: Sequence[Op]) -> None:
        """A copy passes for a view only while neither side changes."""
        viewed: set[int] = set()
        sources = {storage_id(part): storage_id(whole) for whole, part in self._picks}
        for op in recorded if sources else ():
            written = overwritten(op.target, named_arguments(op.target, op.args, op.kwargs))
            if viewed & _storages(written):
                raise FuserError(
                    "a tensor is indexed by a 0-d tensor, and then it or the part is changed",
                    remedy="Index with a vector of one element, as in x[step[None]].",
                )
            viewed.update(*((n, sources[n]) for n in _storages(op.results) & sources.keys()))


def _without_symbols(x: Tensor, items: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]] | None:
    """Selects by each symbolic index, which PyTorch's indexing would fix at its present value."""
    for position, item in enumerate(items):
        if isinstance(item, torch.SymInt):
            before, after = items[:position], items[position + 1 :]
            is_from_end = any(i is ... for i in before)
            counted = after if is_from_end else before
            axis = sum(not (i is None or isinstance(i, bool)) for i in counted)
            x = x.select(-1 - axis if is_from_end else axis, item)
            return _without_symbols(x, before + after) or (x, before + after)
    return None


def _storages(values: Sequence[Any]) -> set[int]:
    return {storage_id(value.example) for value in values if isinstance(value, Slot)}


def _is_scalar(index: Any) -> bool:
    return (
        isinstance(index, Tensor)
        and not index.ndim
        and index.dtype in INTEGERS - {torch.uint8}
        and getattr(index, "constant", None) is None  # a literal's value is known
    )
