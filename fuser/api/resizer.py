"""Plans a call from an earlier one that differs only in the sizes of its tensors."""

import contextlib
import logging
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fuser.api.options import Options
from fuser.api.signature import call_signature
from fuser.api.sources import Call, Source
from fuser.api.specialisation import Specialisation, Whereabouts
from fuser.api.watch import Watch
from fuser.errors import FuserError
from fuser.frontends.aten.resizing import Resizable
from fuser.frontends.aten.tracing import Axis
from fuser.frontends.capture import Capture
from fuser.ir.nodes import Constant
from fuser.ir.printer import format_graph
from fuser.runtime.repertoire import Repertoire
from fuser.runtime.schedule import Schedule

_log = logging.getLogger("fuser")

Sizes = dict[Axis, int]
# An untuned schedule for those sizes, if the model is known to accept them.
Planner = Callable[[Sizes], Schedule | None]

_MOST_TRACES, _MOST_REHEARSALS = 8, 8
# Towards a size that the model accepts, which shows which numbers vary and what they share.
_NUDGES = (1, -1, 2, -2, 4, 8, 16, 32, 64)
# Sizes that are rehearsed for tiles of their own are about this much apart, in elements.
_GROWTHS, _MOST_RUNGS = (6, 3), 3


def without_sizes(call: Call) -> Hashable:
    """Equal for calls that differ only in their tensors' sizes and strides."""

    def emptied(tensor: Tensor) -> Tensor:
        return torch.empty((0,) * tensor.ndim, dtype=tensor.dtype, device=tensor.device)

    return call_signature(*pytree.tree_map_only(Tensor, emptied, call))[1]


@dataclass(frozen=True)
class _Trace:
    resizable: Resizable
    weights: Whereabouts


class Resizer:
    """`first` has been compiled and tuned for its own sizes. It holds on to no model."""

    def __init__(self, first: Specialisation) -> None:
        self.first = first
        self._repertoire = Repertoire(first.plan.schedule)
        self._first_sizes = _sizes(first.call)
        self._varying: set[Axis] = set()
        self._laddered: set[Axis] = set()
        self._traces: list[_Trace] = []
        self._traces_left = _MOST_TRACES
        self._rehearsals_left = _MOST_REHEARSALS

    def resizes(self, call: Call) -> bool:
        """Whether the call's sizes differ, and not only its strides."""
        return _sizes(call) != self._first_sizes

    def capture(self, source: Source, call: Call, watch: Watch) -> Capture:
        """Only if no trace holds for these sizes does the model's Python run."""
        sizes = _sizes(call)
        self._varying |= {axis for axis, size in sizes.items() if size != self._first_sizes[axis]}
        return self._known(source, call, watch) or self._traced(source, call, watch)

    def schedule(
        self, source: Source, options: Options, call: Call, capture: Capture, watch: Watch
    ) -> Schedule:
        """Only if no binary fits does it compile, and then for other sizes too."""
        target = self.first.backend.target
        untuned = options.schedule(source, capture, target)
        if known := self._repertoire.covering(untuned):
            return known

        def planned(sizes: Sizes) -> Schedule | None:
            with contextlib.suppress(FuserError):
                if other := self._known(source, _resized(call, sizes), watch):
                    return options.schedule(source, other, target)
            return None

        kernels = self._repertoire.learn([untuned, *self._rehearsed(call, untuned, planned)])
        self.first.backend.prepare(kernels)
        for kernel in kernels:
            try:
                self.first.backend.launch(kernel, ())
            except FuserError as error:
                _log.warning("each size will need a kernel of its own: %s", error.cause)
                self._repertoire.forget(kernel)
        return self._repertoire.covering(untuned) or untuned

    def _known(self, source: Source, call: Call, watch: Watch) -> Capture | None:
        if source.is_file:
            return source.capture(call)
        tensors = call_signature(*call)[0]
        found = (t.resizable.capture(tensors, t.weights.tensors(watch)) for t in self._traces)
        return next(filter(None, found), None)

    def _traced(self, source: Source, call: Call, watch: Watch) -> Capture:
        # PyTorch traces sizes of 0 and 1 as themselves.
        symbolic = {axis for axis, size in _sizes(call).items() if size > 1} & self._varying
        if not (symbolic and self._traces_left):
            return source.capture(call)
        try:
            resizable, weights = Resizable.traced(source.model, *call, symbolic)
            capture = resizable.capture(call_signature(*call)[0], weights)
            at_first = resizable.capture(call_signature(*self.first.call)[0], weights)
        except Exception as error:  # whatever is wrong with the call itself, this will say better
            return self._untraceable(source.capture(call), error)
        # Python can tell a symbol from a number, so the trace must match one made with numbers.
        if not (capture and at_first and _alike(at_first, self.first)):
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

    def _rehearsed(self, call: Call, own: Schedule, planned: Planner) -> list[Schedule]:
        """Plans for sizes that may come: one near the call's, and some much larger and smaller."""
        if not self._rehearsals_left:
            return []
        self._rehearsals_left -= 1
        sizes = {axis: n for axis, n in _sizes(call).items() if axis in self._varying and n > 1}
        for nudge in _NUDGES:
            if near := min(sizes.values(), default=0) + nudge > 1 and planned(_moved(sizes, nudge)):
                break
        else:
            return []
        schedules = [near]
        if not self._laddered >= sizes.keys():
            self._laddered |= sizes.keys()
            for direction in (1, -1):
                schedules += _ladder(sizes, own, abs(nudge), direction, planned)
        return schedules


def _ladder(
    sizes: Sizes, own: Schedule, unit: int, way: int, planned: Planner
) -> Iterator[Schedule]:
    """Plans for ever larger or smaller sizes, for as long as those want other tiles."""
    for _ in range(_MOST_RUNGS):
        for growth in _GROWTHS:
            scaled = _scaled(sizes, growth**way, unit)
            if rung := scaled != sizes and planned(scaled):
                break
        else:
            return
        yield rung
        if _tiles(rung) == _tiles(own):
            return
        sizes, own = scaled, rung


def _tiles(schedule: Schedule) -> list[tuple[int, int]]:
    return [(step.config.rows, step.config.columns) for step in schedule.generated]


def _sizes(call: Call) -> Sizes:
    tensors = enumerate(call_signature(*call)[0])
    return {(n, axis): size for n, tensor in tensors for axis, size in enumerate(tensor.shape)}


def _moved(sizes: Sizes, by: int) -> Sizes:
    return {axis: size + by for axis, size in sizes.items()}


def _scaled(sizes: Sizes, growth: float, unit: int) -> Sizes:
    """Sizes that are nearly equal, as a cache's and its mask's are, keep their difference."""
    most_axes = max(sum(n == number for n, _ in sizes) for number, _ in sizes)
    rate, scaled = growth ** (1 / most_axes), {}
    for axis, size in sizes.items():
        least = min(other for other in sizes.values() if size - 1 <= other)
        move = math.trunc(least * (rate - 1) / unit) * unit
        scaled[axis] = size + (move if least + move > 1 else 0)
    return scaled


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
