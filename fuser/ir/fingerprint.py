"""A graph's fingerprint: a key that is equal for graphs that compute the same."""

import hashlib
from collections.abc import Hashable

import torch

from fuser.ir.graph import Graph
from fuser.ir.nodes import Constant, Node, Opaque
from fuser.ir.printer import format_attributes


def fingerprint(graph: Graph) -> Hashable:
    """It covers constants' data and fallbacks' arguments, and not where a node came from."""
    numbers = {node: number for number, node in enumerate(graph)}
    nodes = ((*_described(node), *map(numbers.__getitem__, node.operands)) for node in graph)
    return tuple(nodes), tuple(map(numbers.__getitem__, graph.outputs))


def _described(node: Node) -> tuple[Hashable, ...]:
    if isinstance(node, Constant):
        data = node.data.reshape(-1).view(torch.uint8).numpy()
        return node.shape, node.dtype, hashlib.sha256(data.tobytes()).digest()
    call = repr(node.call.run) if isinstance(node, Opaque) else None
    return type(node).__name__, node.shape, node.dtype, call, *format_attributes(node)
