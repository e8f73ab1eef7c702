"""One call of an op in a traced program: what it reads and changes, and how PyTorch runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fuser.compat.pytorch import OpOverload
from fuser.frontends.aten import exchanges
from fuser.frontends.aten.memory import Value, dense_strides
from fuser.frontends.fallbacks import OpCall, Operand, OperandLayout, leaves
from fuser.ir.nodes import Node, Opaque, TorchCall

# The norms update these in training, though their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")


@cache
def may_write(op: OpOverload) -> bool:
    return op._schema.is_mutable or any(p.name in _STATISTICS for p in op._schema.arguments)


def overwritten(op: OpOverload, arguments: Mapping[str, Any]) -> list[Any]:
    """The arguments whose elements a call of `op` overwrites."""
    names = _written_parameters(op)
    if arguments.get("training") or arguments.get("use_input_stats"):
        names = tuple(dict.fromkeys((*names, *_STATISTICS)))
    return leaves([arguments.get(name) for name in names])


@dataclass(frozen=True)
class Call:
    """An op and its `arguments`: all of the schema's, by name, with a `Value` for each tensor."""

    op: OpOverload
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket)

    @cached_property
    def operands(self) -> list[Value]:
        return [leaf for leaf in leaves([*self.arguments.values()]) if isinstance(leaf, Value)]

    @cached_property
    def changed(self) -> list[Value]:
        """The operands whose elements the call overwrites."""
        return [leaf for leaf in overwritten(self.op, self.arguments) if isinstance(leaf, Value)]

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    def with_operands(self, operands: Sequence[Any]) -> dict[str, Any]:
        remaining = iter(operands)
        return {
            name: map_aggregate(value, lambda x: next(remaining) if isinstance(x, Value) else x)
            for name, value in self.arguments.items()
        }

    def out_of_place(self) -> Call | None:
        """The call that returns what this one writes, or views what this one reshapes in place."""
        op = _out_of_place(self.op)
        if op is None:
            return None
        values = (v for name, v in self.arguments.items() if name not in _outs(self.op))
        names = (parameter.name for parameter in op._schema.arguments)
        return replace(self, op=op, arguments=dict(zip(names, values, strict=True)))

    def as_function(self, implementation: Callable[..., Any]) -> Callable[..., list[Any]]:
        """From tensors for the operands to the flat results, then the new values of `changed`."""
        call = self._as_data()
        return lambda *tensors: call.results(implementation, *tensors)

    def as_opaque(
        self, reason: str, examples: Sequence[Tensor | None], device: torch.device
    ) -> list[Node | None]:
        """A node for each of `as_function`'s results that has an example."""
        layouts = tuple(
            OperandLayout(dense_strides(v.example), v.example.device) for v in self.operands
        )
        kept = tuple(n for n, example in enumerate(examples) if example is not None)
        run = replace(self._as_data(), kept=kept, layouts=layouts, device=device)
        communicates = self.op.namespace == exchanges.NAMESPACE
        call = TorchCall(self.name, "it calls other ranks" if communicates else reason, run)
        operands = tuple(value.read() for value in self.operands)
        return [
            None
            if example is None
            else Opaque(
                shape=tuple(example.shape),
                dtype=example.dtype,
                operands=operands,
                call=call,
                position=kept.index(n),
            )
            for n, example in enumerate(examples)
        ]

    def _as_data(self) -> OpCall:
        arguments = self.with_operands([Operand(n) for n in range(len(self.operands))])
        changed = tuple(map(self.operands.index, self.changed))
        return OpCall(self.op, arguments, changed=changed)


@cache
def _written_parameters(op: OpOverload) -> tuple[str, ...]:
    if torch.Tag.inplace_view in op.tags:
        return ()
    return tuple(p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write)


def _outs(op: OpOverload) -> list[str]:
    return [parameter.name for parameter in op._schema.arguments if parameter.is_out]


@cache
def _out_of_place(op: OpOverload) -> OpOverload | None:
    if not op._schema.is_mutable:
        return None
    name = op.overloadpacket.__name__
    if name.startswith("__i"):
        name = "__" + name.removeprefix("__i")
    elif not _outs(op):
        name = name.removesuffix("_")
    wanted = [str(p.type) for p in op._schema.arguments if not p.is_out]
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for overload in packet.overloads() if packet else ():
        twin = getattr(packet, overload)
        if not twin._schema.is_mutable and [str(p.type) for p in twin._schema.arguments] == wanted:
            return twin
    return None
