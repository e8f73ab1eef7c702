"""Gradients by recomputation: the forward pass is a plan, and `backward()` reruns it in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Results = tuple[Tensor, ...]


class Recomputed(torch.autograd.Function):
    """The results of `forward()`, with the gradients of `again(kept)`."""

    @staticmethod
    def forward(
        context: Any,
        forward: Callable[[], Results],
        again: Callable[[Sequence[Any]], Results],
        requires_grad: Sequence[bool],
        *kept: Any,
    ) -> Results:
        results, context.again = forward(), again
        context.numbers = [None if isinstance(x, Tensor) else x for x in kept]
        context.save_for_backward(*(x if isinstance(x, Tensor) else None for x in kept))
        pairs = zip(results, requires_grad, strict=True)
        context.mark_non_differentiable(*(result for result, is_so in pairs if not is_so))
        context.set_materialize_grads(False)
        return results

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, saved = context.needs_input_grad[3:], context.saved_tensors
        with torch.enable_grad():
            # Stopping at a view keeps an input's own hooks from running twice.
            kept = [
                number if x is None else x.view_as(x) if is_needed else x.detach()
                for x, number, is_needed in zip(saved, context.numbers, needed, strict=True)
            ]
            pairs = zip(context.again(kept), gradients, strict=True)
            seeds = {y: seed for y, seed in pairs if seed is not None and y.requires_grad}
        inputs = [x for x, is_needed in zip(kept, needed, strict=True) if is_needed]
        options = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
        found = iter(torch.autograd.grad([*seeds], inputs, [*seeds.values()], **options))
        return None, None, None, *(next(found) if is_needed else None for is_needed in needed)
