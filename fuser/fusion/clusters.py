"""Clusters of nodes that one kernel computes, and the rules for what may join one."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import networkx as nx

from fuser.fusion.choices import Choices
from fuser.fusion.reductions import (
    is_worth_a_whole_row,
    needs_splitting,
    reduces_same_rows,
    tile_block,
)
from fuser.fusion.slices import BackwardSlice, is_free
from fuser.ir.graph import Graph, upstream
from fuser.ir.index import Point, Shape, axes, compose, ravel, unravel
from fuser.ir.inverse import invert
from fuser.ir.matching import Element, is_tangled
from fuser.ir.nodes import Contract, Map, Node, Opaque, Reduce
from fuser.passes.shortcuts import can_share_a_sum

# It bounds the size of a kernel's source, and so the time it takes to compile.
_MOST_MEMBERS = 128


@dataclass(eq=False)
class Cluster:
    """A fusion group under construction: the nodes that one loop nest over `space` computes.

    `members` gives, over `axes(space)`, the element of each node that a loop point computes.
    """

    anchor: Node | None
    space: Shape
    number: int
    members: dict[Node, Point] = field(default_factory=dict)
    # For each reduction along the rows, the element of its source that a loop point takes in.
    reductions: dict[Reduce, Point] = field(default_factory=dict)
    # A second contraction of the anchor's left operand, accumulated beside it.
    gate: Contract | None = None
    # A second contraction that is summed into the anchor's accumulator.
    addend: Contract | None = None
    refusals: dict[Node, str] = field(default_factory=dict)
    depth: int = 0


class Clusters:
    """The clusters of a graph, in an acyclic `dag` of their dependencies.

    A node without an `owner` is loose: each kernel that reads it computes it again.
    """

    def __init__(self, graph: Graph, choices: Choices) -> None:
        self.graph, self._choices = graph, choices
        self.dag = nx.DiGraph()
        self.owner: dict[Node, Cluster] = {}
        self._numbers = itertools.count()

    def _slice(self, *roots: Element) -> BackwardSlice:
        return BackwardSlice.of(roots, self.owner.__contains__)

    def _producers(self, backward: BackwardSlice) -> list[Cluster]:
        """The clusters that a slice reads, the one that finishes last first."""
        clusters = {self.owner[node] for node in backward.dependencies if node in self.owner}
        return sorted(clusters, key=lambda cluster: (-cluster.depth, -cluster.number))

    def _start(self, anchor: Node | None, space: Shape, backward: BackwardSlice) -> Cluster:
        cluster = Cluster(anchor, space, next(self._numbers))
        self.dag.add_node(cluster)
        self._depend(cluster, backward)
        return cluster

    def _depend(self, cluster: Cluster, backward: BackwardSlice) -> None:
        for producer in self._producers(backward):
            if producer is not cluster:
                self.dag.add_edge(producer, cluster)
                cluster.depth = max(cluster.depth, producer.depth + 1)

    def _place(self, cluster: Cluster, node: Node, point: Point) -> None:
        self.owner[node] = cluster
        cluster.members[node] = point

    def _adopt(self, cluster: Cluster, backward: BackwardSlice) -> None:
        """Makes members of the loose values that the cluster computes once each in any case."""
        for node, point in backward.inner:
            computed = node.operands and not is_free(node) and node not in self.owner
            if computed and invert(point, cluster.space, node.shape) is not None:
                self._place(cluster, node, point)

    def _merge(self, kept: Cluster, merged: Cluster) -> None:
        for member, point in merged.members.items():
            self._place(kept, member, point)
        self.dag.add_edges_from((before, kept) for before in self.dag.pred[merged])
        self.dag.remove_node(merged)
        kept.depth = max(kept.depth, merged.depth)

    def _join(self, node: Node, backward: BackwardSlice) -> bool:
        for cluster in self._producers(backward):
            if (point := self._admit(cluster, node, node, backward)) is not None:
                self._place(cluster, node, point)
                return True
        return False

    def _admit(
        self, cluster: Cluster, user: Node, node: Node, backward: BackwardSlice
    ) -> Point | None:
        """Where in its loop `cluster` will compute `node` for `user`, or None if it cannot."""
        is_fallback = isinstance(cluster.anchor, Opaque)
        placements = () if is_fallback else self._placements(cluster, node, backward)
        plain = itertools.filterfalse(is_tangled, placements)
        point = next((p for p in plain if self._fits(cluster, user, node, p)), None)
        others = [other for other in self._producers(backward) if other is not cluster]
        if is_fallback:
            refusal = "its operand comes from PyTorch"
        elif len(cluster.members) >= _MOST_MEMBERS:
            refusal = "the kernel is at its size limit"
        elif point is None:
            refusal = "it needs elements that other tiles compute"
        elif any(nx.has_path(self.dag, cluster, other) for other in others):
            refusal = "another of its operands is computed from this kernel's results"
        else:
            self._depend(cluster, backward)
            return point
        cluster.refusals[user] = refusal
        return None

    def _placements(self, cluster: Cluster, node: Node, backward: BackwardSlice) -> Iterator[Point]:
        """Ways to give each element of `node` to one point, or one row, of the cluster's loop."""
        for member, point in backward.reads:
            back = invert(point, node.shape, member.shape) if member in cluster.members else None
            if back is not None:
                yield compose(back, cluster.members[member])
        if isinstance(cluster.anchor, Reduce) and node.numel == cluster.anchor.source.numel:
            yield unravel(ravel(axes(cluster.space), cluster.space), node.shape)
            # The reduction may have read a rearranged view of what `node` reads as it is.
            viewed, seen_at = Element.of(cluster.anchor.source).resolved()
            for read, point in backward.reads:
                back = invert(point, node.shape, read.shape) if read is viewed else None
                if back is not None and invert(seen_at, cluster.space, read.shape) is not None:
                    yield compose(back, seen_at)

    def _fits(self, cluster: Cluster, user: Node, node: Node, point: Point) -> bool:
        reducing = user if user is not node and isinstance(user, Reduce) else None
        if reducing and not self._can_reduce(cluster, reducing, point):
            return False
        reads = self._slice(Element(node, point)).reads
        return all(cluster.members.get(member, at) == at for member, at in reads)

    def _can_reduce(self, cluster: Cluster, reduce: Reduce, point: Point) -> bool:
        """Whether one program of the cluster holds all that goes into each of the results."""
        anchor = cluster.anchor
        if isinstance(anchor, Reduce) and not anchor.covers:
            before = upstream([reduce.source], lambda n: self.owner.get(n, cluster) is not cluster)
            follows = not cluster.reductions.keys().isdisjoint(before)
            return reduces_same_rows(anchor, reduce, point) and not (
                follows and needs_splitting(anchor)
            )
        if not isinstance(anchor, Contract) or cluster.gate:
            return False
        block = tile_block(anchor, reduce, point)
        others = {tile_block(anchor, *each) for each in cluster.reductions.items()}
        if block is None or others - {block}:
            return False
        is_row = block == (1, anchor.shape[-1]) and is_worth_a_whole_row(anchor, reduce)
        return reduce.partial or (is_row and self._choices.row_epilogues)

    def _pair_gates(self, node: Node, backward: BackwardSlice) -> None:
        """Makes one cluster of two like contractions of one value, where `node` combines them."""
        match self._producers(backward):
            case [
                Cluster(anchor=Contract() as anchor, gate=None, addend=None) as kept,
                Cluster(anchor=Contract() as gate, gate=None, addend=None) as merged,
            ] if anchor.uses_tensor_cores and _are_twins(anchor, gate):
                unread = not any(
                    self.dag.out_degree(each) or each.reductions for each in (kept, merged)
                )
                both = replace(kept, members=kept.members | merged.members)
                placements = self._placements(both, node, backward)
                if unread and any(self._fits(both, node, node, point) for point in placements):
                    kept.gate = gate
                    self._merge(kept, merged)

    def _pair_addends(self, node: Node) -> None:
        """Makes one cluster of two contractions of which only the sum is wanted."""
        products = [o for o in node.operands if isinstance(o, Contract)]
        if not (isinstance(node, Map) and node.op == "add" and len(products) == 2):
            return
        alone = all(self.graph.users(o) == [node] and o not in self.graph.outputs for o in products)
        if alone and can_share_a_sum(*products):
            shorter, longer = sorted(products, key=lambda product: product.flops)
            self.owner[longer].addend = shorter
            self._merge(self.owner[longer], self.owner[shorter])


def _are_twins(a: Contract, b: Contract) -> bool:
    return (a.source, a.shape, a.dtype, a.attributes) == (b.source, b.shape, b.dtype, b.attributes)
