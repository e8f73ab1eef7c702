"""Splits a bundle into library calls, and generated kernels for all that those cannot do.

Each product becomes a call into PyTorch, and what is left is fused as any graph is: an epilogue,
its statistics, and a copy of each operand or result whose layout the library cannot take.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fuser.codegen.configs import untuned_config
from fuser.codegen.kernels import Rendering, render
from fuser.errors import FuserError
from fuser.fusion.choices import USUAL
from fuser.fusion.grouping import form_groups
from fuser.fusion.partition import Partition
from fuser.fusion.siblings import Bundle
from fuser.ir import ops
from fuser.ir.graph import Graph, with_operands
from fuser.ir.index import (
    Index,
    Shape,
    axes,
    compose,
    contiguous_strides,
    ravel,
    steps,
    unravel,
    weighted_sum,
)
from fuser.ir.inverse import invert
from fuser.ir.matching import Element
from fuser.ir.nodes import Node, Opaque, TorchCall, Weight, originating
from fuser.passes.layout import Layout
from fuser.runtime.arena import Arena, Lifetime, plan_arena
from fuser.runtime.libraries.call import Accepts, Call
from fuser.runtime.libraries.offers import Subgraph
from fuser.runtime.libraries.rounding import Rounding
from fuser.targets import Target
from fuser.targets.config import Config

_ALIGNMENT = 16


class Strided(NamedTuple):
    """A tensor in the memory of `node`, which starts `offset` elements in."""

    node: Node
    shape: Shape
    strides: Shape
    offset: int = 0


@dataclass(frozen=True)
class Called:
    """A library call. `run` takes the `tensors`, of which the first is its result."""

    run: Callable[..., None]
    tensors: tuple[Strided, ...]
    launches: int


class Rendered(NamedTuple):
    """Generated kernels for what a library call leaves undone."""

    bundle: Bundle
    config: Config
    rendering: Rendering


@dataclass(frozen=True, kw_only=True)
class Split(Rendering):
    """A step as `parts` that run in order, on placeholder nodes that serve all equal bundles."""

    parts: tuple[Called | Rendered, ...]
    # The placeholder for each of the bundle's tensors, with its group's number and its slot there.
    slots: Mapping[Node, tuple[int, int]]
    strides: Mapping[Node, Shape]
    # Within the first group's scratch: all else that the parts write, and each one's own scratch.
    arena: Arena

    @property
    def library_launches(self) -> int:
        """At the least: a library may launch more than one kernel for a call."""
        return sum(part.launches for part in self.parts if isinstance(part, Called))


def split(bundle: Bundle, config: Config, target: Target) -> Split:
    rewrite = _Rewrite(bundle, config.template)
    graph = Graph(rewrite.subgraph.graph.inputs, [*rewrite.called, *rewrite.stores])
    parts: list[Called | Rendered] = []
    sizes: dict[Hashable, int] = {}
    strides: dict[Node, Shape] = {}
    for group in form_groups(Partition(graph, _Pinned(graph, rewrite.strides), USUAL)):
        strides |= group.strides
        sizes |= {node: node.nbytes for node in group.outputs if node not in rewrite.own}
        if isinstance(group.anchor, Opaque):
            parts.append(rewrite.called[group.anchor])
        else:
            chosen = untuned_config((group,), target)
            rendering = render((group,), chosen, target)
            parts.append(Rendered((group,), chosen, rendering))
            sizes[group] = 4 * rendering.scratch[0]
    scratch = plan_arena({key: Lifetime(nbytes, 0, 0) for key, nbytes in sizes.items()})
    slot = {t: (n, s) for n, group in enumerate(bundle) for s, t in enumerate(group.tensors)}
    return Split(
        tuple(k for part in parts if isinstance(part, Rendered) for k in part.rendering.kernels),
        (scratch.nbytes // 4, *[0] * (len(bundle) - 1)),
        parts=tuple(parts),
        slots={placeholder: slot[node] for placeholder, node in rewrite.own.items()},
        strides=strides,
        arena=scratch,
    )


class _Pinned(Layout):
    """A layout in which some nodes have given strides."""

    def __init__(self, graph: Graph, strides: Mapping[Node, Shape]) -> None:
        self._pinned = strides
        super().__init__(graph)

    def strides(self, node: Node) -> Shape:
        return self._pinned[node] if node in self._pinned else super().strides(node)


class _Rewrite:
    """The bundle's graph with calls for its products. `stores` are the outputs left to kernels."""

    def __init__(self, bundle: Bundle, library: str) -> None:
        self.subgraph = subgraph = Subgraph.of(bundle)
        given = {node: strides for group in bundle for node, strides in group.strides.items()}
        outputs = (node for group in bundle for node in group.outputs)
        # The bundle's tensor whose memory each placeholder uses.
        self.own = dict(subgraph.leaves)
        self.strides = {leaf: given[node] for leaf, node in self.own.items()}
        self.called: dict[Node, Called] = {}
        self.stores: list[Node] = []
        self._library, self._given = library, given
        self._unwritten = dict(zip(subgraph.graph.outputs, outputs, strict=True))
        self._copies: dict[tuple[Element, Shape], Node] = {}
        new: dict[Node, Node] = {}
        for product in subgraph.products:
            if (offer := subgraph.offer(library, product)) is None:
                raise FuserError(f"{library} cannot compute {product.origin.op}")
            with originating(product.origin):
                new |= self._replaced(product, *offer)
        for node in subgraph.graph:
            if node not in new:
                new[node] = with_operands(node, (new[operand] for operand in node.operands))
        for node, output in self._unwritten.items():
            with originating(node.origin):
                self.stores.append(store := ops.apply("copy", new[node]))
            self.own[store], self.strides[store] = output, given[output]

    def _replaced(self, product: Node, call: Call, rounding: Rounding) -> dict[Node, Node]:
        """The node that the library computes, and that node as a view of the call's result."""
        (node, point), bias = rounding
        dtype, operands = product.source.dtype, call.operands
        back = invert(point, product.shape, node.shape)
        adds_bias = bias is not None and call.adds_bias and bias.dtype == dtype
        if back is None or not (adds_bias or bias is None):
            (node, point), back = Element.of(product), axes(product.shape)
        elif bias is not None:
            operands += (bias,)
        read = [self._readable(operand, call.reads) for operand in operands]
        # It only holds the call's place among the kernels: `Called` is what runs.
        result = Opaque(
            shape=call.shape,
            dtype=dtype,
            operands=tuple(each.node for each in read),
            call=TorchCall(self._library, "the tuner chose it", lambda *_: ()),
        )
        self.strides[result] = contiguous_strides(call.shape)
        if node in self._unwritten and node.dtype == dtype:
            output = self._unwritten[node]
            reshaped = unravel(ravel(axes(call.shape), call.shape), product.shape)
            offset = weighted_sum(compose(point, reshaped), self._given[output])
            strides = _strides(offset, call.shape)
            if strides and not offset.constant and call.writes(call.shape, strides):
                self.own[result], self.strides[result] = self._unwritten.pop(node), strides
        written = Strided(result, call.shape, self.strides[result])
        self.called[result] = Called(call.run, (written, *read), call.launches)
        viewed = ops.view(ops.reshape(result, product.shape), node.shape, back)
        return {node: ops.cast(viewed, node.dtype)}

    def _readable(self, operand: Node, accepts: Accepts) -> Strided:
        """The operand in place, or else a contiguous copy, which siblings share."""
        node, point = element = Element.of(operand).unviewed()
        if node in self.subgraph.leaves and (not isinstance(node, Weight) or node.aligned):
            offset = weighted_sum(point, self.strides[node])
            strides = _strides(offset, operand.shape)
            aligned = offset.constant * node.dtype.itemsize % _ALIGNMENT == 0
            if strides and aligned and accepts(operand.shape, strides):
                return Strided(node, operand.shape, strides, offset.constant)
        copy = self._copies.setdefault((element, operand.shape), ops.apply("copy", operand))
        self.strides[copy] = contiguous_strides(copy.shape)
        return Strided(copy, copy.shape, self.strides[copy])


def _strides(offset: Index, shape: Shape) -> Shape | None:
    """If `offset` has them, all positive. An axis of one element has a contiguous tensor's."""
    moves = zip(shape, steps(offset, len(shape)), contiguous_strides(shape), strict=True)
    strides = tuple(move if size > 1 else dense for size, move, dense in moves)
    return strides if not offset.depth and min(strides) > 0 else None
