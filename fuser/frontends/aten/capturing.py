"""From a PyTorch model and the arguments of one call to a `Capture`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from fuser.errors import FuserError
from fuser.frontends.aten.attributes import Attributes, assigned
from fuser.frontends.aten.exported import as_module
from fuser.frontends.aten.state import joined
from fuser.frontends.aten.tracing import Tracer
from fuser.frontends.capture import Capture
from fuser.ir.graph import Graph
from fuser.ir.printer import format_graph


@torch.inference_mode(False)  # inference tensors keep no count of their changes
def capture(
    model: Callable[..., Any] | ExportedProgram, args: tuple, kwargs: dict[str, Any]
) -> Capture:
    """What `model(*args, **kwargs)` computes, under the present autocast state."""
    if isinstance(model, ExportedProgram):
        model = as_module(model)
    trace = Tracer(model, args, kwargs)
    captured = _imported(trace)
    changed = trace.new_attributes
    numbers = {slot: new for slot, new in changed.items() if not isinstance(new, Tensor)}
    tensors = {
        slot: torch.empty(new.shape, dtype=new.dtype, device="meta")
        for slot, new in changed.items()
        if slot not in numbers
    }

    def following(attributes: Attributes) -> Capture:
        with assigned(attributes):
            return _imported(Tracer(model, args, kwargs))

    def differs(other: Capture) -> bool:
        return format_graph(other.graph) != format_graph(captured.graph)

    def remembered(*args: Any, **kwargs: Any) -> list[Tensor]:
        model(*args, **kwargs)
        return [vars(module)[name] * 1 for module, name in tensors]

    if numbers and differs(following(numbers)):
        raise _unkept_state(
            trace,
            numbers,
            "a Python number, list or dict that a call changes",
            "Keep it in a buffer, or pass it as an argument. If only the first call changes it, "
            "call the model once before compiling it.",
        )
    # A tensor that is made once, and not from the arguments, is only a cache.
    if tensors and differs(second := following(tensors)):
        graph = _imported(Tracer(remembered, args, kwargs)).graph
        graph = Graph(graph.inputs, graph.outputs[: len(tensors)])  # without its effects
        if len(second.writes) > len(captured.writes) or any(map(graph.users, graph.inputs)):
            remedy = "Call the model once before compiling it, or make the tensor a buffer."
            raise _unkept_state(
                trace, tensors, "a tensor that its first call leaves behind", remedy
            )
    return captured


def _unkept_state(trace: Tracer, attributes: Attributes, what: str, remedy: str) -> FuserError:
    paths = (joined(trace.state.names.get(id(module), ""), name) for module, name in attributes)
    return FuserError(
        f"what the model computes depends on {what}", place=", ".join(paths), remedy=remedy
    )


def _imported(trace: Tracer) -> Capture:
    return trace.trace.imported(trace.weights)
