"""A partition's ATen trace, and its import at the sizes of a call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fuser.backend.nodes import Kind, info, storages
from fuser.compat import dynamo
from fuser.errors import FuserError
from fuser.frontends.aten.importer import SYMBOLIC
from fuser.frontends.aten.recorder import Slot
from fuser.frontends.aten.symbolic import Sizes
from fuser.frontends.aten.trace import Trace
from fuser.frontends.capture import Capture
from fuser.guards.state import State
from fuser.ir import ops
from fuser.specialise.source import Source


class Refused(FuserError):
    """The error that sends a call of a partition to PyTorch. Nothing has been changed."""


class PartitionTrace:
    """The ops of a run of nodes. `earlier` nodes have values by then. Inputs go by position."""

    def __init__(
        self, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node], earlier: Iterable[fx.Node]
    ) -> None:
        own, found = set(nodes), list(map(info, nodes))
        read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own)
        self.ops = [op for each in found for op in each.ops]
        self.nodes, self.outputs = nodes, outputs
        self.results = [info(node).slots[node] for node in outputs]
        self.device = next(each.device for each in found if each.kind is Kind.FUSED)
        self.writes = {storage for each in found for storage in each.writes}
        first = {node: slot for each in reversed(found) for node, slot in each.slots.items()}
        self.slots = {n: first[node] for n, node in enumerate(read) if node in first}
        self.written = {n for n, node in enumerate(read) if storages([node]) & self.writes}
        fixed = (n for n, slot in self.slots.items() if not free_symbols(slot.example))
        self.static = set(fixed) & {n for n, node in enumerate(read) if dynamo.is_static(node)}
        # A symbol that is not a size or a stride of an input comes from a number.
        values = [x for node in read if isinstance(x := info(node).value, (Tensor, *SYMBOLIC))]
        known = {_symbol(n) for slot in self.slots.values() for n in _layout(slot.example)}
        unknown = free_symbols(values) - known
        numbers = {s: node for node in earlier if (s := _symbol(info(node).value)) in unknown}
        self.inputs = [*read | dict.fromkeys(numbers.values())]
        self.numbers = {self.inputs.index(node): symbol for symbol, node in numbers.items()}


class PartitionSource(Source):
    """A partition with one set of weights. It can be imported at any size."""

    is_file = False

    def __init__(self, trace: PartitionTrace, weights: dict[int, Tensor], frozen: set[int]) -> None:
        self._trace, self._names = trace, {n: trace.inputs[n].name for n in weights}
        self._weights = {self._names[n]: weight for n, weight in weights.items()}
        self._frozen = frozenset(self._names[n] for n in frozen)
        self.state = State(self._weights)
        self.state.description = self.state.description, self._frozen

    def capture(self, call: Any) -> Capture:
        """The call has the tensors that are not weights, and then the numbers."""
        trace, given = self._trace, iter(call[0])
        tensors = {n: next(given) for n in trace.slots if n not in self._names}
        arguments = [(trace.inputs[n].name, trace.slots[n]) for n in tensors]
        known: dict[Any, Any] = {}
        for n, tensor in tensors.items():
            known |= zip(
                map(_symbol, _layout(trace.slots[n].example)), _layout(tensor), strict=True
            )
        for symbol, number in zip(trace.numbers.values(), given, strict=True):
            known[symbol] = len(number) if isinstance(number, Tensor) else number
            arguments += [(str(symbol), Slot(number))] if isinstance(number, Tensor) else []
        sizes = Sizes(known, lambda number: number.node.expr)
        weights = {
            trace.slots[n]: ops.weight_like(x, self._weights[x]) for n, x in self._names.items()
        }
        try:
            self._require_traced(tensors, sizes)
            whole = Trace(trace.ops, arguments, weights, trace.results, trace.device)
            return whole.imported(self._weights, sizes.concrete)
        except FuserError as error:
            raise Refused(error.cause, place=error.place) from error

    def frozen(self, capture: Capture, *, asked: bool) -> set[str]:
        return capture.weights.keys() & self._frozen

    def _require_traced(self, tensors: Mapping[int, Tensor], sizes: Sizes) -> None:
        for n, real in tensors.items():
            traced: Any = self._trace.slots[n].example
            if real.is_meta:  # no call has had this size, so Dynamo has not checked it
                guards = traced.fake_mode.shape_env.guards
                if any(sizes.evaluated(guard.expr) is sympy.false for guard in guards):
                    raise FuserError("the trace does not hold at these sizes")
                return
            fake = sizes.concrete(traced)
            # Strides decide which ops copy, and only a write can tell a copy from a view.
            is_laid_out = not self._trace.writes or fake.stride() == real.stride()
            if (fake.shape, fake.dtype) != (real.shape, real.dtype) or not is_laid_out:
                raise FuserError("an input differs from PyTorch's fake tensor for it")


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return *tensor.shape, *tensor.stride()


def _symbol(value: Any) -> Any:
    """The symbol that a number is, if it is just one."""
    return value.node.expr if isinstance(value, SYMBOLIC) and value.node.expr.is_Symbol else None
