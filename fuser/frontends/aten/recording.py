"""A traced call without the model that made it, and its import into a `Capture`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from fuser.collector import collector_paused
from fuser.errors import FuserError
from fuser.frontends.aten.importer import ExampleOf, Importer, traced_example
from fuser.frontends.aten.memory import Storage, Value, result_strides
from fuser.frontends.aten.structure import Builder
from fuser.frontends.aten.tracing import Trace
from fuser.frontends.capture import Capture
from fuser.frontends.fallbacks import Autocast, ambient_autocast
from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.nodes import Input, Node, Weight

_LITERALS = (torch.ops.aten.lift_fresh_copy.default, torch.ops.aten.lift_fresh.default)


@dataclass(frozen=True)
class Recording:
    """It holds none of the model's weights, and none of the call's arguments."""

    module: fx.GraphModule
    # For each placeholder, an argument's name, or the node of a weight or a literal.
    sources: Mapping[fx.Node, str | Node]
    places: Mapping[fx.Node, str]
    device: torch.device
    autocast: Autocast
    build_result: Builder

    @classmethod
    def of(cls, trace: Trace) -> tuple["Recording", dict[str, Tensor]]:
        """It comes with the model's tensors, by the names that it gives them."""
        module, signature = trace.program.graph_module, trace.program.graph_signature
        assert all(spec.kind == OutputKind.USER_OUTPUT for spec in signature.output_specs)
        names, weights = iter(trace.input_names), _Weights(trace)
        placeholders = zip(
            module.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
        )
        sources: dict[fx.Node, str | Node] = {
            node: next(names)
            if spec.kind == InputKind.USER_INPUT
            else weights.node(spec.target, node)
            for node, spec in placeholders
        }
        parts = (part for part in module.modules() if isinstance(part, fx.GraphModule))
        places = {node: trace.place_of(node) for part in parts for node in part.graph.nodes}
        recording = cls(
            module, sources, places, trace.device, ambient_autocast(), trace.build_result
        )
        return recording, weights.tensors

    @property
    def arguments(self) -> list[Tensor]:
        """The tensors that it was traced on."""
        return [traced_example(node) for node, s in self.sources.items() if isinstance(s, str)]

    @collector_paused()
    def imported(
        self, weights: Mapping[str, Tensor], example_of: ExampleOf = traced_example
    ) -> Capture:
        state = _State()
        values = [state.value(source, example_of(node)) for node, source in self.sources.items()]
        importer = Importer(self.device, self.autocast, self.places.__getitem__, example_of)
        results, picks = _distinct_results(importer.run(self.module, values), state.arguments)
        changes = state.changes()
        graph = Graph(state.inputs, [*(value.read() for value in results), *changes.values()])
        used = {weight.name for weight in graph.weights} | changes.keys()
        devices = enumerate(value.example.device for value in results)
        moves = {number: device for number, device in devices if device != self.device}
        return Capture(
            graph=graph,
            weights={name: tensor for name, tensor in weights.items() if name in used},
            rebuild=_rebuilder(self.build_result, picks, moves),
            result_strides=tuple(result_strides(value.example) for value in results),
            writes=tuple(changes),
        )


class _Weights:
    """Gives each tensor that a trace holds one name, and one node."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._nodes: dict[int, Weight] = {}
        self.tensors: dict[str, Tensor] = {}

    def node(self, target: str | None, placeholder: fx.Node) -> Node:
        if target is None or not isinstance(placeholder.meta["val"], Tensor):
            raise FuserError(
                "the model uses a TorchScript object, or an op with side effects",
                remedy="Compile the parts around it.",
            )
        tensor = self._trace.held(target)
        name = self._trace.state.names.get(id(tensor))
        if name is None and any(user.target in _LITERALS for user in placeholder.users):
            return ops.constant(tensor)
        if id(tensor) not in self._nodes:
            name = name or "tensor"
            if name in self.tensors:
                name = f"{name}#{len(self.tensors)}"
            self.tensors[name], self._nodes[id(tensor)] = tensor, ops.weight_like(name, tensor)
        return self._nodes[id(tensor)]


class _State:
    """The arguments and weights of a call, by position and by name, as it changes them."""

    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self.arguments: list[Value] = []
        self._first: dict[int | str, tuple[Storage, Node]] = {}

    def value(self, source: str | Node, example: Tensor) -> Value:
        if isinstance(source, str):
            self.inputs.append(ops.argument(source, example.shape, example.dtype))
            self.arguments.append(self._tracked(len(self.arguments), self.inputs[-1], example))
            return self.arguments[-1]
        if isinstance(source, Weight):
            return self._tracked(source.name, source, example)
        return Value(source, example)

    def changes(self) -> dict[int | str, Node]:
        """The new value of each that has been changed in place."""
        return {key: s.node for key, (s, first) in self._first.items() if s.node is not first}

    def _tracked(self, key: int | str, node: Node, example: Tensor) -> Value:
        value = Value(node, example, self._first[key][0] if key in self._first else None)
        self._first[key] = value.storage, node
        return value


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


def _rebuilder(
    build: Builder, picks: Sequence[int], moves: dict[int, torch.device]
) -> Callable[[Sequence[Tensor], Sequence[Tensor]], Any]:
    def rebuild(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> Any:
        if moves:
            results = [t.to(moves.get(n, t.device)) for n, t in enumerate(results)]
        tensors = (*arguments, *results)
        return build([tensors[pick] for pick in picks])

    return rebuild
