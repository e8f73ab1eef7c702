"""One trace for many sizes: export with symbols, and give them each call's values."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.node import map_aggregate

from fuser.frontends.aten.exported import as_module
from fuser.frontends.aten.importer import SYMBOLIC, traced_example
from fuser.frontends.aten.recording import Recording
from fuser.frontends.aten.tracing import Axis, Trace
from fuser.frontends.capture import Capture

_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Resizable:
    """A call traced with a symbol for each of the `varying` axes of its tensors."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._layouts = [_layout(tensor) for tensor in recording.arguments]
        self._conditions = list(_conditions(recording.arguments))

    @classmethod
    @torch.inference_mode(False)
    def traced(
        cls,
        model: Callable[..., Any] | ExportedProgram,
        args: tuple,
        kwargs: dict[str, Any],
        varying: Set[Axis],
    ) -> tuple["Resizable", dict[str, Tensor]]:
        """It comes with the model's tensors, by name."""
        model = as_module(model) if isinstance(model, ExportedProgram) else model
        recording, weights = Recording.of(Trace(model, args, kwargs, varying))
        return cls(recording), weights

    @property
    def has_symbols(self) -> bool:
        """Python that needs a number, as `len(x)` does, fixes a symbol at its value."""
        numbers = (n for layout in self._layouts for n in layout if isinstance(n, torch.SymInt))
        return any(number.node.expr.free_symbols for number in numbers)

    @torch.inference_mode(False)
    def capture(self, tensors: Sequence[Tensor], weights: Mapping[str, Tensor]) -> Capture | None:
        """None if, at these sizes, the model's Python might have gone another way."""
        given = [(*tensor.shape, *tensor.stride(), 0) for tensor in tensors]
        pairs = [
            p for both in zip(self._layouts, given, strict=True) for p in zip(*both, strict=True)
        ]
        # Not `expr`, in which tracing has replaced each symbol by any that it found equal.
        sizes = _Sizes({n.node._expr: value for n, value in pairs if isinstance(n, torch.SymInt)})
        if any(sizes.concrete(traced) != value for traced, value in pairs):
            return None
        if not all(sizes.evaluated(condition) is sympy.true for condition in self._conditions):
            return None
        return self._recording.imported(weights, sizes.example_of)


class _Sizes:
    """Values for a trace's symbols."""

    def __init__(self, known: Mapping[sympy.Expr, int]) -> None:
        values = {key: sympy.Integer(value) for key, value in known.items() if key.is_Symbol}
        self.evaluated = functools.cache(lambda expression: expression.xreplace(values))
        self._fake_mode = FakeTensorMode()
        self._storages: dict[int, torch.UntypedStorage] = {}

    def example_of(self, node: fx.Node) -> Any:
        return map_aggregate(traced_example(node), self.concrete)

    def concrete(self, traced: Any) -> Any:
        """What depends on the values in a tensor stays symbolic."""
        if isinstance(traced, SYMBOLIC):
            value = self.evaluated(traced.node._expr)
            return traced if value.free_symbols else _NUMBERS[type(traced)](value)
        if not isinstance(traced, FakeTensor) or traced.layout != torch.strided:
            return traced
        *numbers, offset = map(self.concrete, _layout(traced))
        # Views are known by their storage, which grows to hold each of them.
        storage = self._storages.setdefault(
            traced.untyped_storage()._cdata, torch.UntypedStorage(0, device="meta")
        )
        tensor = torch.empty(0, dtype=traced.dtype, device="meta")
        tensor.set_(storage, offset, numbers[: traced.ndim], numbers[traced.ndim :])
        torch._C._set_conj(tensor, traced.is_conj())
        torch._C._set_neg(tensor, traced.is_neg())
        return FakeTensor(self._fake_mode, tensor, traced.device)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return *tensor.shape, *tensor.stride(), tensor.storage_offset()


def _conditions(arguments: Sequence[Any]) -> Iterator[sympy.Basic]:
    """All that the trace took for granted about its symbols."""
    symbols = arguments[0].fake_mode.shape_env
    yield from (guard.expr for guard in symbols.guards)
    yield from (check.expr for check in symbols.deferred_runtime_asserts.get(None, ()))
    for number in (n for tensor in arguments for n in _layout(tensor)):
        if isinstance(number, torch.SymInt):
            symbol = number.node._expr
            yield sympy.Eq(symbol, number.node.expr, evaluate=False)
            if bounds := symbols.var_to_range.get(symbol):
                yield sympy.Le(bounds.lower, symbol, evaluate=False)
                yield sympy.Le(symbol, bounds.upper, evaluate=False)
