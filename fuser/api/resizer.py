"""Plans a call from an earlier one that differs only in the sizes of its tensors."""

import contextlib
import logging
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fuser.api.options import Options
from fuser.api.rehearsals import Sizes, rehearsals
from fuser.api.signature import call_signature
from fuser.api.sources import Call, Source
from fuser.api.specialisation import Specialisation, Whereabouts
from fuser.api.watch import Watch
from fuser.errors import FuserError
from fuser.frontends.aten.exported import as_module
from fuser.frontends.aten.tracing import Axis, Tracer
from fuser.frontends.capture import Capture
from fuser.ir.nodes import Constant
from fuser.ir.printer import format_graph
from fuser.runtime.kernel_cache import KernelCache
from fuser.runtime.schedule import Schedule

if TYPE_CHECKING:
    from fuser.frontends.aten.symbolic import SymbolicTrace

_log = logging.getLogger("fuser")

_MOST_TRACES = 8


def without_sizes(call: Call) -> Hashable:
    """Equal for calls that differ only in their tensors' sizes and strides."""

    def emptied(tensor: Tensor) -> Tensor:
        return torch.empty((0,) * tensor.ndim, dtype=tensor.dtype, device=tensor.device)

    return call_signature(*pytree.tree_map_only(Tensor, emptied, call))[1]


@dataclass(frozen=True)
class _Trace:
    resizable: "SymbolicTrace"
    weights: Whereabouts


@dataclass
class _Experience:
    """What the states of a model that run the same kernels have learnt between them."""

    kernel_cache: KernelCache
    tuned_sizes: Sizes
    varying: set[Axis] = field(default_factory=set)
    rehearsed: list[set[Axis]] = field(default_factory=list)

    def note(self, sizes: Sizes) -> None:
        self.varying |= {axis for axis, size in sizes.items() if size != self.tuned_sizes[axis]}


class Resizer:
    """`first` is a state's first plan, and `kin` another state's resizer. It holds no model."""

    def __init__(self, first: Specialisation, kin: "Resizer | None") -> None:
        self._first, self._first_sizes = first, _sizes(first.call)
        self._learnt: _Experience = (
            kin._learnt if kin else _Experience(KernelCache(first.plan.schedule), self._first_sizes)
        )
        self._learnt.note(self._first_sizes)
        self._traces: list[_Trace] = []
        self._traces_left = _MOST_TRACES

    @property
    def kernel_cache(self) -> KernelCache:
        return self._learnt.kernel_cache

    def resizes(self, call: Call) -> bool:
        """Whether the call's sizes differ from the first's, and not only its strides."""
        return _sizes(call) != self._first_sizes

    def is_tuned_for(self, call: Call) -> bool:
        return _sizes(call) == self._learnt.tuned_sizes

    def capture(self, source: Source, call: Call, watch: Watch) -> Capture:
        """Only if no trace holds for these sizes does the model's Python run."""
        self._learnt.note(_sizes(call))
        return self._known(source, call, watch) or self._traced(source, call, watch)

    def forget_traces(self) -> None:
        self._traces.clear()

    def in_known_kernels(
        self, untuned: Schedule, source: Source, options: Options, call: Call, watch: Watch
    ) -> Schedule:
        """Only if no binary fits does it compile, and then for other sizes too."""
        backend, kernel_cache = self._first.backend, self.kernel_cache
        if known := kernel_cache.lookup(untuned):
            return known

        def planned(sizes: Sizes) -> Schedule | None:
            with contextlib.suppress(FuserError):
                if other := self._known(source, _resized(call, sizes), watch):
                    return options.schedule(source, other, backend.target)
            return None

        schedules, sizes = [untuned], self._free_sizes(call)
        if sizes and set(sizes) not in self._learnt.rehearsed:
            self._learnt.rehearsed.append(set(sizes))
            schedules += rehearsals(sizes, untuned, planned)
        kernels = kernel_cache.extend(schedules)
        backend.prepare(kernels)
        for kernel in kernels:
            try:
                backend.launch(kernel, ())
            except FuserError as error:
                _log.warning("each size will need a kernel of its own: %s", error.cause)
                kernel_cache.evict(kernel)
        return kernel_cache.lookup(untuned) or untuned

    def _free_sizes(self, call: Call) -> Sizes:
        """Those that vary. A size of 0 or 1 is a case of its own, to PyTorch and to the passes."""
        sizes = _sizes(call).items()
        return {axis: n for axis, n in sizes if axis in self._learnt.varying and n > 1}

    def _known(self, source: Source, call: Call, watch: Watch) -> Capture | None:
        if source.is_file:
            return source.capture(call)
        tensors = call_signature(*call)[0]
        found = (t.resizable.capture(tensors, t.weights.tensors(watch)) for t in self._traces)
        return next(filter(None, found), None)

    def _traced(self, source: Source, call: Call, watch: Watch) -> Capture:
        from fuser.frontends.aten.symbolic import (
            SymbolicTrace,  # with SymPy, which files do not need
        )

        symbolic = set(self._free_sizes(call))
        if not (symbolic and self._traces_left):
            return source.capture(call)
        try:
            model = source.model if callable(source.model) else as_module(source.model)
            tracer = Tracer(model, *call, symbolic)
            resizable, weights = SymbolicTrace(tracer.trace), tracer.weights
            capture = resizable.capture(call_signature(*call)[0], weights)
            at_first = resizable.capture(call_signature(*self._first.call)[0], weights)
        except Exception as error:  # whatever is wrong with the call itself, this will say better
            return self._untraceable(source.capture(call), error)
        if not resizable.has_symbols:
            return self._untraceable(source.capture(call), "it takes a size as a plain number")
        # Python can tell a symbol from a number, so the trace must match one made with numbers.
        if not (capture and at_first and _alike(at_first, self._first)):
            plain = source.capture(call)
            if not (capture and _alike(capture, plain)):
                return self._untraceable(plain, "it computes something else on symbolic sizes")
        self._traces_left -= 1
        self._traces.insert(0, _Trace(resizable, Whereabouts(weights, watch)))
        return capture

    def _untraceable(self, plain: Capture, why: object) -> Capture:
        _log.info("each size will need a trace of its own: %s", why)
        self._traces_left = 0
        return plain


def _sizes(call: Call) -> Sizes:
    tensors = enumerate(call_signature(*call)[0])
    return {(n, axis): size for n, tensor in tensors for axis, size in enumerate(tensor.shape)}


def _resized(call: Call, sizes: Sizes) -> Call:
    """With tensors that have no memory, and whose axes lie in the same order."""
    numbers = iter(range(len(call_signature(*call)[0])))

    def resized(tensor: Tensor) -> Tensor:
        number = next(numbers)
        shape = [sizes.get((number, axis), size) for axis, size in enumerate(tensor.shape)]
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        return torch.empty_permuted(shape, order, dtype=tensor.dtype, device="meta")

    return pytree.tree_map_only(Tensor, resized, call)


def _alike(a: Capture, b: Capture | Specialisation) -> bool:
    def described(each: Capture | Specialisation) -> object:
        lines = [line.partition("  # ")[0] for line in format_graph(each.graph).splitlines()]
        tables = [str(node.data.tolist()) for node in each.graph if isinstance(node, Constant)]
        return lines, tables, each.result_strides, each.writes

    return described(a) == described(b)
