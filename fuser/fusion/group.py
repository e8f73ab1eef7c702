"""A fusion group: what one kernel reads, computes and writes."""

from dataclasses import dataclass
from functools import cached_property

from fuser.fusion.reductions import tile_block
from fuser.fusion.slices import BackwardSlice, is_free
from fuser.ir.graph import upstream
from fuser.ir.index import Point, Shape, axes, weighted_sum
from fuser.ir.matching import Element
from fuser.ir.nodes import Attention, Contract, Gather, Node, Origin, Reduce, Weight
from fuser.ir.printer import format_attributes, format_type

# What these cost in a contraction's operand, beside a vectorised load.
_SCALAR_LOAD, _GATHER = 3, 2


@dataclass(frozen=True, eq=False)
class Group:
    """The nodes that one kernel computes, around an `anchor` unless they are all pointwise.

    Points are over `axes(space)`, the kernel's loop.
    """

    anchor: Node | None
    space: Shape
    # The axes of `space` as they lie in the memory that matters most, outermost first.
    order: tuple[int, ...]
    inputs: tuple[Node, ...]
    # The element of each output, and of each reduction's source, at a point of the loop.
    outputs: dict[Node, Point]
    reductions: dict[Reduce, Point]
    strides: dict[Node, Shape]
    # The ops that read this group's values but could not join it, and why.
    refusals: tuple[tuple[str, str], ...]
    # In a chain, the contraction from which the anchor's left operand, or its queries, come.
    inner: Contract | None = None
    # A contraction that is summed into the anchor's accumulator.
    addend: Contract | None = None

    @property
    def tensors(self) -> tuple[Node, ...]:
        return (*self.inputs, *self.outputs)

    @cached_property
    def nodes(self) -> list[Node]:
        """Everything that the group computes, operands first."""
        inputs = set(self.inputs)
        return [n for n in upstream(self.outputs, stop=inputs.__contains__) if n not in inputs]

    @cached_property
    def origins(self) -> list[Origin]:
        """The source's ops that the group computes."""
        working = [n for n in self.nodes if n.operands and not is_free(n)] or self.nodes
        return [origin for origin in dict.fromkeys(n.origin for n in working) if origin.op]

    @property
    def ops(self) -> list[str]:
        return [origin.op for origin in self.origins]

    @property
    def checked_gathers(self) -> list[Gather]:
        return [node for node in self.nodes if isinstance(node, Gather) and not node.clamp]

    @cached_property
    def contractions(self) -> list[Contract]:
        """The anchor and, in a gated group, its twin."""
        products = (node for node in self.nodes if isinstance(node, Contract))
        return [node for node in products if node not in (self.inner, self.addend)]

    @cached_property
    def block(self) -> tuple[int, int] | None:
        """The rows and columns that each reduction in a contraction's epilogue takes in."""
        if not (isinstance(self.anchor, Contract) and self.reductions):
            return None
        return tile_block(self.anchor, *next(iter(self.reductions.items())))

    @property
    def writes_partials(self) -> bool:
        """Whether its blocks' statistics are only stored, so that a tile may hold several."""
        return bool(self.block) and all(node.partial for node in self.reductions)

    @property
    def flops(self) -> int:
        return sum(node.flops for node in self.nodes if isinstance(node, Contract | Attention))

    def reads(self, *elements: Element) -> list[Element]:
        """What is loaded to compute these."""
        return [read for read in self.slice(*elements).reads if read.node in self.inputs]

    def slice(self, *elements: Element) -> BackwardSlice:
        held = {*self.inputs, *self.contractions, *self.reductions, self.inner, self.addend}
        return BackwardSlice.of(elements, held.__contains__)

    @cached_property
    def operand_costs(self) -> tuple[int, int]:
        """For each side of a contraction, what an element costs beside one of a plain matrix."""
        node = self.contractions[0]
        left, right = (self._operand_cost(operand, node.depth_rank) for operand in node.operands)
        return left, right * len(self.contractions)

    def _operand_cost(self, operand: Node, depth_rank: int) -> int:
        """A vector, such as a norm's gain, is shared by a whole tile, and counts nothing."""
        point, cut = axes(operand.shape), operand.rank - depth_rank
        sides = [
            frozenset().union(*(i.variables for i in side)) for side in (point[:cut], point[cut:])
        ]
        backward = self.slice(Element(operand, point))
        loads = _GATHER * sum(isinstance(node, Gather) for node, _ in backward.inner)
        for read in backward.reads:
            used = frozenset().union(*(index.variables for index in read.point))
            if read.node in self.inputs and all(used & side or not side for side in sides):
                loads += self._load_cost(read)
        return max(loads, 2 if backward.work else 1)

    def _load_cost(self, read: Element) -> int:
        """A load is vectorised if it runs along memory, in runs that all start on 16 bytes."""
        offset = weighted_sum(read.point, self.strides[read.node])
        per_vector = max(1, 16 // read.node.dtype.itemsize)
        unaligned = [factor for _, factor in offset.terms if factor % per_vector]
        return 1 if unaligned == [1] and offset.constant % per_vector == 0 else _SCALAR_LOAD

    @cached_property
    def bytes(self) -> int:
        """The least traffic to memory. Of a gathered table only the gathered part counts."""
        gathered = {n.source: n.nbytes for n in self.nodes if isinstance(n, Gather)}
        return sum(min(node.nbytes, gathered.get(node, node.nbytes)) for node in self.tensors)

    @cached_property
    def extent_bytes(self) -> int:
        """The most bytes that one of its tensors spans in memory."""
        return max(
            (weighted_sum(axes(node.shape), self.strides[node]).high + 1) * node.dtype.itemsize
            for node in self.tensors
        )

    @cached_property
    def signature(self) -> str:
        """Equal for groups that the same kernel computes, tensor for tensor."""
        number = {node: n for n, node in enumerate((*self.inputs, *self.nodes))}
        lines: list[object] = [self.space, self.order, self.ops]
        for node in self.inputs:
            kind = node.aligned if isinstance(node, Weight) else "value"
            lines.append((format_type(node), self.strides[node], kind))
        for node in self.nodes:
            operands = [number[operand] for operand in node.operands]
            lines.append(
                (type(node).__name__, format_type(node), operands, format_attributes(node))
            )
        lines += [(number[node], at, self.strides[node]) for node, at in self.outputs.items()]
        lines += [(number[node], at) for node, at in self.reductions.items()]
        return repr(lines)
