"""Which step of a schedule reads what from which, and why the two are not one kernel."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import networkx as nx

from fuser.fusion.group import Group
from fuser.fusion.slices import is_free
from fuser.ir.graph import upstream
from fuser.ir.nodes import Attention, Contract, Input, Node, Opaque, Reduce
from fuser.runtime.schedule import Schedule, Step


@dataclass(frozen=True)
class Result:
    """One of the call's results, as a node of the data flow."""

    number: int
    node: Node


Vertex = Input | Step | Result


@dataclass(frozen=True)
class Stop:
    """An op that reads a step's values from memory, why it does, and the steps that have the op."""

    op: str
    reason: str
    readers: tuple[Step, ...] = ()


def data_flow(schedule: Schedule) -> nx.DiGraph:
    """The steps in launch order, each input before its first reader, and then the results.

    An edge's `values` are the tensors that it carries.
    """
    flow = nx.DiGraph()
    writers: dict[Node, list[Vertex]] = defaultdict(list, {n: [n] for n in schedule.graph.inputs})

    def add(reader: Vertex, values: list[Node]) -> None:
        edges: dict[Vertex, dict[Node, None]] = defaultdict(dict)
        for value in values:
            for writer in writers[value]:
                edges[writer][value] = None
        flow.add_nodes_from([*edges, reader])
        flow.add_edges_from((writer, reader, {"values": list(v)}) for writer, v in edges.items())

    for step in schedule.steps:
        add(step, [node for group in step.bundle for node in group.inputs])
        for node in (node for group in step.bundle for node in group.outputs):
            writers[node].append(step)
            if alias := schedule.layout.aliases.get(node):
                writers[alias.whole].append(step)
    for number, node in enumerate(schedule.graph.outputs):
        if node in schedule.held:  # an empty result is not, and carries nothing
            add(Result(number, node), [schedule.held[node].node])
    flow.add_nodes_from(schedule.graph.inputs)
    return flow


def stops(flow: nx.DiGraph, step: Step) -> list[Stop]:
    """The partitioner's refusals, and the readers that never asked it to join."""
    refused = dict.fromkeys(refusal for group in step.bundle for refusal in group.refusals)
    asked = {op for op, _ in refused}
    readers: dict[tuple[str, str], dict[Step, None]] = defaultdict(dict)
    for reader, edge in flow.succ[step].items():
        for group in () if isinstance(reader, Result) else reader.bundle:
            for op, reason in _kept_apart(group, set(edge["values"])):
                readers[op, reason][reader] = None
    others = [Stop(*stop, tuple(found)) for stop, found in readers.items() if stop[0] not in asked]
    return [*(Stop(*stop) for stop in refused), *others]


def _kept_apart(group: Group, values: set[Node]) -> Iterator[tuple[str, str]]:
    if values.isdisjoint(group.inputs):
        return
    readers = [
        node
        for node in group.nodes
        if not is_free(node) and not values.isdisjoint(upstream(node.operands, _is_not_free))
    ]
    match group.anchor:
        case Opaque(call=call):
            yield call.name, "it runs in PyTorch"
        case Contract() | Attention() as anchor if not values.isdisjoint(_factors(group)):
            yield anchor.origin.op, "each tile of a product needs many tiles of its operands"
        case Reduce(covers=covers) as anchor if covers:
            yield anchor.origin.op, "it needs the statistics of every tile"
        case _:
            for node in readers or group.outputs:
                yield node.origin.op, "it was fused into a later kernel instead"


def _factors(group: Group) -> list[Node]:
    products = [node for node in group.nodes if isinstance(node, Contract | Attention)]
    return upstream(products, stop=set(group.inputs).__contains__)


def _is_not_free(node: Node) -> bool:
    return not is_free(node)
