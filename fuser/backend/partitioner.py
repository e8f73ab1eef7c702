"""Cuts a Dynamo graph into partitions, and writes the graph that calls them."""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuser.backend.nodes import Kind, info, requires_grad, storages, upstream
from fuser.backend.numbers import put_numbers_in_tensors
from fuser.backend.partition import Partition
from fuser.backend.propagation import Propagation
from fuser.backend.runner import Session
from fuser.backend.source import PartitionTrace
from fuser.compat import dynamo

_log = logging.getLogger(__package__)


def compile_graph(
    module: fx.GraphModule, _: Sequence[Any], session: Callable[[], Session]
) -> Callable[..., Any]:
    """A function like the graph. Call it from Dynamo, whose guards then cover what it assumes."""
    graph, grad = module.graph, torch.is_grad_enabled()
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(grad), dynamo.fake_mode() as mode:
            put_numbers_in_tensors(graph)
            Propagation(graph, mode).run()
            return fx.GraphModule(module, _Partitioner(graph, session).outer).forward
    except Exception:
        _log.warning("a graph runs in PyTorch, as fuser failed to partition it", exc_info=True)
        return module.forward


class _Partitioner:
    """The writer of the `outer` graph, in which PyTorch runs all that no partition holds."""

    def __init__(self, graph: fx.Graph, session: Callable[[], Session]) -> None:
        self.outer, self._session = fx.Graph(), session
        inputs = enumerate(graph.find_nodes(op="placeholder"))
        self._copies = {node: self.outer.placeholder(f"x{n}") for n, node in inputs}
        self._written = {storage for node in graph.nodes for storage in info(node).writes}
        run, returned = _Run(), set(graph.output_node().all_input_nodes)
        for node in graph.nodes:
            kind = info(node).kind
            if node.op == "output" or kind is Kind.EAGER or run.ends_before(node):
                self._add(run.nodes)
                run = _Run()
            if kind in (Kind.EAGER, Kind.EARLY) or not run.made.issuperset(_recorded_writes(node)):
                self._copy(node)
            else:
                run.add(node, is_returned=node in returned)

    def _copy(self, node: fx.Node) -> fx.Node:
        """The node's value in the outer graph. PyTorch computes it, if no partition has."""
        if node not in self._copies:
            self._copies[node] = self.outer.node_copy(node, self._copy)
        return self._copies[node]

    def _add(self, run: list[fx.Node]) -> None:
        members, fused = set(run), [node for node in run if info(node).kind is Kind.FUSED]
        leaving = [n for n in run if info(n).kind is Kind.LATE or not members.issuperset(n.users)]
        # A view that leaves is made by PyTorch from its base, so that it shares memory as in eager.
        bases = upstream(leaving, members.difference(fused))
        outputs = [node for node in fused if node in bases]
        needed = upstream([*outputs, *(node for node in fused if info(node).writes)], members)
        if nodes := [node for node in run if node in needed]:
            trace = PartitionTrace(nodes, outputs, self._copies)
            partition = Partition(trace, self._written, self._session)
            results = self.outer.call_function(partition.run, (*map(self._copy, trace.inputs),))
            for position, node in enumerate(outputs):
                self._copies[node] = self.outer.call_function(operator.getitem, (results, position))
        for node in leaving:
            self._copy(node)


class _Run:
    """The nodes gathered so far for one partition."""

    def __init__(self) -> None:
        self.nodes: list[fx.Node] = []
        # The storages that it has made, and those that it has made or changed.
        self.made: set[int] = set()
        self._touched: set[int] = set()
        # The results that the caller may hook.
        self._exposed: set[fx.Node] = set()
        self._device: torch.device | None = None

    def add(self, node: fx.Node, *, is_returned: bool) -> None:
        found = info(node)
        self.nodes.append(node)
        if found.kind is Kind.FUSED:
            self.made |= storages([node]) - found.writes
            self._touched |= storages([node]) | found.writes
            self._device = found.device
        if is_returned and requires_grad(node):
            self._exposed.add(node)

    def ends_before(self, node: fx.Node) -> bool:
        found, operands = info(node), node.all_input_nodes
        if found.kind is Kind.EARLY:
            memory, first = storages(upstream(operands, self.nodes)), info([*self.nodes, node][0])
            has_other_modes = (first.grad, first.autocast) != (found.grad, found.autocast)
            return bool(memory and (has_other_modes or memory & self._touched))
        if found.kind is Kind.FUSED and self._device not in (None, found.device):
            return True
        # Autograd must itself see a change to an input, and each reader of an exposed result.
        recorded = _recorded_writes(node)
        read = (x for x in operands if found.writes.isdisjoint(storages([x])))
        is_tracked = recorded or requires_grad(node)
        return bool(recorded - self.made or (is_tracked and self._exposed.intersection(read)))


def _recorded_writes(node: fx.Node) -> set[int]:
    """The storages whose change by the node autograd records."""
    if not (info(node).writes and info(node).grad):
        return set()
    return info(node).writes & storages(filter(requires_grad, node.all_input_nodes))
