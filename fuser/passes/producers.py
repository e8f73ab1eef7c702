"""Foresees which contraction's epilogue will compute a value."""

from fuser.ir.graph import upstream
from fuser.ir.matching import Element
from fuser.ir.nodes import Attention, Contract, Map, Node, Opaque, Reduce, View


class Producers:
    """For each value, the anchor that fusion will give it to: the one with the longest path."""

    def __init__(self) -> None:
        # For each node, that path's length in anchors, and the anchor.
        self._latest: dict[Node, tuple[int, Node]] = {}

    def product_under(self, element: Element) -> tuple[Contract, Element] | None:
        """The contraction, and its element that this one is computed from."""
        for node in upstream([element.node], stop=self._latest.__contains__):
            if node not in self._latest:
                self._latest[node] = self._found(node)
        _, anchor = self._latest[element.node]
        if not isinstance(anchor, Contract) or anchor.numel != element.node.numel:
            return None
        while isinstance((element := element.unviewed()).node, Map):
            operands = element.node.operands
            element = Element(
                next(o for o in operands if self._latest[o][1] is anchor), element.point
            )
        return (anchor, element) if element.node is anchor and anchor.uses_tensor_cores else None

    def _found(self, node: Node) -> tuple[int, Node]:
        below = [self._latest[operand] for operand in node.operands]
        # A small product, such as a time embedding's, is only broadcast into a larger one.
        whole = [
            each
            for each in below
            if not isinstance(each[1], Contract) or each[1].numel >= node.numel
        ]
        length = max((length for length, _ in below), default=0)
        _, anchor = max(whole, key=lambda latest: latest[0], default=(0, node))
        if isinstance(node, Contract | Attention | Reduce | Opaque):
            return length + 1, node
        return length, anchor if isinstance(node, Map | View) else node
