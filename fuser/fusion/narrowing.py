"""The narrowing that depends on where kernels begin and end, found by a trial partition."""

from collections.abc import Set

import torch

from fuser.fusion.choices import USUAL
from fuser.fusion.grouping import form_groups
from fuser.fusion.partition import Partition
from fuser.ir.graph import Graph, upstream
from fuser.ir.nodes import Node, Reduce
from fuser.passes.activations import fp32_activations, store_as_fp16
from fuser.passes.common import merge_common
from fuser.passes.freeze import frozen_values
from fuser.passes.layout import Layout
from fuser.passes.precision import Precision
from fuser.passes.quantise import quantise, quantised_activations


def narrow_activations(graph: Graph, precision: Precision, frozen: Set[str]) -> Graph:
    if precision.fp8:
        graph = merge_common(_quantised_where_free(graph, precision.fp8, frozen))
    return merge_common(_stored_as_fp16(graph)) if precision.fp16 else graph


def _quantised_where_free(graph: Graph, dtype: torch.dtype, frozen: Set[str]) -> Graph:
    """It costs no launch where kernels that run in any case find the scales and the values."""
    activations = quantised_activations(graph, frozen_values(graph, frozen), dtype)
    trial = Graph(graph.inputs, [*graph.outputs, *(each.values for each in activations.values())])
    owner, computed_once = _partition(trial).owner, frozen_values(trial, frozen)
    is_old = graph.digraph.has_node

    def is_free(values: Node) -> bool:
        new = (n for n in upstream([values], stop=is_old) if not (is_old(n) or n in computed_once))
        return is_old(owner[values].anchor) and all(
            node in owner and any(map(is_old, owner[node].reductions))
            for node in new
            if isinstance(node, Reduce)
        )

    return quantise(graph, {matmul: a for matmul, a in activations.items() if is_free(a.values)})


def _stored_as_fp16(graph: Graph) -> Graph:
    """Results, and what a fallback reads, stay as they are."""
    partition = _partition(graph)
    stored = {node for group in form_groups(partition) for node in group.outputs}
    stored -= {element.node for element in partition.held.values()}
    return store_as_fp16(graph, stored & fp32_activations(graph))


def _partition(graph: Graph) -> Partition:
    """Under the usual choices, so that the tuner's choices never change what is rounded."""
    return Partition(graph, Layout(graph), USUAL)
