"""Finds the work on state that grows at each call, as a KV cache does.

Every call would need a new plan for it, which takes far longer than the call. With that work left
to PyTorch, the rest of the graph keeps its sizes, and so its plans.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fuser.backend.numbers import examples_in
from fuser.compat.pytorch import shares_storage
from fuser.guards.structure import tensors_in


def growing_nodes(graph: fx.Graph) -> set[fx.Node]:
    """If a size grows, those that see any symbol: a mask or a count may grow along with it."""
    returned = tensors_in(examples_in(graph.output_node().all_input_nodes))
    growing = {
        symbol
        for tensor in tensors_in(examples_in(graph.nodes))
        for symbol in _added_to(tensor.shape)
        if any(shares_storage(tensor, result) for result in returned)
    }
    calls = [node for node in graph.nodes if node.op.startswith("call")] if growing else []
    seeing = defaultdict(list)
    for node in calls:
        for symbol in free_symbols(examples_in([node, *node.all_input_nodes])):
            seeing[symbol].append(node)
    # One that most of the graph sees is the size of the work itself, as the batch is.
    minor = {symbol for symbol, nodes in seeing.items() if len(nodes) < len(calls) / 2}
    return {node for symbol in minor for node in seeing[symbol]} if minor & growing else set()


def _added_to(shape: Any) -> list[Any]:
    totals = (n.node.expr for n in shape if isinstance(n, torch.SymInt) and n.node.expr.is_Add)
    return [n for total in totals for n in total.free_symbols if (total - n).is_positive]
