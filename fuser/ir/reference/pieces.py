"""Evaluates large nodes a piece at a time, so that windows and scores are never held whole.

A large map, view or gather stays `Deferred`: its elements are computed where a
reader asks for them. Every other kind of node reads its operands box by box, and is stored.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from fuser.ir.graph import upstream
from fuser.ir.nodes import (
    Attention,
    Concat,
    Constant,
    Contract,
    Fill,
    Gather,
    Iota,
    Map,
    Node,
    Reduce,
    View,
)
from fuser.ir.ops.views import concat_parts
from fuser.ir.reference.boxes import Box, boxes, shape_of
from fuser.ir.reference.semantics import (
    Coordinates,
    Evaluator,
    contract,
    elements_at,
    reduce,
    strided_view,
    whole,
)
from fuser.ir.scalar import FLOATS

T = TypeVar("T")

# A deferred value keeps its leaves alive, and each reader repeats its ops. Past these it is stored.
_MOST_LEAVES, _MOST_OPS = 4, 200
# A block of a product has this many rows before it takes in more of the depth.
_LEAST_ROWS = 64


@dataclass(frozen=True)
class Deferred:
    """A node's value, as the stored `leaves` from which it can be computed."""

    node: Node
    leaves: Mapping[Node, Tensor]
    # The leaves that are large, and would be freed but for this.
    pinned: frozenset[Node]


Value = Tensor | Deferred


@dataclass(frozen=True)
class Pieces:
    """Computes nodes with temporaries of about `size` elements. Smaller nodes are done whole."""

    evaluator: Evaluator
    size: int
    # Values that the caller holds in any case.
    known: Mapping[Node, Tensor]

    def stored(self, node: Node, tensor: Tensor) -> Tensor:
        """A large tensor of floats is widened only as it is read."""
        if node.numel > self.size and node.dtype in FLOATS:
            return tensor
        return self.evaluator.held(tensor, node.dtype)

    def compute(self, node: Node, operands: Sequence[Value]) -> Value:
        is_large = max([_temporaries(node), *(o.numel for o in node.operands)]) > self.size
        match node:
            case _ if not (is_large and node.numel) or isinstance(node, Constant | Fill):
                pass
            case Reduce():
                return self._assembled(node, self._reduced(node, *operands))
            case Contract():
                return self._assembled(node, self._contracted(node, *operands))
            case Attention():
                return self._assembled(node, self._attended(node, operands))
            case Concat():
                return self._assembled(node, self._concatenated(node, *operands))
            case Map() | View() | Gather() | Iota():
                return self._deferred(node, operands)
        tensors = [x if isinstance(x, Tensor) else self.materialised(x) for x in operands]
        return self.stored(node, self.evaluator.compute(node, tensors))

    def materialised(self, value: Deferred, dtype: torch.dtype | None = None) -> Tensor:
        node = value.node
        pieces = ((box, self._box(node, value, box)) for box in boxes(node.shape, self.size))
        return self._assembled(node, pieces, dtype)

    def _assembled(
        self, node: Node, pieces: Iterator[tuple[Box, Tensor]], dtype: torch.dtype | None = None
    ) -> Tensor:
        nothing = torch.empty(0, dtype=node.dtype, device=self.evaluator.device)
        result = self.evaluator.held(nothing, node.dtype).new_empty(node.shape, dtype=dtype)
        for box, piece in pieces:
            result[box] = piece
        return result

    def _deferred(self, node: Node, operands: Sequence[Value]) -> Value:
        if isinstance(node, View) and isinstance(operands[0], Tensor):
            aliased = strided_view(node, operands[0])
            if aliased is not None:
                return self.stored(node, aliased)
        leaves: dict[Node, Tensor] = {}
        pinned: set[Node] = set()
        for operand, value in zip(node.operands, operands, strict=True):
            if isinstance(value, Deferred):
                leaves |= value.leaves
                pinned |= value.pinned
            else:
                leaves[operand] = value
                owner = operand.source if isinstance(operand, View) else operand
                if owner not in self.known and value.untyped_storage().nbytes() > 4 * self.size:
                    pinned.add(owner)
        deferred = Deferred(node, leaves, frozenset(pinned))
        is_costly = isinstance(node, Map) and (
            len(pinned) > _MOST_LEAVES or len(upstream([node], leaves.__contains__)) > _MOST_OPS
        )
        return self.materialised(deferred) if is_costly or node.numel <= self.size else deferred

    def _box(self, node: Node, value: Value, box: Box) -> Tensor:
        if isinstance(value, Tensor):
            return self.evaluator.held(value[box], node.dtype)
        return self._read(node, value.leaves, self.evaluator.grid(box), box).expand(shape_of(box))

    def _read(
        self, root: Node, leaves: Mapping[Node, Tensor], at: Coordinates, box: Box | None = None
    ) -> Tensor:
        """The elements at `at`. If those are a `box`, leaves are sliced and not gathered."""

        def is_boundary(node: Node) -> bool:
            return node in leaves or not isinstance(node, Map)

        def compute(node: Node, operands: list[Tensor]) -> Tensor:
            if isinstance(node, Fill):
                return evaluator.scalar(node.value)
            if node in leaves:
                return elements_at(leaves[node], at) if box is None else leaves[node][box]
            match node:
                case Iota():
                    return evaluator.iota(node, at)
                case View():
                    return evaluator.view(node, at, reader(node.source))
                case Gather():
                    positions = [self._read(o, leaves, at, box) for o in node.operands[1:]]
                    return evaluator.gather(node, at, reader(node.source), positions)
            return evaluator.compute(node, operands)

        def reader(node: Node) -> Callable[[Coordinates], Tensor]:
            return functools.partial(self._read, node, leaves)

        def held(node: Node, operands: list[Tensor]) -> Tensor:
            return evaluator.held(compute(node, operands), node.dtype)

        evaluator = self.evaluator
        return in_order([root], is_boundary, held)[0]

    def _concatenated(self, node: Concat, *operands: Value) -> Iterator[tuple[Box, Tensor]]:
        for (part, start), value in zip(concat_parts(node), operands, strict=True):
            for box in boxes(part.shape, self.size):
                side = slice(start + box[node.axis].start, start + box[node.axis].stop)
                yield (*box[: node.axis], side, *box[node.axis + 1 :]), self._box(part, value, box)

    def _reduced(self, node: Reduce, *operands: Value) -> Iterator[tuple[Box, Tensor]]:
        source, last = node.source, range(node.rank, node.source.rank)
        spans = boxes([source.shape[axis] for axis in node.axes], self.size)
        order = [*(axis for axis in range(source.rank) if axis not in node.axes), *node.axes]

        def blocks(kept: Box) -> Iterator[Tensor]:
            """With the reduced axes last."""
            for span in spans:
                box = tuple((*kept, *span)[order.index(axis)] for axis in range(source.rank))
                yield self._box(source, operands[0], box).permute(order)

        def merged(op: str, parts: Iterator[Tensor]) -> Tensor:
            return reduce(op, torch.stack([reduce(op, part, last) for part in parts]), [0])

        for kept in boxes(node.shape, self.size // node.count):
            if len(spans) == 1:
                yield kept, reduce(node.op, next(blocks(kept)), last)
            elif node.op not in ("mean", "var"):
                yield kept, merged(node.op, blocks(kept))
            else:
                mean = merged("sum", blocks(kept)) / node.count
                centre = mean.view(*mean.shape, *[1] * len(last))
                squares = ((block - centre).square() for block in blocks(kept))
                yield kept, mean if node.op == "mean" else merged("sum", squares) / node.count

    def _contracted(self, node: Contract, *operands: Value) -> Iterator[tuple[Box, Tensor]]:
        (left, right), (a, b) = node.operands, operands
        m, n, k = map(math.prod, (node.rows, node.columns, node.depth))
        k = max(1, min(k, self.size // min(max(m, n), _LEAST_ROWS)))
        n = min(n, self.size // k)
        m = min(m, self.size // max(k, n))
        spans = boxes(node.depth, k)
        batches = boxes(node.batch, self.size // max(m * k, n * k, m * n))
        for batch, columns in itertools.product(batches, boxes(node.columns, n)):
            b_block = None
            for rows in boxes(node.rows, m):
                total: Tensor | int = 0
                for span in spans:
                    if b_block is None or len(spans) > 1:
                        b_block = self._box(right, b, (*batch, *columns, *span)).contiguous()
                    total += contract(node, self._box(left, a, (*batch, *rows, *span)), b_block)
                yield (*batch, *rows, *columns), torch.as_tensor(total)

    def _attended(self, node: Attention, operands: Sequence[Value]) -> Iterator[tuple[Box, Tensor]]:
        def block(number: int, *leading: slice) -> Tensor:
            operand = node.operands[number]
            box = (*leading, *whole(operand)[len(leading) :])
            return self._box(operand, operands[number], box)

        q, k, v = node.operands[:3]
        (queries, width), keys = q.shape[-2:], k.shape[-2]
        width = max(width, v.shape[-1])
        rows = self.size // max(keys, width)
        for batch in boxes(node.shape[:-2], rows // max(queries, width)):
            keys_and_values = block(1, *batch), block(2, *batch)
            for (side,) in boxes([queries], rows):
                extras = (block(n, *batch, side) for n in range(3, len(operands)))
                diagonal = None if node.diagonal is None else node.diagonal + side.start
                inputs = block(0, *batch, side), *keys_and_values, *extras
                result = self.evaluator.attention(replace(node, diagonal=diagonal), *inputs)
                yield (*batch, side), result


def in_order(
    wanted: Sequence[Node], is_leaf: Callable[[Node], bool], compute: Callable[[Node, list[T]], T]
) -> list[T]:
    """Computes each node from its operands' values, and drops a value after its last use."""
    order = [(n, () if is_leaf(n) else n.operands) for n in upstream(wanted, stop=is_leaf)]
    uses = Counter([*wanted, *(operand for _, operands in order for operand in operands)])
    values: dict[Node, T] = {}
    for node, operands in order:
        values[node] = compute(node, [values[operand] for operand in operands])
        for operand in operands:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return [values[node] for node in wanted]


def _temporaries(node: Node) -> int:
    """The elements of the largest tensor that computing the node whole would make."""
    if isinstance(node, Attention):
        return max(node.numel, math.prod(node.shape[:-1]) * node.operands[1].shape[-2])
    return node.numel
