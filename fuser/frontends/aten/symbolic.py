"""A symbolic trace: one trace for many sizes, which is imported with each call's values."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from fuser.compat.pytorch import FakeTensorMode, expression_of, fake_view, storage_id
from fuser.errors import FuserError
from fuser.frontends.aten.importer import SYMBOLIC
from fuser.frontends.aten.trace import Trace
from fuser.frontends.capture import Capture

_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class SymbolicTrace:
    """A trace whose arguments' sizes are symbols, with all that it assumed about them."""

    def __init__(self, trace: Trace) -> None:
        arguments = [slot.example for _, slot in trace.arguments]
        self._trace, self._layouts = trace, list(map(_layout, arguments))
        self._conditions = list(_conditions(arguments))

    @property
    def has_symbols(self) -> bool:
        """Python that needs a number, as `len(x)` does, fixes a symbol at its value."""
        numbers = (n for layout in self._layouts for n in layout if isinstance(n, torch.SymInt))
        return any(number.node.expr.free_symbols for number in numbers)

    def capture(self, tensors: Sequence[Tensor], weights: Mapping[str, Tensor]) -> Capture | None:
        """None if, at these sizes, the model's Python might have gone another way."""
        given = [(*tensor.shape, *tensor.stride(), 0) for tensor in tensors]
        pairs = [
            p for both in zip(self._layouts, given, strict=True) for p in zip(*both, strict=True)
        ]
        sizes = Sizes({expression_of(n): v for n, v in pairs if isinstance(n, torch.SymInt)})
        if any(sizes.concrete(traced) != value for traced, value in pairs):
            return None
        if not all(sizes.evaluated(condition) is sympy.true for condition in self._conditions):
            return None
        try:
            return self._trace.imported(weights, sizes.concrete)
        except FuserError:  # a trace with numbers will say why
            return None


class Sizes:
    """Values for a trace's symbols."""

    def __init__(self, known: Mapping[Any, float], expression: Any = expression_of) -> None:
        values = {k: sympy.sympify(v) for k, v in known.items() if isinstance(k, sympy.Symbol)}
        self._expression = expression
        self.evaluated = functools.cache(lambda expression: expression.xreplace(values))
        self._fake_mode = FakeTensorMode()
        self._storages: dict[int, torch.UntypedStorage] = {}

    def concrete(self, traced: Any) -> Any:
        """What depends on the values in a tensor stays symbolic."""
        if isinstance(traced, SYMBOLIC):
            value = self.evaluated(self._expression(traced))
            return traced if value.free_symbols else _NUMBERS[type(traced)](value)
        if not isinstance(traced, Tensor) or traced.layout != torch.strided:
            return traced
        *numbers, offset = map(self.concrete, _layout(traced))
        # Views are known by their storage, which grows to hold each of them.
        empty = torch.UntypedStorage(0, device="meta")
        storage, rank = self._storages.setdefault(storage_id(traced), empty), traced.ndim
        return fake_view(self._fake_mode, traced, storage, offset, numbers[:rank], numbers[rank:])


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return *tensor.shape, *tensor.stride(), tensor.storage_offset()


def _conditions(arguments: Sequence[Any]) -> Iterator[sympy.Basic]:
    """All that the trace took for granted about its symbols."""
    symbols = arguments[0].fake_mode.shape_env
    for number in (n for tensor in arguments for n in _layout(tensor)):
        if isinstance(number, torch.SymInt):
            symbol = expression_of(number)
            if bounds := symbols.var_to_range.get(symbol):
                yield sympy.Le(bounds.lower, symbol, evaluate=False)
                yield sympy.Le(symbol, bounds.upper, evaluate=False)
            yield sympy.Eq(symbol, number.node.expr, evaluate=False)
    # These come last, as they may divide by a size that the bounds keep from zero.
    yield from (guard.expr for guard in symbols.guards)
    yield from (check.expr for check in symbols.deferred_runtime_asserts.get(None, ()))
