"""Python values as records, and back. A class is kept as no more than its name and its fields."""

import enum
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fuser.compat.pytorch import no_torch_function
from fuser.errors import FuserError
from fuser.frontends.fallbacks import Autocast, Operand
from fuser.frontends.saved import schema
from fuser.frontends.saved.container import require
from fuser.frontends.saved.record import Record
from fuser.ir.scalar import type_name

CPU = torch.device("cpu")
Builder = Callable[[Sequence[Any]], Any]

_Named = torch.dtype | torch.layout | torch.memory_format
_BY_NAME = {str(v).removeprefix("torch."): v for v in vars(torch).values() if isinstance(v, _Named)}
_DEEPEST = 24


class Placeholder(Tensor):
    """Stands for a tensor in what a capture's `rebuild` makes, and notes a move to the CPU."""

    __torch_function__ = no_torch_function
    slot: schema.Slot

    @classmethod
    def of(cls, like: Any, number: int, *, on_host: bool = False) -> "Placeholder":
        self = torch.empty(like.shape, dtype=like.dtype, device="meta").as_subclass(cls)
        self.slot = schema.Slot(kind="tensor", number=number, on_host=on_host)
        return self

    def to(self, device: torch.device) -> "Placeholder":  # type: ignore[override]
        return self.of(self, self.slot.number, on_host=device == CPU)


@dataclass(frozen=True)
class Encoder:
    """`device` is the model's. `what` names the whole value in errors."""

    device: torch.device
    what: str
    # A result keeps a class or a function as its name, and a member of an enum as its value.
    # Neither would tell one argument from another.
    is_result: bool = False

    def __call__(self, value: Any, path: tuple[Any, ...] = ()) -> schema.Value:
        if len(path) > _DEEPEST:
            raise self._refusal(f"more than {_DEEPEST} levels of values", path[:3])
        match value:
            case enum.Enum():
                return self(value.value, path) if self.is_result else enum.Enum.__str__(value)
            case np.generic():
                return self(value.item(), path)
            case None | bool() | int() | float() | str():
                return value
            case complex():
                return schema.Complex(kind="complex", real=value.real, imag=value.imag)
            case Placeholder():
                return value.slot
            case Operand():
                return schema.Slot(kind="tensor", number=value.number)
            case torch.device():
                return schema.Device(kind="device", on_host=is_host(value, self.device))
            case torch.dtype() | torch.layout() | torch.memory_format():
                return schema.Named(kind="torch", name=str(value).removeprefix("torch."))
        return self._compound(value, path)

    def _compound(self, value: Any, path: tuple[Any, ...]) -> schema.Value:
        def fields(kind: Any, items: Iterable[tuple[Any, Any]], name: str, **more: Any) -> Any:
            encoded = tuple((self(key, path), self(item, (*path, key))) for key, item in items)
            return schema.Fields(kind=kind, items=encoded, name=name, **more)

        name = getattr(value, "__class_name__", type(value).__name__)
        if isinstance(value, tuple) and hasattr(value, "__match_args__"):
            return fields("namedtuple", zip(value.__match_args__, value, strict=True), name)
        if isinstance(value, tuple | list | deque):
            items = tuple(self(item, (*path, n)) for n, item in enumerate(value))
            return schema.Items(kind="tuple" if isinstance(value, tuple) else "list", items=items)
        if type(value) in (dict, OrderedDict, defaultdict):
            return fields("dict", value.items(), "")
        if isinstance(value, Mapping):
            own = {k: self(v, (*path, k)) for k, v in _attributes(value).items() if k not in value}
            own.pop("__class_name__", None)
            return fields("object", ((key, value[key]) for key in value), name, attributes=own)
        if isinstance(value, slice):
            parts = {"start": value.start, "stop": value.stop, "step": value.step}
            return fields("object", parts.items(), name)
        if isinstance(value, SimpleNamespace):
            return fields("object", vars(value).items(), "")
        if self.is_result and callable(value) and hasattr(value, "__qualname__"):
            return value.__qualname__
        # Any other `__new__` may keep a state that is out of sight.
        if type(value).__new__ is object.__new__ and not isinstance(value, nn.Module):
            return fields("object", _attributes(value).items(), name)
        raise self._refusal(f"a {name}", path)

    def _refusal(self, what: str, path: tuple[Any, ...]) -> FuserError:
        return FuserError(
            f"{self.what} has {what}, which a saved build cannot hold",
            place=".".join(map(str, path)),
            remedy="Keep to tensors, numbers and strings, in tuples, lists, dicts or dataclasses.",
        )


def _attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    own, in_slots = state if isinstance(state, tuple) else (state, {})
    return (own or {}) | in_slots


def builder(value: schema.Value, count: int, device: torch.device) -> Builder:
    """What makes the value around `count` tensors, anew each time."""

    def part(value: schema.Value) -> Builder:
        return builder(value, count, device)

    match value:
        case schema.Slot(number=number):
            require(number < count, "it refers to a tensor that it does not have")
            return lambda given: given[number].cpu() if value.on_host else given[number]
        case schema.Items():
            make, parts = list if value.kind == "list" else tuple, [*map(part, value.items)]
            return lambda given: make([each(given) for each in parts])
        case schema.Fields():
            return _fields_builder(value, part)
        case schema.Device():
            constant: Any = CPU if value.on_host else device
        case schema.Named():
            constant = _named(value.name)
        case schema.Complex():
            constant = complex(value.real, value.imag)
        case _:
            constant = value
    return lambda _: constant


def _fields_builder(value: schema.Fields, part: Callable[[schema.Value], Builder]) -> Builder:
    parts = {part(key)(()): part(item) for key, item in value.items}
    if value.kind == "dict":
        return lambda given: {key: each(given) for key, each in parts.items()}
    if value.kind == "namedtuple":
        kind = namedtuple(value.name, list(parts), rename=True)  # type: ignore[misc]
        return lambda given: kind(*[each(given) for each in parts.values()])
    attributes = {name: part(item) for name, item in value.attributes.items()}
    return lambda given: Record(
        value.name,
        [(key, each(given)) for key, each in parts.items()],
        [(name, each(given)) for name, each in attributes.items()],
    )


def is_host(device: torch.device, own: torch.device) -> bool:
    return device.type == "cpu" != own.type


def dtype_named(name: str) -> torch.dtype:
    dtype = _named(name)
    require(isinstance(dtype, torch.dtype), f"{name} is not an element type")
    return dtype


def encoded_autocast(state: Autocast) -> dict[Any, str]:
    return {kind: type_name(dtype) for kind, dtype in state.items()}


def _named(name: str) -> Any:
    require(name in _BY_NAME, f"this PyTorch has no {name!r}")
    return _BY_NAME[name]
