"""Runs a partition's plans, and reads its weights in place though Dynamo passes them as arguments.

Dynamo runs one graph for all modules that are alike. Each set of weights gets a plan cache of its
own, and those share all that is compiled. Dynamo has checked everything but the addresses.
"""

import itertools
import logging
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fuser.backend.nodes import example
from fuser.backend.source import PartitionSource, PartitionTrace, Refused
from fuser.errors import FuserError, NotOnePlan
from fuser.report.plan import Plan
from fuser.runtime.binding import strided_copy
from fuser.specialise.cache import PlanCache
from fuser.specialise.failures import wrap_error
from fuser.specialise.options import Options
from fuser.specialise.snapshot import Snapshot

_log = logging.getLogger(__package__)

# A buffer that is replaced so often, each time within so few calls, is cheaper as an argument.
_MOST_REPLACEMENTS, _BRIEF_CALLS = 2, 3

_numbers = itertools.count()
runners: "weakref.WeakValueDictionary[int, Runner]" = weakref.WeakValueDictionary()


class Session:
    """The options and the runners of one graph, or of all the graphs of one hand-over."""

    def __init__(self, options: Options) -> None:
        self.options, self.runners = options, dict[PartitionTrace, Runner]()
        if options.precision == "fp8" and not options.freeze:  # or each partition would fail
            raise FuserError('precision="fp8" needs frozen weights', remedy="Pass freeze=True.")

    def run(self, trace: PartitionTrace, inputs: Sequence[Any]) -> Any:
        runner = self.runners.get(trace)
        if runner is None or runner.non_static:
            static = runner.static - runner.non_static if runner else trace.static
            runner = self.runners[trace] = Runner(trace, static, self.options)
        return runner(inputs, self)

    def frozen(self, weight: Tensor) -> Tensor | None:
        """The copy to read under `freeze`. Not a buffer's, which another graph may change."""
        return strided_copy(weight) if isinstance(weight, nn.Parameter) else None


class Runner:
    """The plans of one partition, whose `static` inputs are weights."""

    def __init__(self, trace: PartitionTrace, static: set[int], options: Options) -> None:
        self._trace, self.static, self.non_static = trace, static, set[int]()
        parameters = {n for n in static if isinstance(example(trace.inputs[n]), nn.Parameter)}
        self._parameters, self._buffers = _picker(parameters), _picker(static - parameters)
        self._arguments = _picker([n for n in trace.slots if n not in static])
        self._root = PlanCache(PartitionSource(trace, {}, set()), options)
        self.bindings: dict[Hashable, _Binding] = {}
        self._replacements, self._refused = Counter[int](), set[Hashable]()
        self.plan: Plan | None = None
        runners[next(_numbers)] = self

    def __call__(self, inputs: Sequence[Any], session: Session) -> Any:
        arguments = self._arguments(inputs)
        if self._trace.numbers:
            arguments += tuple(_as_size(inputs[n], self._trace.device) for n in self._trace.numbers)
        if self._refused and _layouts(arguments) in self._refused:
            raise Refused("it has failed before")
        key = tuple(map(Tensor.data_ptr, self._parameters(inputs)))
        binding, buffers = self.bindings.get(key), [*map(Tensor.data_ptr, self._buffers(inputs))]
        if not (binding and (cache := binding.caches.get(tuple(buffers)))):
            binding, cache = self._bind(key, inputs, session)
            binding.caches[tuple(buffers)] = cache
        binding.calls += 1
        try:
            results = cache((arguments, {}), self._trace.device)
        except Exception as error:
            raise self._explained(error, cache, arguments) from error
        self.plan = cache.latest_plan
        return results

    def _explained(self, error: Exception, cache: PlanCache, arguments: tuple) -> FuserError:
        """`Refused`, unless a plan was made and its run failed."""
        try:
            cache.prepare((arguments, {}), self._trace.device)
        except Exception:
            self._refused.add(_layouts(arguments))
        else:
            if not isinstance(error, NotOnePlan):
                return error if isinstance(error, FuserError) else wrap_error(error)
        level = logging.INFO if isinstance(error, Refused | NotOnePlan) else logging.WARNING
        _log.log(level, "a partition runs in PyTorch: %s", error)
        return Refused(str(error))

    def _bind(self, key: Hashable, inputs: Sequence[Any], session: Session) -> tuple[Any, Any]:
        weights = {n: inputs[n] for n in sorted(self.static)}
        if (last := self.bindings.get(key)) and last.calls <= _BRIEF_CALLS:
            self._replacements.update(n for n in weights if last.weights[n]() is not weights[n])
            self.non_static = {n for n in weights if self._replacements[n] >= _MOST_REPLACEMENTS}
        for runner in filter(None, [reference() for reference in runners.valuerefs()]):
            runner.bindings = {k: b for k, b in runner.bindings.copy().items() if b.is_current()}
        with torch.inference_mode(False), torch.no_grad():
            asked = weights.keys() - self._trace.written if session.options.freeze else ()
            frozen = {n: copy for n in asked if (copy := session.frozen(weights[n])) is not None}
            # The plans hold aliases, so that the weights themselves die with their module.
            aliases = {n: frozen.get(n, weight).detach() for n, weight in weights.items()}
        binding = self.bindings[key] = _Binding(weights)
        source = PartitionSource(self._trace, aliases, set(frozen))
        return binding, self._root.sibling(source, Snapshot(copies=False))


class _Binding:
    """The plan cache for one set of weights. It keeps their memory alive, so it goes with them."""

    def __init__(self, weights: dict[int, Tensor]) -> None:
        # The one cache, by the addresses of the buffers.
        self.caches = caches = dict[Hashable, PlanCache]()
        self.calls, self._addresses = 0, list(map(Tensor.data_ptr, weights.values()))
        self.weights = {n: weakref.ref(x, lambda _: caches.clear()) for n, x in weights.items()}

    def is_current(self) -> bool:
        """`module.to(...)` gives the same parameters other memory."""
        weights = (reference() for reference in self.weights.values())
        return [weight.data_ptr() for weight in weights if weight is not None] == self._addresses


def _as_size(number: Any, device: torch.device) -> Any:
    """Calls that differ only in the sizes of their tensors share their binaries."""
    is_size = type(number) is int and 0 <= number < 1 << 31
    return torch.empty((number, 0), device=device) if is_size else number


def _layouts(arguments: Sequence[Any]) -> Hashable:
    return tuple((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in arguments)


def _picker(positions: Collection[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda inputs: tuple([inputs[position] for position in positions])
