"""Takes the tensors out of any Python value, and builds such a value around other tensors."""

import copy
import enum
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fuser.errors import FuserError

Builder = Callable[[Sequence[Tensor]], Any]

_ATOMS = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(types.NoneType, str, bytes, int, float, enum.Enum, torch.Size, torch.Generator, nn.Module),
)


def tensors_in(value: Any) -> list[Tensor]:
    """Those of a pytree. `dismantle` also looks inside other objects."""
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def dismantle(value: Any, *, copy_all: bool = False) -> tuple[list[Tensor], Builder]:
    """The tensors in `value`, and what builds its like around as many others.

    Objects that are not pytrees are taken apart as `pickle` would. Those that hold no tensor are
    shared among all that is built, unless `copy_all`.
    """
    tensors: list[Tensor] = []
    entered: set[int] = set()
    in_cycle: set[int] = set()

    def tree(value: Any) -> Builder:
        if isinstance(value, Tensor):
            tensors.append(value)
            position = len(tensors) - 1
            return lambda given: given[position]
        numbers = value if isinstance(value, torch.Size) else [value]
        if any(isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in numbers):
            raise FuserError(
                "the model returns a Python number that depends on the values in a tensor",
                remedy="Return the tensor, and call item() on the result.",
            )
        if isinstance(value, _ATOMS):
            return lambda _: value
        if pytree.tree_is_leaf(value):
            return instance(value)
        leaves, spec = pytree.tree_flatten(value, lambda item: isinstance(item, _ATOMS))
        parts = [tree(leaf) for leaf in leaves]
        return lambda given: pytree.tree_unflatten([part(given) for part in parts], spec)

    def instance(value: Any) -> Builder:
        if id(value) in entered:
            in_cycle.add(id(value))
            return lambda _: value
        recipe = _recipe(value)
        if recipe is None:
            return lambda _: value
        before = len(tensors)
        entered.add(id(value))
        parts = tree(recipe[1:])
        entered.remove(id(value))
        holds_tensors = len(tensors) > before
        if holds_tensors and id(value) in in_cycle:
            raise FuserError(
                f"a {type(value).__name__} holds tensors and refers to itself",
                remedy="Pass tensors in and out in tuples, lists, dicts or dataclasses.",
            )
        if not holds_tensors and not copy_all:
            return lambda _: value
        make = recipe[0]
        return lambda given: copy._reconstruct(None, None, make, *parts(given))  # type: ignore[attr-defined]

    build = tree(value)
    found = tensors.copy()
    tensors.clear()
    return found, build


def _recipe(value: Any) -> tuple[Any, ...] | None:
    """`(constructor, arguments, state, list items, dict items)`, or None if there is none."""
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:  # a lock, a file, or the like
        return None
    if isinstance(recipe, str):
        return None
    return (*recipe[:3], *(items and list(items) for items in recipe[3:5]))
