"""The MIL ops that run in PyTorch. Saved builds name them, so their schemas can never change."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
}


def _registered(function: Callable[..., Any]) -> Any:
    """Not `custom_op`, whose first call imports Dynamo."""
    name = f"fuser::{function.__name__}"
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(name, "default", function)
    return getattr(torch.ops.fuser, function.__name__).default


@_registered
def mil_argsort(x: Tensor, axis: int, ascending: bool) -> Tensor:
    return x.argsort(dim=axis, descending=not ascending, stable=True).int()


@_registered
def mil_topk(x: Tensor, k: int, axis: int, ascending: bool) -> list[Tensor]:
    top, positions = x.topk(k, axis, largest=not ascending)
    return [top, positions.int()]


@_registered
def mil_lstm(
    driven: Tensor,
    h: Tensor,
    c: Tensor,
    weight: Tensor,
    peepholes: Tensor,
    recurrent_activation: str,
    cell_activation: str,
    activation: str,
    clip: float | None,
) -> list[Tensor]:
    """The recurrence. Its gates are ordered input, forget, output, cell."""
    gate, candidate, output = (
        ACTIVATIONS[name] for name in (recurrent_activation, cell_activation, activation)
    )
    dtype = h.dtype
    h, c, weight, peepholes = (x.to(driven.dtype) for x in (h, c, weight, peepholes))
    to_input, to_forget, to_output = peepholes.chunk(3)
    sequence = []
    for step in driven:
        i, f, o, z = torch.addmm(step, h, weight.T).chunk(4, 1)
        c = gate(f + to_forget * c) * c + gate(i + to_input * c) * candidate(z)
        if clip is not None:
            c = c.clamp(-clip, clip)
        h = gate(o + to_output * c) * output(c)
        sequence.append(h)
    return [result.to(dtype) for result in (torch.stack(sequence), h, c)]
