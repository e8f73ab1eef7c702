"""A size family: the calls that differ only in their tensors' sizes, and what they share."""

import contextlib
import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch

from fuser.errors import FuserError, NotOnePlan
from fuser.frontends.aten.tracing import Axis
from fuser.frontends.capture import Capture
from fuser.guards.signature import Call, call_signature, with_tensors
from fuser.guards.state import State
from fuser.runtime.kernel_cache import KernelCache
from fuser.runtime.schedule import Schedule
from fuser.specialise.buckets import Sizes, size_buckets
from fuser.specialise.options import Options
from fuser.specialise.source import Model, Source
from fuser.specialise.specialisation import Specialisation, WeightReferences

if TYPE_CHECKING:
    from fuser.frontends.aten.symbolic import SymbolicTrace

_log = logging.getLogger("fuser")

_MOST_TRACES = 8


def without_sizes(call: Call) -> Call:
    """A call whose signature is that of its whole family."""
    tensors = call_signature(*call)[0]
    empty = [torch.empty((0,) * t.ndim, dtype=t.dtype, device=t.device) for t in tensors]
    return with_tensors(
        call, [e.requires_grad_(t.requires_grad) for e, t in zip(empty, tensors, strict=True)]
    )


class _Symbolic(NamedTuple):
    """A symbolic trace, for states with this description."""

    trace: "SymbolicTrace"
    weights: WeightReferences
    description: object


@dataclass
class _Kernels:
    """The kernels that families share, if their models' states differ but their plans do not."""

    cache: KernelCache
    tuned_sizes: Sizes
    varying: set[Axis] = field(default_factory=set)
    # Each set of axes for which size buckets have been compiled.
    bucketed: list[set[Axis]] = field(default_factory=list)

    def note(self, sizes: Sizes) -> None:
        self.varying |= {axis for axis, size in sizes.items() if size != self.tuned_sizes[axis]}


class SizeFamily:
    """The traces and kernels of a family, whose `first` plan was tuned. It holds no model."""

    def __init__(self, first: Specialisation, related: "SizeFamily | None") -> None:
        self._first, self._first_sizes = first, _sizes(first.call)
        self._kernels: _Kernels = (
            related._kernels
            if related
            else _Kernels(KernelCache(first.plan.schedule), self._first_sizes)
        )
        self._kernels.note(self._first_sizes)
        self.kernel_cache = self._kernels.cache
        self._traces: list[_Symbolic] = []
        self._traces_left = _MOST_TRACES

    def differs_in_size(self, call: Call) -> bool:
        """Whether the call's sizes differ from the first's, and not only its strides."""
        return _sizes(call) != self._first_sizes

    def is_tuned_for(self, call: Call) -> bool:
        return _sizes(call) == self._kernels.tuned_sizes

    def capture(self, source: Source, call: Call) -> tuple[Capture, State]:
        """Only if no trace holds for these sizes does the model's Python run."""
        self._kernels.note(_sizes(call))
        if known := self._known(source, call):
            return known
        assert isinstance(source, Model)
        if (axes := set(self._free_sizes(call))) and self._traces_left:
            self._traces_left -= 1
            try:
                return self._traced(source, call, axes)
            except NotOnePlan as refusal:  # if the call itself is at fault, a plain trace says so
                plain, self._traces_left = source.captured(call), 0
                _log.info("each size will need a trace of its own: %s", refusal.cause)
                return plain
        return source.captured(call)

    def in_known_kernels(
        self, untuned: Schedule, source: Source, options: Options, call: Call
    ) -> Schedule:
        """Only if no binary fits does it compile, and then for other sizes too."""
        backend, cache = self._first.backend, self.kernel_cache
        if known := cache.lookup(untuned):
            return known

        def planned(sizes: Sizes) -> Schedule | None:
            with contextlib.suppress(FuserError):
                if other := self._known(source, _resized(call, sizes)):
                    return options.schedule(source, other[0], backend.target)
            return None

        schedules, sizes = [untuned], self._free_sizes(call)
        if sizes and set(sizes) not in self._kernels.bucketed:
            self._kernels.bucketed.append(set(sizes))
            schedules += size_buckets(sizes, untuned, planned)
        backend.prepare(kernels := cache.extend(schedules))
        for kernel in kernels:
            try:
                backend.launch(kernel, ())
            except FuserError as error:
                _log.warning("each size will need a kernel of its own: %s", error.cause)
                cache.evict(kernel)
        return cache.lookup(untuned) or untuned

    def _free_sizes(self, call: Call) -> Sizes:
        """Those that vary. A size of 0 or 1 is a case of its own, to PyTorch and to the passes."""
        sizes = _sizes(call).items()
        return {axis: n for axis, n in sizes if axis in self._kernels.varying and n > 1}

    def _known(self, source: Source, call: Call) -> tuple[Capture, State] | None:
        if not isinstance(source, Model):
            return source.captured(call)
        tensors, states = call_signature(*call)[0], {s.description: s for s in source.states()}
        for trace, weights, description in self._traces:
            state = states.get(description)
            if state and (capture := trace.capture(tensors, weights.tensors(state))):
                return capture, state
        return None

    def _traced(self, source: Model, call: Call, axes: set[Axis]) -> tuple[Capture, State]:
        trace, weights, state = source.symbolic(call, axes)
        if not trace.has_symbols:
            raise NotOnePlan("it takes a size as a plain number")
        capture = trace.capture(call_signature(*call)[0], weights)
        at_first = trace.capture(call_signature(*self._first.call)[0], weights)
        # Python can tell a symbol from a number, so the trace must match one made with numbers.
        is_proved = at_first and at_first.is_like(self._first.capture)
        if not (capture and (is_proved or capture.is_like(source.captured(call)[0]))):
            raise NotOnePlan("it computes something else on symbolic sizes")
        self._traces.insert(
            0, _Symbolic(trace, WeightReferences(weights, state), state.description)
        )
        return capture, state


def _sizes(call: Call) -> Sizes:
    tensors = enumerate(call_signature(*call)[0])
    return {(n, axis): size for n, tensor in tensors for axis, size in enumerate(tensor.shape)}


def _resized(call: Call, sizes: Sizes) -> Call:
    """With tensors that have no memory, and whose axes are in the same order in memory."""
    resized = []
    for number, tensor in enumerate(call_signature(*call)[0]):
        shape = [sizes.get((number, axis), size) for axis, size in enumerate(tensor.shape)]
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        resized.append(torch.empty_permuted(shape, order, dtype=tensor.dtype, device="meta"))
    return with_tensors(call, resized)
