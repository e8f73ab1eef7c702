"""Tells which of a build's plans serves a call."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fuser.frontends.saved import schema
from fuser.frontends.saved.container import require
from fuser.frontends.saved.values import CPU, Encoder, Placeholder, builder
from fuser.guards.structure import Flattened, unflatten
from fuser.ir.scalar import type_name


def encoded_call(
    args: tuple, kwargs: Mapping[str, Any], device: torch.device
) -> tuple[tuple[schema.Value, ...], dict[str, schema.Value], tuple[schema.TensorType, ...]]:
    """A plan's `args`, `kwargs` and `inputs`."""
    inputs: list[schema.TensorType] = []

    def placeholder(x: Tensor) -> Tensor:
        shape, dtype = tuple(x.shape), type_name(x.dtype)
        inputs.append(schema.TensorType(shape=shape, strides=x.stride(), dtype=dtype))
        return Placeholder.of(x, len(inputs) - 1)

    flat = Flattened((args, dict(kwargs)))
    args, kwargs = unflatten(flat.spec, list(map(placeholder, flat)))
    encode = Encoder(device, "the call")
    return (
        tuple(encode(value, (f"arg{n}",)) for n, value in enumerate(args)),
        {name: encode(value, (name,)) for name, value in kwargs.items()},
        tuple(inputs),
    )


# An argument's name, and the keys that lead into it.
KeyPath = tuple[Any, ...]


@dataclass(frozen=True)
class Signature:
    """A call, with no regard to the order of keywords or keys, nor to how an argument is passed."""

    # Each value as text, a tensor as its type and shape.
    leaves: dict[KeyPath, str]
    classes: dict[KeyPath, str]
    # The path of each of the call's tensors, in order.
    tensors: dict[KeyPath, schema.TensorType]

    @classmethod
    def of(
        cls,
        parameters: Sequence[str],
        args: Sequence[schema.Value],
        kwargs: Mapping[str, schema.Value],
        inputs: Sequence[schema.TensorType],
    ) -> Self:
        names = itertools.chain(parameters, (f"arg{n}" for n in itertools.count(len(parameters))))
        # A name that is given twice then matches no plan.
        named = dict(zip(names, args, strict=False))
        named |= {f"{k} again" if k in named else k: value for k, value in kwargs.items()}
        leaves, classes, slots = {}, dict[KeyPath, str](), []
        for path, value in (found for k, v in named.items() for found in _walk(v, (k,))):
            match value:
                case schema.Slot(number=number):
                    leaves[path] = f"{inputs[number].dtype}{list(inputs[number].shape)}"
                    slots.append((number, path))
                case schema.Fields(name=name) if value.items or value.attributes:
                    classes |= {path: name} if name else {}
                case schema.Items() if value.items:
                    pass
                case schema.Device():
                    leaves[path] = "the CPU" if value.on_host else "its device"
                case _:
                    leaves[path] = repr(builder(value, 0, CPU)(()))
        slots.sort(key=lambda slot: slot[0])
        tensors = {path: inputs[number] for number, path in slots}
        numbers = [number for number, _ in slots]
        require(numbers == [*range(len(inputs))] == [*range(len(tensors))], "a call is malformed")
        return cls(leaves, classes, tensors)

    def serves(self, call: Self) -> bool:
        """A dict may stand for an object, whose class the caller may not have."""
        return self.leaves == call.leaves and call.classes.items() <= self.classes.items()

    def __str__(self) -> str:
        parts = (f"{path_name(k)}={text}" for k, text in (self.classes | self.leaves).items())
        return f"({', '.join(parts)})"


def path_name(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _walk(value: schema.Value, path: KeyPath) -> Iterator[tuple[KeyPath, schema.Value]]:
    yield path, value
    if isinstance(value, schema.Items):
        for number, item in enumerate(value.items):
            yield from _walk(item, (*path, number))
    elif isinstance(value, schema.Fields):
        for key, item in (*value.items, *value.attributes.items()):
            yield from _walk(item, (*path, builder(key, 0, CPU)(())))
