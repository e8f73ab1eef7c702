"""The record that a frontend keeps while it lowers a program: weights, checks and writes."""

from collections import ChainMap
from typing import Any

import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.checks import Check
from fuser.frontends.weights import Finder
from fuser.ir import ops
from fuser.ir.graph import upstream
from fuser.ir.index import Shape
from fuser.ir.nodes import Fill, Input, Node, Weight
from fuser.ir.reference import evaluate_nodes

# Passes can see the values of literals this small. Integers are often tables of indices.
_MOST_LITERAL_FLOATS = 16
_MOST_LITERAL_INTEGERS = 1 << 16
_MOST_EVALUATED = 1 << 30
_LONGEST_LIST = 4096


class Trace:
    """The state of one lowering. `loaded` holds the weights that any lowering of it has read."""

    def __init__(self, loaded: dict[str, Tensor]) -> None:
        self._loaded = loaded
        self.hidden_inputs: dict[Input, Tensor] = {}
        self.checks: list[Check] = []
        # The new value of each argument that the program changes in place.
        self.writes: dict[Input, Node] = {}
        # The weights in files. All are loaded together, since another size may need any of them.
        self.stored: dict[str, Weight] = {}
        self._weights: dict[str, tuple[Weight, Finder]] = {}
        self._inline: dict[Node, Tensor] = {}
        # What `value_of` has failed on, so that asking often does not walk the graph often.
        self._unknown: dict[bool, set[Node]] = {False: set(), True: set()}

    def weight(self, name: str, shape: Shape, dtype: torch.dtype, find: Finder) -> Weight:
        """A weight whose values `find` gives when a run needs them. A name is always one node."""
        weight, _ = self._weights.setdefault(name, (ops.weight(name, shape, dtype), find))
        if (weight.shape, weight.dtype) != (tuple(shape), dtype):
            raise FuserError(f"the weight {name!r} is declared with two different types")
        self.stored[name] = weight
        return weight

    def inline_weight(self, name: str, data: Tensor) -> Weight:
        """A weight written in the program. A splat is spread out only when a run needs it."""
        weight = self.weight(name, tuple(data.shape), data.dtype, lambda _: data.contiguous())
        self._inline[self.stored.pop(name)] = data
        return weight

    def literal(self, name: str, data: Tensor) -> Node:
        """A fill if `data` has strides of zero, a constant if it is small, or else a weight."""
        if data.numel() and not any(data.stride()):
            return ops.full(data.shape, data[(0,) * data.dim()].item(), data.dtype)
        most = _MOST_LITERAL_FLOATS if data.is_floating_point() else _MOST_LITERAL_INTEGERS
        return ops.constant(data) if data.numel() <= most else self.inline_weight(name, data)

    def run_time(self, data: Tensor) -> Input:
        """`data` as a value that no pass can see, so that kernels compute what follows from it."""
        node = ops.argument(f"hidden{len(self.hidden_inputs)}", data.shape, data.dtype)
        self.hidden_inputs[node] = data.contiguous()
        return node

    def value_of(self, node: Node, *, through_hidden: bool = False) -> Tensor | None:
        """The node's value, if it follows from the program's text alone."""
        known = ChainMap[Any, Tensor](self._inline, self.hidden_inputs if through_hidden else {})
        unknown = self._unknown[through_hidden]
        for step in upstream([node], stop=unknown.__contains__):
            is_given = isinstance(step, Input | Weight) and step not in known
            if is_given or step.numel > _MOST_EVALUATED or not unknown.isdisjoint(step.operands):
                unknown.add(step)
        if node in unknown:
            return None
        return evaluate_nodes([node], {n: known[n] for n in upstream([node]) if n in known})[0]

    def folded(self, node: Node) -> Node:
        """A loop's counter as its value, so that no iteration recomputes those before it."""
        known = self.value_of(node) if node.numel == 1 and node.operands else None
        return node if known is None else ops.full(node.shape, known.item(), node.dtype)

    def numbers(self, node: Node, role: str) -> list[Any]:
        """The elements of a size, an axis or the like. Weight files are read if they have to be."""
        if node.numel > _LONGEST_LIST:
            raise FuserError(f"its `{role}` is not a number or a short list of them")
        if isinstance(node, Fill):
            return [node.value] * node.numel
        steps = upstream([node])
        if any(isinstance(step, Input) or step.numel > _MOST_EVALUATED for step in steps):
            raise FuserError(
                f"its `{role}` is known only at run time, which is not supported",
                remedy="It must be a constant, or follow from the inputs' shapes.",
            )
        weights: dict[Node, Tensor] = {
            step: self.load(step) for step in steps if isinstance(step, Weight)
        }
        return evaluate_nodes([node], weights)[0].flatten().tolist()

    def load(self, weight: Weight) -> Tensor:
        """The weight's values. They are read once, so a later size never returns to the file."""
        if weight.name not in self._loaded:
            self._loaded.setdefault(weight.name, self.find(weight))
        return self._loaded[weight.name]

    def find(self, weight: Weight) -> Tensor:
        """As `load`, but they are not kept."""
        return self._weights[weight.name][1](weight)
