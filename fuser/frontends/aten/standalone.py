"""Lowers a call that comes with no trace, and so with no example of its result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from fuser.compat.pytorch import FakeTensorMode, OpOverload
from fuser.frontends.aten.calls import Call
from fuser.frontends.aten.importer import Importer, decompositions
from fuser.frontends.aten.memory import Value
from fuser.frontends.aten.recorder import eager_metadata
from fuser.frontends.aten.table import Lowered, lower, lowering_of, named_arguments
from fuser.frontends.fallbacks import leaves
from fuser.frontends.oplib import Unsupported
from fuser.ir.nodes import Node

_CPU = torch.device("cpu")


def can_lower(op: OpOverload) -> bool:
    """Whether `op` makes new tensors, and has a lowering or a decomposition."""
    returns = op._schema.returns
    if op._schema.is_mutable or not returns or any("Tensor" not in str(r.type) for r in returns):
        return False
    return bool(lowering_of(op) or decompositions(op))


def lower_call(op: OpOverload, arguments: Sequence[Any]) -> Lowered:
    """`arguments` follow the schema's order, keywords too. Raises `Unsupported`."""
    named = named_arguments(op, arguments, {})
    if lowering_of(op):
        return lower(op, named)
    fake_mode = FakeTensorMode()

    def as_value(x: Any) -> Any:
        return Value(x, torch.empty(x.shape, dtype=x.dtype)) if isinstance(x, Node) else x

    with eager_metadata():
        with fake_mode:
            call = Call(op, {k: map_aggregate(v, as_value) for k, v in named.items()})
            examples = call.as_function(op)(*(value.example for value in call.operands))
        if call.changed or not all(isinstance(n, int) for e in leaves(examples) for n in e.shape):
            raise Unsupported("it changes its operands, or their values decide its shape")
    nodes = Importer(_CPU).unchanging(call, examples)
    is_single = [str(result.type) for result in op._schema.returns] == ["Tensor"]
    return nodes[0] if is_single and nodes[0] else nodes
