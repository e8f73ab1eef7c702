"""A trace: the ATen ops of one call, without the model that made them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuser.collector import collector_paused
from fuser.frontends.aten.importer import Importer, as_traced
from fuser.frontends.aten.memory import Value, result_strides
from fuser.frontends.aten.recorder import Op, Slot
from fuser.frontends.capture import Capture
from fuser.guards.structure import TENSOR, Spec, unflatten
from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.nodes import Node, Weight


@dataclass(frozen=True)
class Trace:
    """Ops from `arguments` and `weights` to `outputs`. It holds no real argument or weight."""

    ops: Sequence[Op]
    # Each with its name. A tensor that is passed twice has one slot.
    arguments: Sequence[tuple[str, Slot]]
    weights: Mapping[Slot, Weight]
    outputs: Sequence[Slot]
    device: torch.device
    # The structure of the call's result, if that is not just the outputs.
    result: Spec | None = None

    @collector_paused()
    @torch.inference_mode(False)
    def imported(
        self, weights: Mapping[str, Tensor], concrete: Callable[[Any], Any] = as_traced
    ) -> Capture:
        """The graph. `concrete` gives symbolic examples and numbers the sizes of one call."""
        inputs, values, first = [], dict[Slot, Value](), dict[int | str, tuple[Value, Node]]()
        for position, (name, slot) in enumerate(self.arguments):
            example = concrete(slot.example)
            inputs.append(node := ops.argument(name, example.shape, example.dtype))
            if slot not in values:
                values[slot] = Value(node, example)
                first[position] = values[slot], node
        for slot, weight in self.weights.items():
            values[slot] = Value(weight, concrete(slot.example))
            first[weight.name] = values[slot], weight
        returned = Importer(self.device, concrete).run(self.ops, values, self.outputs)
        results, picks = _distinct_results(returned, [values[s] for _, s in self.arguments])
        changes = {k: v.storage.node for k, (v, old) in first.items() if v.storage.node is not old}
        graph = Graph(inputs, [*(value.read() for value in results), *changes.values()])
        used = {weight.name for weight in graph.weights} | changes.keys()
        devices = enumerate(value.example.device for value in results)
        moves = {number: device for number, device in devices if device != self.device}
        return Capture(
            graph=graph,
            weights={name: tensor for name, tensor in weights.items() if name in used},
            rebuild=_Rebuilder(self.result, picks[: len(self.outputs)], moves),
            result_strides=tuple(result_strides(value.example) for value in results),
            writes=tuple(changes),
        )


def _distinct_results(
    returned: Sequence[Value], arguments: Sequence[Value]
) -> tuple[list[Value], list[int]]:
    """The results to compute, and the place of each returned tensor in `(*arguments, *results)`."""
    known, picks = list(arguments), []
    places = {(v.storage, v.layout, v.example.dtype): n for n, v in enumerate(known)}
    for value in returned:
        picks.append(
            places.setdefault((value.storage, value.layout, value.example.dtype), len(known))
        )
        if picks[-1] == len(known):
            known.append(value)
    return known[len(arguments) :], picks


@dataclass(frozen=True)
class _Rebuilder:
    """A `Capture.rebuild`. `moves` has the results that belong on another device than the plan."""

    result: Spec | None
    picks: Sequence[int]
    moves: dict[int, torch.device]

    def __call__(self, results: Sequence[Tensor], arguments: Sequence[Tensor]) -> Any:
        if self.moves:
            results = [t.to(self.moves.get(n, t.device)) for n, t in enumerate(results)]
        tensors = (*arguments, *results)
        if self.result == TENSOR:
            return tensors[self.picks[0]]
        picked = [tensors[pick] for pick in self.picks]
        if self.result is None:
            return tuple(picked)
        return unflatten(self.result, picked, getattr(arguments, "objects", ()))
