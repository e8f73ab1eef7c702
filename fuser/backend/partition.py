"""A partition: a run of a graph's nodes that one plan serves, and `backward()` recomputes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.backend.nodes import info, requires_grad, run, storages
from fuser.backend.runner import Session
from fuser.backend.source import PartitionTrace, Refused
from fuser.compat import dynamo
from fuser.frontends.fallbacks import autocasting

Results = tuple[Tensor, ...]


class Partition:
    """A function from a trace's inputs to its outputs. `written` is all that the graph changes."""

    def __init__(self, trace: PartitionTrace, written: set[int], session: Callable[[], Session]):
        self.trace, self._session = trace, session
        self._without_grad = [n for n in trace.slots if not requires_grad(trace.inputs[n])]
        self._is_differentiable = any(map(requires_grad, trace.outputs))
        self._constant = {n for n in trace.static if not storages([trace.inputs[n]]) & written}

    def run(self, *inputs: Any) -> Results:
        try:
            if dynamo.is_transforming():  # kernels would drop tangents and batch axes
                return self.in_pytorch(inputs)
            if not (self._is_differentiable or torch.is_grad_enabled()):
                return self.fused(inputs)
            # Memory that inputs share may have spread a history that Dynamo did not see.
            if any(inputs[position].requires_grad for position in self._without_grad):
                return self.in_pytorch(inputs)
            with torch.set_grad_enabled(self._is_differentiable):
                if not self._is_differentiable:
                    return self.fused(inputs)
                # Whatever changes an input from now on, `backward()` needs it as it is.
                slots, constant = self.trace.slots, self._constant
                kept = (inputs[n] if n in constant else inputs[n].clone() for n in slots)
                return _Recomputed.apply(self, inputs, *kept)
        except Refused:
            return self.in_pytorch(inputs)

    def fused(self, inputs: Sequence[Any]) -> Results:
        return self._session().run(self.trace, inputs)

    def in_pytorch(self, inputs: Sequence[Any]) -> Results:
        values = dict(zip(self.trace.inputs, inputs, strict=True))
        for node in self.trace.nodes:
            with torch.set_grad_enabled(info(node).grad), autocasting(info(node).autocast):
                values[node] = run(node, values)
        return tuple(values[node] for node in self.trace.outputs)


class _Recomputed(torch.autograd.Function):
    """A partition's results from its plan, with the gradients of a second run in PyTorch."""

    @staticmethod
    def forward(context: Any, partition: Partition, inputs: Any, *kept: Tensor) -> Results:
        results, context.partition = partition.fused(inputs), partition
        context.numbers = [None if isinstance(x, Tensor) else x for x in inputs]
        context.save_for_backward(*kept)
        pairs = zip(results, partition.trace.outputs, strict=True)
        context.mark_non_differentiable(*(y for y, node in pairs if not requires_grad(node)))
        context.set_materialize_grads(False)
        return results

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        trace, inputs = context.partition.trace, list(context.numbers)
        with torch.enable_grad():
            # Stopping at a view keeps an input's own hooks from running twice.
            kept = [x.view_as(x) for x in context.saved_tensors]
            for n, x in zip(trace.slots, kept, strict=True):
                inputs[n] = x.clone() if n in trace.written else x
            pairs = zip(context.partition.in_pytorch(inputs), gradients, strict=True)
            seeds = {y: seed for y, seed in pairs if seed is not None and y.requires_grad}
        needed = [x for x in kept if x.requires_grad]
        options: Any = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
        found = iter(torch.autograd.grad([*seeds], needed, [*seeds.values()], **options))
        return None, None, *(next(found) if x.requires_grad else None for x in kept)
