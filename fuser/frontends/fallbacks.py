"""A call that is left to PyTorch, as plain data: a registered op and its arguments."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fuser.compat.pytorch import OpOverload
from fuser.ir.index import Shape

# The type that autocast narrows to, for each kind of device on which it is on.
Autocast = Mapping[str, torch.dtype]


def ambient_autocast() -> Autocast:
    return {d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)}


@contextmanager
def autocasting(state: Autocast) -> Iterator[None]:
    with ExitStack() as stack:
        for device in {*state, *ambient_autocast()}:
            enabled = device in state
            stack.enter_context(torch.autocast(device, state.get(device), enabled, False))
        yield


@dataclass(frozen=True)
class Operand:
    """The place of a tensor among a call's arguments."""

    number: int


class OperandLayout(NamedTuple):
    """An operand's strides and device, on which views, random ops and custom kernels depend."""

    strides: Shape
    device: torch.device


@dataclass(frozen=True, eq=False)
class OpCall:
    """A `TorchCall.run`. `arguments` are in the schema's order, by name."""

    op: OpOverload
    arguments: Mapping[str, Any]
    # Which of `results` are wanted.
    kept: tuple[int, ...] = ()
    # The operands whose elements the op overwrites.
    changed: tuple[int, ...] = ()
    autocast: Autocast = field(default_factory=dict)
    # With none, operands are taken, and results left, wherever they are.
    layouts: tuple[OperandLayout, ...] = ()
    device: torch.device | None = None

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        if self.layouts:
            tensors = tuple(_laid_out(*pair) for pair in zip(tensors, self.layouts, strict=True))
        results = self.results(self.op, *tensors)
        return [results[n].resolve_conj().resolve_neg().to(device=self.device) for n in self.kept]

    def results(self, implementation: Callable[..., Any], *tensors: Tensor) -> list[Any]:
        """The flat results, then the new values of `changed`. The operands are left alone."""
        given = [t.clone() if n in self.changed else t for n, t in enumerate(tensors)]
        keywords = {p.name for p in self.op._schema.arguments if p.kwarg_only}
        arguments = {
            name: map_aggregate(value, lambda x: given[x.number] if isinstance(x, Operand) else x)
            for name, value in self.arguments.items()
        }
        with autocasting(self.autocast):
            result = implementation(
                *(value for name, value in arguments.items() if name not in keywords),
                **{name: value for name, value in arguments.items() if name in keywords},
            )
        returned = leaves(result) if self.op._schema.returns else []
        return [*returned, *(given[n] for n in self.changed)]


def leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def _laid_out(tensor: Tensor, layout: OperandLayout) -> Tensor:
    if (tensor.stride(), tensor.device) == layout:
        return tensor
    return tensor.new_empty_strided(tensor.shape, layout.strides, device=layout.device).copy_(
        tensor
    )
