"""The verifier: checks the rules on shapes and types that later stages rely on."""

from collections.abc import Iterable, Iterator

import torch

from fuser.errors import FuserError
from fuser.ir.graph import Graph
from fuser.ir.index import Index, axes
from fuser.ir.nodes import (
    Attention,
    Concat,
    Constant,
    Contract,
    Gather,
    Input,
    Iota,
    Map,
    Node,
    Reduce,
    View,
    Weight,
)
from fuser.ir.printer import format_type
from fuser.ir.scalar import COMPARISONS, DTYPES, FLOATS, FP8, INTEGERS, NUMBERS, OPS

Rules = Iterator[tuple[bool, str]]
_REDUCIBLE = dict.fromkeys(("sum", "prod", "max", "min"), NUMBERS) | {"mean": FLOATS, "var": FLOATS}


def verify(graph: Graph) -> None:
    for node in graph:
        if isinstance(node, Input) and node not in graph.inputs:
            raise _malformed(node, "it is not among the graph's inputs")
        verify_node(node)


def verify_node(node: Node) -> None:
    for holds, complaint in _rules(node):
        if not holds:
            raise _malformed(node, complaint)


def _malformed(node: Node, complaint: str) -> FuserError:
    operands = ", ".join(map(format_type, node.operands))
    signature = f"{type(node).__name__.lower()}({operands}) -> {format_type(node)}"
    return FuserError(
        f"{node.origin.op or 'an op'} is malformed: {complaint}, in {signature}",
        place=node.origin.place,
        remedy="If the source program is valid, this is a fault in fuser: please report it.",
    )


def _rules(node: Node) -> Rules:
    yield all(isinstance(n, int) and n >= 0 for n in node.shape), "a size is not a natural number"
    match node:
        case Weight():
            yield len(node.strides) == node.rank, "it needs one stride an axis"
        case Constant():
            yield (node.data.shape, node.data.dtype) == (node.shape, node.dtype), "its data differs"
        case Iota():
            yield node.dtype in INTEGERS, "it is not of an integer type"
            yield _is_over_axes([node.index], node), "its index has a foreign variable"
        case Map():
            yield from _map_rules(node)
        case View() | Gather():
            yield from _addressing_rules(node)
        case Concat():
            ranks = {operand.rank for operand in node.operands}
            yield ranks == {node.rank} and 0 <= node.axis < node.rank, "there is no such axis"
            others = {
                (o.shape[: node.axis], o.shape[node.axis + 1 :]) for o in (node, *node.operands)
            }
            length = sum(operand.shape[node.axis] for operand in node.operands)
            yield len(others) == 1 and length == node.shape[node.axis], "the shapes do not fit"
            yield all(o.dtype == node.dtype for o in node.operands), "the types differ"
        case Reduce():
            own = [axis for axis in range(node.source.rank) if axis in node.axes]
            yield len(own) == len(node.axes), "its axes are not its source's"
            kept = tuple(n for axis, n in enumerate(node.source.shape) if axis not in node.axes)
            yield node.dtype in _REDUCIBLE.get(node.op, ()), f"there is no {node.op} of this type"
            yield (kept, node.source.dtype) == (node.shape, node.dtype), "the result does not fit"
        case Contract():
            a, b = node.operands
            ranks = {a.rank, b.rank}
            yield node.batch_rank + node.depth_rank <= min(ranks), "its operands lack axes"
            yield a.dtype == b.dtype and a.dtype in NUMBERS | FP8, "the operands' types do not fit"
            yield a.shape == node.batch + node.rows + node.depth, "the left shape does not fit"
            yield b.shape == node.batch + node.columns + node.depth, "the right shape does not fit"
        case Attention():
            q, k, v, *extras = node.operands
            yield k.shape == (*q.shape[:-2], v.shape[-2], q.shape[-1]), "the keys do not fit"
            yield node.shape == (*v.shape[:-2], q.shape[-2], v.shape[-1]), "the values do not fit"
            scores = (*q.shape[:-1], k.shape[-2])
            yield all(extra.shape == scores for extra in extras), "an extra does not fit the scores"


def _map_rules(node: Map) -> Rules:
    yield node.op in OPS and OPS[node.op].arity == len(node.operands), f"no {node.op} takes these"
    yield all(o.shape == node.shape for o in node.operands), "the shapes differ"
    types = [operand.dtype for operand in node.operands]
    if node.op == "where":
        yield types.pop(0) == torch.bool, "the condition is not bool"
    yield len(set(types)) == 1, "the operands' types differ"
    yield types[0] in OPS[node.op].accepts, f"{node.op} does not take this type"
    if node.op == "cast":
        yield node.dtype in DTYPES | FP8, "kernels do not have the result's type"
    elif node.op == "bitcast":
        yield node.dtype.itemsize == types[0].itemsize, "the widths differ"
    else:
        expected = torch.bool if node.op in COMPARISONS else types[0]
        yield node.dtype == expected, "the result's type is wrong"


def _addressing_rules(node: View | Gather) -> Rules:
    source, *positions = node.operands
    fixed = [index for index in node.index if index is not None]
    yield len(node.index) == source.rank == len(fixed) + len(positions), "it needs an index an axis"
    yield node.dtype == source.dtype, "it changes the type"
    yield _is_over_axes(fixed, node), "its index has a foreign variable"
    fit = all(p.shape == node.shape and p.dtype in INTEGERS for p in positions)
    yield fit, "the positions are not integers of the result's shape"


def _is_over_axes(indices: Iterable[Index], node: Node) -> bool:
    own = frozenset().union(*(axis.variables for axis in axes(node.shape)))
    return all(index.variables <= own for index in indices)
