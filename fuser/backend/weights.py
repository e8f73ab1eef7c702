"""Reads weights where they lie, though Dynamo passes them as arguments.

Dynamo runs one graph for all modules that are alike. Each gets a dispatcher of its own, and those
share all that is compiled.
"""

import itertools
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fuser.api.description import Unwatched
from fuser.api.dispatcher import Dispatcher
from fuser.api.options import Options
from fuser.api.sources import Source, source_of
from fuser.backend.roles import Function
from fuser.report.plan import Plan

# A buffer that is replaced so often, each time within so few calls, is cheaper as an argument.
_MOST_REPLACEMENTS, _BRIEF_CALLS = 2, 3

_lock = threading.RLock()
_numbers = itertools.count()
_runners: "weakref.WeakValueDictionary[int, Runner]" = weakref.WeakValueDictionary()


def latest_plans() -> list[Plan]:
    with _lock:
        return [runner.plan for runner in _runners.values() if runner.plan]


class Runner:
    """Runs a function on fuser's kernels. `names` has its weights, by their positions."""

    def __init__(
        self,
        function: Function,
        names: Mapping[int, str],
        inputs: Sequence[Any],
        device: torch.device,
        options: Options,
    ) -> None:
        self._function, self._names, self._device = _Opaque(function), names, device
        self._weights = _picker(list(names))
        self._arguments = _picker([n for n in range(len(inputs)) if n not in names])
        self._parameters = _picker([n for n in names if isinstance(inputs[n], nn.Parameter)])
        self._root = Dispatcher(_Model(self._function, {}, [], device).source(), options)
        self._owners: dict[tuple[int, ...], _Owner] = {}
        self._replacements: Counter[int] = Counter()
        # The positions of the weights that had better be arguments.
        self.fleeting: set[int] = set()
        self.plan: Plan | None = None
        with _lock:
            _runners[next(_numbers)] = self

    def __call__(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        key, weights = tuple(map(id, self._parameters(inputs))), self._weights(inputs)
        owner = self._owners.get(key)
        dispatcher = owner and owner.dispatcher
        if not (owner and dispatcher and owner.addresses == list(map(Tensor.data_ptr, weights))):
            owner, dispatcher = self._adopt(key, weights)
        owner.calls += 1
        results = dispatcher((self._arguments(inputs), {}), None)
        self.plan = dispatcher.latest_plan
        return results

    def _adopt(
        self, key: tuple[int, ...], weights: Sequence[Tensor]
    ) -> "tuple[_Owner, Dispatcher]":
        with _lock:
            if (last := self._owners.get(key)) and last.calls <= _BRIEF_CALLS:
                self._count_replacements(last, weights)
            for runner in _runners.values():
                for owner in list(runner._owners.values()):
                    owner.let_go_if_moved()
            model = _Model(self._function, self._names, weights, self._device)
            dispatcher, owners = self._root.sibling(model.source()), self._owners
            owners[key] = _Owner(dispatcher, weights, lambda: owners.pop(key, None))
            return owners[key], dispatcher

    def _count_replacements(self, last: "_Owner", weights: Sequence[Tensor]) -> None:
        self._replacements.update(
            position
            for position, old, new in zip(self._names, last.weights, weights, strict=True)
            if old() is not new
        )
        self.fleeting = {
            n for n, count in self._replacements.items() if count >= _MOST_REPLACEMENTS
        }


class _Owner:
    """One module's weights. Its dispatcher keeps their memory alive, so it goes when they do."""

    def __init__(
        self, dispatcher: Dispatcher, weights: Sequence[Tensor], forget: Callable[[], object]
    ) -> None:
        self.dispatcher: Dispatcher | None = dispatcher
        self.addresses, self.calls = list(map(Tensor.data_ptr, weights)), 0
        let_go = weakref.WeakMethod(self._let_go)
        self.weights = [
            weakref.ref(weight, lambda _: forget())
            if isinstance(weight, nn.Parameter)
            else weakref.ref(weight, lambda _: (method := let_go()) and method())
            for weight in weights
        ]

    def let_go_if_moved(self) -> None:
        """`module.to(...)` gives the same parameters other memory."""
        weights = (reference() for reference in self.weights)
        if [weight.data_ptr() for weight in weights if weight is not None] != self.addresses:
            self._let_go()

    def _let_go(self) -> None:
        self.dispatcher = None


class _Model(nn.Module):
    """It holds aliases of the weights, so that the originals die with their module."""

    def __init__(
        self,
        function: "_Opaque",
        names: Mapping[int, str],
        weights: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        super().__init__()
        self.function = function
        self.places = tuple(sorted((n, f"{name}_{n}") for n, name in names.items()))
        with torch.inference_mode(False), torch._C.DisableTorchFunction():
            # It shows the device of a piece that reads no tensor there.
            self.register_buffer("home", torch.empty(0, device=device))
            for (_, name), weight in zip(self.places, weights, strict=True):
                if isinstance(weight, nn.Parameter):
                    self.register_parameter(name, nn.Parameter(weight.detach(), False))
                else:
                    self.register_buffer(name, weight.detach())

    def source(self) -> Source:
        """Not the module itself, on which global hooks would run: Dynamo has traced those."""
        return source_of(self.forward)

    def forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        inputs = list(arguments)
        for position, name in self.places:
            inputs.insert(position, getattr(self, name))
        return self.function.call(inputs, False)


class _Opaque(Unwatched):
    __slots__ = ("call",)

    def __init__(self, call: Function) -> None:
        self.call = call


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda inputs: (inputs[positions[0]],) if positions else ()
