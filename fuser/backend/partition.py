"""A partition: a run of a graph's nodes that one plan serves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.backend.gradients import Recomputed, Results
from fuser.backend.nodes import info, requires_grad, run, storages
from fuser.backend.runner import Session
from fuser.backend.source import PartitionTrace, Refused
from fuser.compat import dynamo
from fuser.frontends.fallbacks import autocasting


class Partition:
    """A function from a trace's inputs to its outputs. `written` is all that the graph changes."""

    def __init__(self, trace: PartitionTrace, written: set[int], session: Callable[[], Session]):
        self._trace, self._session = trace, session
        self._without_grad = [n for n in trace.slots if not requires_grad(trace.inputs[n])]
        self._requires_grad = list(map(requires_grad, trace.outputs))
        self._is_differentiable = any(self._requires_grad)
        self._constant = {n for n in trace.static if not storages([trace.inputs[n]]) & written}

    def run(self, *inputs: Any) -> Results:
        try:
            if dynamo.is_transforming():  # kernels would drop tangents and batch axes
                return self._in_pytorch(inputs)
            if not (self._is_differentiable or torch.is_grad_enabled()):
                return self._fused(inputs)
            # Memory that inputs share may have spread a history that Dynamo did not see.
            if any(inputs[position].requires_grad for position in self._without_grad):
                return self._in_pytorch(inputs)
            with torch.set_grad_enabled(self._is_differentiable):
                return self._recomputed(inputs) if self._is_differentiable else self._fused(inputs)
        except Refused:
            return self._in_pytorch(inputs)

    def _fused(self, inputs: Sequence[Any]) -> Results:
        return self._session().run(self._trace, inputs)

    def _recomputed(self, inputs: Sequence[Any]) -> Results:
        def again(kept: Sequence[Any]) -> Results:
            fresh = [x.clone() if n in self._trace.written else x for n, x in enumerate(kept)]
            return self._in_pytorch(fresh)

        # Whatever changes an input from now on, `backward()` needs it as it is.
        kept = (
            x.clone() if isinstance(x, Tensor) and n not in self._constant else x
            for n, x in enumerate(inputs)
        )
        return Recomputed.apply(lambda: self._fused(inputs), again, self._requires_grad, *kept)

    def _in_pytorch(self, inputs: Sequence[Any]) -> Results:
        values = dict(zip(self._trace.inputs, inputs, strict=True))
        for node in self._trace.nodes:
            with torch.set_grad_enabled(info(node).grad), autocasting(info(node).autocast):
                values[node] = run(node, values)
        return tuple(values[node] for node in self._trace.outputs)
