"""Sorts a graph's nodes into clusters, each of which one kernel computes.

Nodes are taken in order. A contraction, attention, reduction or fallback anchors a cluster. Any
other op joins the cluster of a value that it reads, as an epilogue, if each of its elements needs
only what that cluster's kernel holds at one point of its loop. Failing that it is inlined:
each kernel that reads it computes it again, until that would cost too much.
"""

from collections.abc import Hashable
from dataclasses import replace

from fuser.fusion.choices import Choices
from fuser.fusion.clusters import Cluster, Clusters
from fuser.fusion.slices import arguments, is_free, is_leaf
from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.index import axes, axis_name, steps, variable
from fuser.ir.matching import Element, is_tangled, split_point
from fuser.ir.nodes import Attention, Contract, Map, Node, Opaque, Reduce, TorchCall, View
from fuser.passes.layout import Layout

# These two bound the size of a kernel's source, and so the time it takes to compile.
_MOST_INLINED_WORK = 400
_DEEPEST_INLINED = 48
# Ops that may be repeated for each element of a broadcast, a window or a small contraction.
_CHEAP_WORK = 24
# Below these a launch costs more than a prologue does.
_SMALL_FLOPS = 1 << 28
_SMALL_PROLOGUE = 1 << 22
_LARGEST_WINDOW = 64


class Partition(Clusters):
    """A graph's nodes, sorted into clusters.

    `pinned` nodes must be in memory, not computed again. `held` says where in memory PyTorch finds
    each result, and each operand of a fallback.
    """

    def __init__(self, graph: Graph, layout: Layout, choices: Choices) -> None:
        super().__init__(graph, choices)
        self.layout = layout
        self.pinned: set[Node] = set()
        self.held: dict[Node, Element] = {}
        self._reducers: dict[Hashable, Cluster] = {}
        self._calls: dict[TorchCall, Cluster] = {}
        for node in graph:
            match node:
                case Contract() | Attention():
                    self._add_product(node)
                case Opaque():
                    self._add_fallback(node)
                case Reduce() if node.covers:
                    self._add_merge(node)
                case Reduce() if not self._is_pooling(node):
                    self._add_reduction(node)
                case View():
                    self._limit_repetition(node)
                    self._limit_nesting(node)
                case _ if node.operands and not is_free(node):
                    self._add_pointwise(node)
        for node in graph.outputs:
            self._require_tensor(node)

    def _add_pointwise(self, node: Node) -> None:
        backward = self._slice(Element.of(node))
        self._pair_addends(node)
        self._pair_gates(node, backward)
        if self._join(node, backward):
            return
        if backward.work > _MOST_INLINED_WORK or backward.depth > _DEEPEST_INLINED:
            self._materialise(node)

    def _add_merge(self, node: Reduce) -> None:
        """A merge of partial statistics anchors the pass over the tensor that they are of."""
        backward = self._slice(Element.of(node.source))
        key = frozenset(self._producers(backward)), node.covers, node.source.shape
        if key not in self._reducers:
            covered = ops.full(node.covers, 0, node.dtype)
            along = tuple(range(node.rank, len(node.covers)))
            anchor = replace(node, operands=(covered,), axes=along)
            self._reducers[key] = self._start(anchor, node.covers, backward)
        cluster = self._reducers[key]
        kept = axes(node.covers)[: node.rank]
        cluster.reductions[node] = (*kept, variable("part", node.count))
        self._place(cluster, node, kept)

    def _add_reduction(self, node: Reduce) -> None:
        """Reductions over the same elements share a kernel, as do those that follow each other."""
        source = node.source
        backward = self._slice(Element.of(source))
        streamed = frozenset(read for read in backward.reads if read.node.numel >= source.numel)
        key = streamed or source, source.shape, node.axes
        for cluster in filter(None, [*self._producers(backward), self._reducers.get(key)]):
            if (point := self._admit(cluster, node, source, backward)) is not None:
                break
        else:
            cluster, point = self._start(node, source.shape, backward), axes(source.shape)
            self._adopt(cluster, backward)
        self._reducers[key] = cluster
        cluster.reductions[node] = point
        self._place(cluster, node, split_point(node, point)[0])

    def _is_pooling(self, node: Reduce) -> bool:
        """Whether it reduces a small window, or a few parts, which any kernel can unroll."""
        if node.carried or node.partial:
            return node.carried
        windows = node.source
        while not isinstance(windows, View) and is_free(windows):
            windows = windows.source
        if node.op == "var" or node.count > _LARGEST_WINDOW or not isinstance(windows, View):
            return False
        reduced = {axis_name(axis) for axis in node.axes if windows.shape[axis] > 1}
        sliding = [i.variables for i in windows.index if i.variables - reduced and not i.depth]
        return reduced <= frozenset().union(*sliding) and len(self.graph.users(node.source)) == 1

    def _limit_repetition(self, view: View) -> None:
        source = _beneath_free(view)
        repeats = view.numel > source.numel
        if repeats and self._slice(Element.of(source)).work > _CHEAP_WORK:
            self._materialise(source)

    def _limit_nesting(self, view: View) -> None:
        if any(index.depth for index in view.index):
            backward = self._slice(Element.of(view))
            if any(is_tangled(point) for _, point in (*backward.reads, *backward.inner)):
                self._materialise(view.source)
                self.pinned.add(view.source)

    def _add_product(self, node: Contract | Attention) -> None:
        for operand in node.operands[: 3 if isinstance(node, Attention) else 2]:
            self._prepare_factor(operand, node)
        backward = self._slice(*map(Element.of, node.operands))
        self._place(self._start(node, node.shape, backward), node, axes(node.shape))

    def _prepare_factor(self, operand: Node, product: Contract | Attention) -> None:
        """Puts an operand in memory, unless it is cheap enough to be the product's prologue."""
        backward = self._slice(Element.of(operand))
        if backward.carries_statistics and isinstance(product, Contract):
            inlined = backward.work <= _CHEAP_WORK and operand is product.source
        elif product.flops <= _SMALL_FLOPS:
            inlined = (
                backward.work <= _CHEAP_WORK and backward.work * operand.numel <= _SMALL_PROLOGUE
            )
        else:
            slides = isinstance(product, Contract) and product.convolution
            inlined = backward.work <= (0 if slides else 1) and len(backward.reads) <= 1
        if not inlined or any(_is_copy(node) for node, _ in backward.inner):
            self._materialise(_beneath_free(operand))
        elif isinstance(operand, View) and self._is_better_stored(operand):
            self._join(operand, backward)
        self.pinned.update(node for node, _ in self._slice(Element.of(operand)).reads)

    def _is_better_stored(self, view: View) -> bool:
        """Whether the producer should store this rearrangement, and spare the reader divisions."""
        source = view.source
        alone = source in self.owner and self.graph.users(source) == [view]
        divides = self.layout.offset(Element(source, view.index)).depth > 0
        return alone and divides and view not in self.owner and view.inverse is not None

    def _add_fallback(self, node: Opaque) -> None:
        if node.call not in self._calls:
            for operand in node.operands:
                self._require_tensor(operand)
            backward = self._slice(*map(Element.of, node.operands))
            self._calls[node.call] = self._start(node, (), backward)
        self._place(self._calls[node.call], node, ())

    def _require_tensor(self, node: Node) -> None:
        """Makes `node` something that PyTorch can read: memory, or a strided view of memory."""
        if not node.numel or node in self.held:
            return
        while (held := self._strided(node)) is None or not self._is_in_memory(held.node):
            missing = node if held is None else held.node
            if not self._join(missing, self._slice(Element.of(missing))):
                self._materialise(missing)
        self.pinned.add(held.node)
        self.held[node] = held

    def _is_in_memory(self, node: Node) -> bool:
        return is_leaf(node) or node in self.owner

    def _strided(self, node: Node) -> Element | None:
        """What `node` is a view of, if it is one that strides can express."""
        element = Element.of(node)
        while isinstance(element.node, View) and element.node not in self.owner:
            if element.node.mask:
                return None
            (element,) = arguments(element)
        offset = self.layout.offset(element)
        return None if offset.depth or min(steps(offset, node.rank), default=0) < 0 else element

    def _materialise(self, node: Node) -> None:
        if not self._is_in_memory(node):
            backward = self._slice(Element.of(node))
            cluster = self._start(None, node.shape, backward)
            self._adopt(cluster, backward)
            self._place(cluster, node, axes(node.shape))


def _beneath_free(node: Node) -> Node:
    while is_free(node):
        node = node.source
    return node


def _is_copy(node: Node) -> bool:
    return isinstance(node, Map) and node.op == "copy"
