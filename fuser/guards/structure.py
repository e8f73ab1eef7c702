"""Flattens any Python value into its tensors and a hashable spec, and builds it again."""

import copy
import enum
import types
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fuser.compat.pytorch import pytree
from fuser.errors import NotOnePlan
from fuser.guards.packages import has_hidden_state

# A function of `_Builder`, and its arguments.
Spec = tuple[Any, ...]
PLAIN = (type(None), bool, int, str, bytes, range, torch.dtype, torch.device, enum.Enum)
_SHARED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, nn.Module)


class Identity:
    """A key that compares its `value` by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


class Flattened(list[Tensor]):
    """The tensors in a value, with the `spec` of the rest. Objects come apart as in `pickle`.

    A part that is among `arguments`' objects, or whose id is `known`, is referred to, not copied.
    """

    def __init__(
        self, value: Any, arguments: "Flattened | None" = None, known: Container[int] = ()
    ) -> None:
        # The mutable parts that are copied, and the parts that are not, such as modules.
        self.objects: list[Any] = []
        self.references: list[Any] = []
        self._positions = {id(x): n for n, x in enumerate(arguments.objects)} if arguments else {}
        self._known, self._entered = known, dict[int, int]()
        self.spec = self._spec(value)

    def __bool__(self) -> bool:
        return True

    def _spec(self, value: Any) -> Spec:
        kind = type(value)
        if issubclass(kind, Tensor):
            self.append(value)
            return TENSOR
        if issubclass(kind, PLAIN):
            return _Builder.plain, value, kind
        if issubclass(kind, float | complex | np.generic):  # -0.0 equals 0.0, and NaN nothing
            return _Builder.plain, value, kind, repr(value)
        if kind is tuple or kind is torch.Size:
            return _Builder.sequence, kind, *map(self._spec, value)
        if issubclass(kind, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise NotOnePlan(
                "the model gives a Python number that depends on the values in a tensor",
                remedy="Return the tensor, and call item() on the result.",
            )
        is_closure = kind is types.FunctionType and "<" in value.__qualname__
        if id(value) in self._entered:
            self._entered[id(value)] += 1
        elif id(value) not in self._known and (is_closure or not isinstance(value, _SHARED)):
            return self._mutable(value)
        return self._reference(value)

    def _reference(self, value: Any) -> Spec:
        self.references.append(value)
        return _Builder.reference, Identity(value)

    def _mutable(self, value: Any) -> Spec:
        self.objects.append(value)
        self._entered[id(value)], before = 0, len(self)
        spec = self._parts(value)
        if self._entered.pop(id(value)) and len(self) > before:
            raise NotOnePlan(f"a {type(value).__name__} holds tensors and refers to itself")
        position = self._positions.get(id(value))
        return spec if position is None else (_Builder.argument, position, spec)

    def _parts(self, value: Any) -> Spec:
        kind: Any = type(value)
        if kind is list:
            return _Builder.sequence, list, *map(self._spec, value)
        if kind is dict:
            return _Builder.sequence, dict, *map(self._spec, value.items())
        if node := pytree.SUPPORTED_NODES.get(kind):
            children, context = node.flatten_fn(value)
            return _Builder.call, node.unflatten_fn, self._spec((tuple(children), context))
        if kind is types.FunctionType:
            cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
            parts = self._spec((cells, value.__defaults__, value.__kwdefaults__))
            return _Builder.closure, value.__code__, Identity(value.__globals__), parts
        if has_hidden_state(kind):
            return _Builder.call, _Unreadable, self._spec((kind.__name__,))
        try:
            make, *recipe = value.__reduce_ex__(4)
        except Exception:  # a lock, a process group, or the like
            return self._reference(value)
        if isinstance(make, str) or kind in (object, torch.Generator):
            return self._reference(value)
        items = (each and tuple(each) for each in recipe[2:4])
        return _Builder.call, _reconstruct, self._spec((make, *recipe[:2], *items))


def unflatten(spec: Spec, tensors: Sequence[Tensor], objects: Sequence[Any] = ()) -> Any:
    """The value around other tensors. Without `objects`, arguments in it are copies too."""
    return _Builder(iter(tensors), objects).build(spec)


def tensors_in(value: Any) -> list[Tensor]:
    """Those of a pytree. `Flattened` also looks inside other objects."""
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


class _Builder:
    """The interpreter of specs."""

    def __init__(self, tensors: Iterator[Tensor], objects: Sequence[Any]) -> None:
        self._tensors, self._objects = tensors, objects

    def build(self, spec: Spec) -> Any:
        return spec[0](self, *spec[1:])

    def tensor(self) -> Tensor:
        return next(self._tensors)

    def plain(self, value: Any, *_: Any) -> Any:
        return value

    def reference(self, identity: Identity) -> Any:
        return identity.value

    def sequence(self, kind: Callable[..., Any], *items: Spec) -> Any:
        return kind([self.build(item) for item in items])

    def call(self, function: Callable[..., Any], arguments: Spec) -> Any:
        return function(*self.build(arguments))

    def argument(self, position: int, spec: Spec) -> Any:
        copied = self.build(spec)
        return self._objects[position] if self._objects else copied

    def closure(self, code: types.CodeType, variables: Identity, parts: Spec) -> Any:
        cells, defaults, keyword_defaults = self.build(parts)
        closure = tuple(map(types.CellType, cells))
        function = types.FunctionType(code, variables.value, None, defaults, closure)
        function.__kwdefaults__ = keyword_defaults
        return function


TENSOR: Spec = (_Builder.tensor,)


class _Unreadable:
    """What a trace gets for an object whose state is in C. Only its type is part of a spec."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any) -> Any:
        raise NotOnePlan(f"the model reads an argument of type {self.__name}")

    __bool__ = __eq__ = __str__ = __repr__ = __hash__ = _refuse


def _reconstruct(*recipe: Any) -> Any:
    return copy._reconstruct(None, None, *recipe)  # type: ignore[attr-defined]
