"""Turns clusters into groups: decides what each one stores, and what it reads."""

from collections.abc import Callable

import networkx as nx

from fuser.fusion.clusters import Cluster
from fuser.fusion.group import Group
from fuser.fusion.partition import Partition
from fuser.fusion.slices import BackwardSlice, is_free, is_leaf
from fuser.ir.graph import upstream
from fuser.ir.index import steps
from fuser.ir.matching import Element
from fuser.ir.nodes import Node, Opaque, Reduce
from fuser.ir.scalar import HALVES

# A reader repeats up to this many ops, where that spares a tensor's trip through memory.
_REPEATED_WORK = 12


def form_groups(partition: Partition) -> list[Group]:
    """The groups, in an order in which they can run."""
    clusters = list(nx.lexicographical_topological_sort(partition.dag, key=lambda c: c.number))
    stored = _choose_stored(partition, clusters)
    groups = []
    needed = {element.node for element in partition.held.values()}
    # A fallback is run for a result that is empty too: that is how collectives are kept.
    needed.update(node for node in partition.graph.outputs if isinstance(node, Opaque))
    for cluster in reversed(clusters):
        outputs = [node for node in cluster.members if node in needed]
        if outputs:
            is_input = _reads_from_memory(partition, cluster, stored.__contains__)
            inputs = [node for node in upstream(outputs, stop=is_input) if is_input(node)]
            needed.update(inputs)
            groups.append(_group(partition, cluster, inputs, outputs))
    return groups[::-1]


def _reads_from_memory(
    partition: Partition, cluster: Cluster, is_stored: Callable[[Node], bool]
) -> Callable[[Node], bool]:
    """A value may have been given its cluster after `cluster` chose to compute it for itself."""
    before = partition.dag.pred[cluster]
    return lambda node: is_leaf(node) or (partition.owner.get(node) in before and is_stored(node))


def _choose_stored(partition: Partition, clusters: list[Cluster]) -> set[Node]:
    wanted = set(partition.pinned)
    for cluster in clusters:
        is_input = _reads_from_memory(partition, cluster, lambda _: True)
        wanted.update(filter(is_input, upstream(cluster.members, stop=is_input)))
    stored: set[Node] = set()
    for cluster in clusters:
        for node in filter(wanted.__contains__, cluster.members):
            if node in partition.pinned or not _is_cheap_to_repeat(partition, node, stored):
                stored.add(node)
    return stored


def _is_cheap_to_repeat(partition: Partition, node: Node, stored: set[Node]) -> bool:
    """Whether it is a few ops on no more than one tensor that is in memory in any case."""
    cluster = partition.owner[node]

    def stop(other: Node) -> bool:
        foreign = partition.owner.get(other, cluster) is not cluster
        anchors = (
            other in (cluster.anchor, cluster.gate, cluster.addend) or other in cluster.reductions
        )
        return foreign or anchors or isinstance(other, Opaque) or other in stored

    backward = BackwardSlice.of([Element.of(node)], stop)
    reads = [read for read, _ in backward.reads]
    if any(read.dtype in HALVES and not is_leaf(read) for read in reads):
        # What the cluster's reductions saw came from those halves before they were rounded.
        seen = set(upstream((each.source for each in cluster.reductions), stop))
        if any(n in seen and n.operands and not is_free(n) for n, _ in backward.inner):
            return False
    return (
        backward.work <= _REPEATED_WORK
        and all(
            is_leaf(read) or (read in stored and read in cluster.members)
            for read in backward.dependencies
        )
        and sum(read.numel >= node.numel for read in reads) <= 1
    )


def _group(
    partition: Partition, cluster: Cluster, inputs: list[Node], outputs: list[Node]
) -> Group:
    layout = partition.layout
    computed = set(upstream(outputs, stop=set(inputs).__contains__))
    reductions = {node: point for node, point in cluster.reductions.items() if node in computed}
    streamed = [Element(node, cluster.members[node]) for node in outputs]
    if isinstance(cluster.anchor, Reduce):
        source = Element.of(cluster.anchor.source)
        streamed = BackwardSlice.of([source], set(inputs).__contains__).reads + streamed
    order: list[int] = []
    if not isinstance(cluster.anchor, Opaque):
        rank = len(cluster.space)
        moves = [steps(layout.offset(element), rank) for element in streamed]
        # The tensor that changes along the most axes is the one whose traffic counts.
        move = max(moves, key=lambda strides: sum(map(bool, strides)))
        order = sorted(range(rank), key=lambda axis: -abs(move[axis]) or -float("inf"))
    return Group(
        anchor=cluster.anchor,
        space=cluster.space,
        order=tuple(order),
        inputs=tuple(inputs),
        outputs={node: cluster.members[node] for node in outputs},
        reductions=reductions,
        addend=cluster.addend,
        strides={node: layout.strides(node) for node in (*inputs, *outputs)},
        refusals=tuple(
            dict.fromkeys((node.origin.op, reason) for node, reason in cluster.refusals.items())
        ),
    )
