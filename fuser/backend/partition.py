"""A partition: a run of a graph's nodes that one plan serves."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fuser.backend.gradients import Recomputed, Results
from fuser.backend.nodes import info, requires_grad, run, storages
from fuser.backend.runner import Session
from fuser.backend.source import PartitionTrace, Refused
from fuser.compat import dynamo


class Partition:
    """A function from the values of `inputs` to those of `outputs`.

    `earlier` are the nodes that have values by then, and `written` all that the graph overwrites.
    """

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        earlier: Iterable[fx.Node],
        written: set[int],
        session: Callable[[], Session],
    ) -> None:
        self._nodes, self._outputs, self._session = nodes, outputs, session
        self._trace = PartitionTrace(nodes, outputs, earlier)
        self.inputs = self._trace.inputs
        self._without_grad = [n for n in self._trace.slots if not requires_grad(self.inputs[n])]
        self._requires_grad = list(map(requires_grad, outputs))
        self._is_differentiable = any(self._requires_grad)
        self._constant = {n for n in self._trace.static if not storages([self.inputs[n]]) & written}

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
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self._nodes:
            with info(node).modes.applied():
                values[node] = run(node, values)
        return tuple(values[node] for node in self._outputs)
