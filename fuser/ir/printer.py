"""The printer: a graph as text, one node a line."""

from typing import Any

from fuser.ir.graph import Graph
from fuser.ir.nodes import Node, TorchCall
from fuser.ir.scalar import type_name


def format_graph(graph: Graph) -> str:
    names = {node: f"%{number}" for number, node in enumerate(graph)}
    lines = []
    for node, name in names.items():
        arguments = [names[operand] for operand in node.operands] + format_attributes(node)
        line = (
            f"{name}: {format_type(node)} = {type(node).__name__.lower()}({', '.join(arguments)})"
        )
        lines.append(f"{line}  # {node.origin.op}" if node.origin.op else line)
    return "\n".join([*lines, "return " + ", ".join(names[node] for node in graph.outputs)])


def format_type(node: Node) -> str:
    return f"{type_name(node.dtype)}{list(node.shape)}"


def format_attributes(node: Node) -> list[str]:
    return [f"{key}={_format(value)}" for key, value in node.attributes.items() if key != "data"]


def _format(value: Any) -> str:
    if isinstance(value, frozenset):
        return "{" + ", ".join(sorted(map(str, value))) + "}"
    return repr(value.name if isinstance(value, TorchCall) else value)
