"""Backward slices: what computing an element involves, down to values that are already there."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from fuser.ir import ops
from fuser.ir.bounds import NEVER, inside
from fuser.ir.graph import upstream
from fuser.ir.index import as_index, compose, variable
from fuser.ir.matching import Element, is_widening, reduced_element
from fuser.ir.nodes import Concat, Constant, Gather, Input, Map, Node, Reduce, View, Weight


def is_leaf(node: Node) -> bool:
    """Whether the value is in memory before any kernel runs."""
    return isinstance(node, Input | Weight | Constant)


def is_free(node: Node) -> bool:
    """Whether the node is only a way of reading its source."""
    return isinstance(node, View) or is_widening(node)


def arguments(element: Element) -> Iterator[Element]:
    """The elements that a view, map, concatenation, gather or unrolled reduction is made from."""
    node, point = element
    match node:
        case Map():
            yield from (Element(operand, point) for operand in node.operands)
        case View():
            yield Element(node.source, compose(node.index, point))
        case Concat():
            for part, start in ops.concat_parts(node):
                at = (*point[: node.axis], point[node.axis] - start, *point[node.axis + 1 :])
                if inside(at, part.shape) != NEVER:
                    yield Element(part, at)
        case Gather():
            yield from (Element(positions, point) for positions in node.operands[1:])
            at = tuple(
                variable("gathered", size) if index is None else compose((index,), point)[0]
                for index, size in zip(node.index, node.source.shape, strict=True)
            )
            yield Element(node.source, at)
        case Reduce():
            for taps in itertools.product(*(range(node.source.shape[axis]) for axis in node.axes)):
                yield reduced_element(node, point, tuple(map(as_index, taps)))


@dataclass
class BackwardSlice:
    """The elements that some roots depend on: `reads` where the walk stopped, `inner` between."""

    reads: list[Element] = field(default_factory=list)
    inner: list[Element] = field(default_factory=list)
    depth: int = 0
    stop: Callable[[Node], bool] = is_leaf

    @classmethod
    def of(cls, roots: Iterable[Element], stop: Callable[[Node], bool]) -> "BackwardSlice":
        backward, depths = cls(stop=lambda node: is_leaf(node) or stop(node)), dict[Element, int]()

        def visit(element: Element) -> int:
            if element not in depths:
                if backward.stop(element.node):
                    backward.reads.append(element)
                    depths[element] = 0
                else:
                    depths[element] = 1 + max(map(visit, arguments(element)), default=0)
                    backward.inner.append(element)
            return depths[element]

        backward.depth = max(map(visit, roots), default=0)
        return backward

    @property
    def dependencies(self) -> list[Node]:
        """The nodes in `reads`, and those behind parts of a concatenation that it never selects.

        A group takes those as inputs too, since it is made of whole nodes.
        """
        joined = [node for node, _ in self.inner if isinstance(node, Concat)]
        behind = filter(self.stop, upstream(joined, self.stop)) if joined else ()
        return list(dict.fromkeys([*(node for node, _ in self.reads), *behind]))

    @property
    def work(self) -> int:
        """The ops that it takes for one element."""
        working = (node for node, _ in self.inner if node.operands and not is_free(node))
        return sum(
            node.count if isinstance(node, Reduce) and not node.carried else 1 for node in working
        )

    @property
    def carries_statistics(self) -> bool:
        return any(isinstance(node, Reduce) and node.carried for node, _ in self.inner)
