"""The forward pass runs on fuser's kernels, and `backward()` runs it again in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.backend.roles import Function, Roles


@torch.enable_grad()
def with_gradients(
    fused: Callable[[Sequence[Any]], tuple[Tensor, ...]],
    function: Function,
    roles: Roles,
    inputs: Sequence[Any],
) -> tuple[Tensor, ...]:
    # Whatever changes an input from now on, the piece included, `backward()` needs it as it is.
    kept = [
        x.clone() if isinstance(x, Tensor) and n not in roles.constant else x
        for n, x in enumerate(inputs)
    ]
    recorded = [n for n in sorted(roles.recorded) if not _is_learnable_leaf(inputs[n])]

    def forward() -> tuple[Tensor, ...]:
        return (*fused(inputs), *(inputs[n].clone() for n in recorded))

    def again(kept: Sequence[Any]) -> tuple[Tensor, ...]:
        fresh = [x.clone() if n in roles.written else x for n, x in enumerate(kept)]
        return (*function(fresh, True), *(fresh[n] for n in recorded))

    results = _Recomputed.apply(forward, again, roles.learning, *kept)
    for position, value in zip(recorded, results[len(roles.learning) :], strict=True):
        inputs[position].copy_(value)  # it has this value already, and now has its history
    return results[: len(roles.learning)]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        forward: Callable[[], tuple[Tensor, ...]],
        again: Callable[[Sequence[Any]], tuple[Tensor, ...]],
        learning: Sequence[bool],
        *kept: Any,
    ) -> tuple[Tensor, ...]:
        results = forward()
        context.again = again
        context.numbers = [None if isinstance(x, Tensor) else x for x in kept]
        context.save_for_backward(*(x if isinstance(x, Tensor) else None for x in kept))
        context.mark_non_differentiable(*(t for t, is_so in zip(results, learning) if not is_so))  # noqa: B905
        context.set_materialize_grads(False)
        return results

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = context.needs_input_grad[3:]
        with torch.enable_grad():
            # Stopping at a view keeps an input's own hooks from running twice.
            kept = [
                number
                if tensor is None
                else tensor.view_as(tensor)
                if is_needed
                else tensor.detach()
                for tensor, number, is_needed in zip(
                    context.saved_tensors, context.numbers, needed, strict=True
                )
            ]
            pairs = [
                (result, gradient)
                for result, gradient in zip(context.again(kept), gradients, strict=True)
                if gradient is not None and result.requires_grad
            ]
        found = iter(
            torch.autograd.grad(
                [result for result, _ in pairs],
                [x for x, is_needed in zip(kept, needed, strict=True) if is_needed],
                [gradient for _, gradient in pairs],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return None, None, None, *(next(found) if is_needed else None for is_needed in needed)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_learnable_leaf(tensor: Tensor) -> bool:
    return base_of(tensor).is_leaf and base_of(tensor).requires_grad
