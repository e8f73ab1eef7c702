"""`RNN`, `GRU` and `LSTM`, unrolled. The inputs' part of every step is one matmul."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fuser.frontends.onnx.table.control import require_steps, stacked
from fuser.frontends.onnx.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.attributes import chosen
from fuser.frontends.oplib.contractions import linear
from fuser.frontends.oplib.shapes import split
from fuser.ir import ops
from fuser.ir.nodes import Node

_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "Sigmoid": partial(ops.apply, "sigmoid"),
    "Tanh": partial(ops.apply, "tanh"),
    "Relu": ops.relu,
}
_USUAL_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}


@dataclass(frozen=True)
class _Cell:
    """One direction's recurrent weights. Each method takes the inputs' part and the states."""

    weight: Node
    bias: Node
    peepholes: Node | None
    activations: list[Callable[[Node], Node]]
    linear_before_reset: bool

    def rnn(self, driven: Node, h: Node) -> list[Node]:
        return [self.activations[0](ops.add(driven, linear(h, self.weight, self.bias)))]

    def gru(self, driven: Node, h: Node) -> list[Node]:
        (gate, candidate), width = self.activations, h.shape[1]
        weights, biases, inputs = (
            split(x, [2 * width, width], axis)
            for x, axis in ((self.weight, 0), (self.bias, 0), (driven, 1))
        )
        update, reset = split(gate(ops.add(inputs[0], linear(h, weights[0], biases[0]))), width, 1)
        if self.linear_before_reset:
            recalled = ops.mul(reset, linear(h, weights[1], biases[1]))
        else:
            recalled = linear(ops.mul(reset, h), weights[1], biases[1])
        new = candidate(ops.add(inputs[1], recalled))
        return [ops.add(ops.mul(ops.sub(1, update), new), ops.mul(update, h))]

    def lstm(self, driven: Node, h: Node, c: Node) -> list[Node]:
        (gate, candidate, output), width = self.activations, h.shape[1]
        i, o, f, z = split(ops.add(driven, linear(h, self.weight, self.bias)), width, 1)

        def gated(x: Node, number: int, cell: Node) -> Node:
            if self.peepholes:
                x = ops.add(x, ops.mul(ops.narrow(self.peepholes, 0, number * width, width), cell))
            return gate(x)

        c = ops.add(ops.mul(gated(f, 2, c), c), ops.mul(gated(i, 0, c), candidate(z)))
        return [ops.mul(gated(o, 1, c), output(c)), c]


def _recurrence(
    kind: str,
    x: Node,
    from_input: Node,
    from_hidden: Node,
    bias: Node | None = None,
    lengths: list[int] | None = None,
    h: Node | None = None,
    c: Node | None = None,
    peepholes: Node | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: bool = False,
    linear_before_reset: bool = False,
    input_forget: bool = False,
) -> list[Node]:
    passes = chosen(direction, {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]})
    x, (_, gates, width) = ops.transpose(x, 0, layout), from_hidden.shape
    require_steps(x.shape[0])
    require(set(lengths or ()) <= {x.shape[0]}, "its sequences differ in length")
    require(not input_forget, "it couples its gates")
    usual = _USUAL_ACTIVATIONS[kind]
    functions = [chosen(name, _ACTIVATIONS) for name in activations or usual * len(passes)]
    blank = ops.full((len(passes), x.shape[1], width), 0, x.dtype)
    initial = [ops.transpose(s, 0, layout) if s else blank for s in (h, c)[: 1 + (kind == "LSTM")]]
    biases = split(bias or ops.full((len(passes), 2 * gates), 0, x.dtype), gates, 1)
    results = []
    for number, order in enumerate(passes):
        own = partial(ops.select, axis=0, position=number)
        used = functions[number * len(usual) : (number + 1) * len(usual)]
        cell = _Cell(
            own(from_hidden),
            own(biases[1]),
            peepholes and own(peepholes),
            used,
            linear_before_reset,
        )
        driven, states = linear(x, own(from_input), own(biases[0])), list(map(own, initial))
        sequence = []
        for step in range(x.shape[0])[::order]:
            states = getattr(cell, kind.lower())(ops.select(driven, 0, step), *states)
            sequence.append(states[0])
        results.append([stacked(sequence[::order], layout), *states])
    sequences, *finals = zip(*results, strict=True)
    return [stacked(sequences, 1 + layout), *(stacked(final, layout) for final in finals)]


for _kind in _USUAL_ACTIVATIONS:
    lowers(_kind)(partial(_recurrence, _kind))
