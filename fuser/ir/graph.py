"""A program as a networkx graph of nodes."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import networkx as nx

from fuser.ir.nodes import Input, Node, Weight, originating


class Graph:
    """A dataflow graph: the nodes that `outputs` depend on, and so no dead code.

    Iteration is in topological order.
    """

    def __init__(self, inputs: Sequence[Input], outputs: Sequence[Node]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self._nodes = upstream((*inputs, *outputs))

    @cached_property
    def digraph(self) -> nx.MultiDiGraph:
        """An edge from each operand to its user, keyed by the operand's position."""
        digraph = nx.MultiDiGraph()
        for node in self:
            digraph.add_node(node)
            for position, operand in enumerate(node.operands):
                digraph.add_edge(operand, node, position)
        return digraph

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def users(self, node: Node) -> list[Node]:
        return list(self.digraph.successors(node))

    @property
    def weights(self) -> list[Weight]:
        return [node for node in self if isinstance(node, Weight)]

    def rewritten(
        self, rule: Callable[[Node], Node], only: Container[Node] | None = None
    ) -> "Graph":
        """A graph with `rule(node)` for each node. The rule sees operands already rewritten."""
        new: dict[Node, Node] = {}
        for node in self:
            new[node] = with_operands(node, map(new.__getitem__, node.operands))
            if only is None or node in only:
                with originating(node.origin):
                    new[node] = rule(new[node])
        outputs = tuple(new[node] for node in self.outputs)
        return self if outputs == self.outputs else Graph(self.inputs, outputs)


def with_operands(node: Node, operands: Iterable[Node]) -> Node:
    operands = tuple(operands)
    return node if operands == node.operands else replace(node, operands=operands)


def upstream(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """`roots` and what they depend on, operands first. A `stop` node is listed but not entered."""
    # Models are deeper than Python's recursion limit.
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack += [(operand, False) for operand in node.operands[::-1]]
    return order
