"""Finds the work on state that grows at each call, as a KV cache does.

Every call would need a new plan for it, which takes far longer than the call. With that work left
to PyTorch, the rest of the graph keeps its sizes, and so its plans.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree

from fuser.backend.steps import storage_of
from fuser.frontends.aten.structure import tensors_in


def growing_nodes(graph: fx.Graph) -> set[fx.Node]:
    """If a size grows, those that see any symbol: a mask or a count may grow along with it."""
    if not (growing := set(_growing_sizes(graph))):
        return set()
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    seeing = defaultdict(list)
    for node in calls:
        for symbol in free_symbols(_examples([node, *node.all_input_nodes])):
            seeing[symbol].append(node)
    # One that most of the graph sees is the size of the work itself, as the batch is.
    minor = {symbol for symbol, nodes in seeing.items() if len(nodes) < len(calls) / 2}
    return {node for symbol in minor for node in seeing[symbol]} if minor & growing else set()


def _growing_sizes(graph: fx.Graph) -> Iterator[sympy.Symbol]:
    """Those of inputs, to which something is added in memory that the graph returns."""
    returned = set(map(storage_of, tensors_in(_examples(graph.output_node().all_input_nodes))))
    for tensor in tensors_in(_examples(graph.nodes)):
        sizes: Any = tensor.shape if storage_of(tensor) in returned else ()
        for total in (size.node.expr for size in sizes if isinstance(size, torch.SymInt)):
            yield from (n for n in total.free_symbols if total.is_Add and (total - n).is_positive)


def _examples(nodes: Iterable[fx.Node]) -> list[Tensor | torch.SymInt]:
    leaves = pytree.tree_leaves([node.meta.get("example_value") for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor | torch.SymInt)]
