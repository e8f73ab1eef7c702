"""Support for truncated text, in any format."""

from collections.abc import Sequence

from fuser.errors import FuserError
from fuser.frontends.source import Source
from fuser.ir.graph import upstream
from fuser.ir.nodes import Input, Node


class CutOff(FuserError):
    """The error for text that ends before its program does."""

    def __init__(self, source: Source) -> None:
        super().__init__(
            "the file is cut off here, before the program ends",
            place=source.place(len(source.text.rstrip())),
            remedy="Get the whole file, or pass --partial (partial=True) to read what is complete.",
        )

    @property
    def notice(self) -> str:
        return (
            f"{self.place}: the file is cut off here; the values that nothing uses stand as results"
        )


def computed(unused: Sequence[Node]) -> list[Node]:
    """Those that depend on an input. The rest are weights and blanks meant for the lost ops."""
    varying: set[Node] = set()
    for node in upstream(unused):
        if isinstance(node, Input) or not varying.isdisjoint(node.operands):
            varying.add(node)
    return [node for node in dict.fromkeys(unused) if node in varying]
