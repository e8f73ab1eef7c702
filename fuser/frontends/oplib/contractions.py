"""Matrix products and `einsum`."""

from collections import Counter
from collections.abc import Hashable, Sequence

from fuser.frontends.oplib import require
from fuser.ir import ops
from fuser.ir.index import axes
from fuser.ir.nodes import Node
from fuser.ir.scalar import NUMBERS, Scalar, compute_type

Labelled = tuple[Node, list[Hashable]]


def require_one_type(*operands: Node) -> None:
    types = {operand.dtype for operand in operands}
    require(len(types) == 1 and types <= NUMBERS, "its operands are not numbers of one type")


def matmul(a: Node, b: Node) -> Node:
    require_one_type(a, b)
    return ops.matmul(a, b)


def addmm(addend: Node, a: Node, b: Node, *, beta: Scalar = 1, alpha: Scalar = 1) -> Node:
    require_one_type(a, b)
    result = ops.matmul(a, b, dtype=compute_type(a.dtype))
    if alpha != 1:
        result = ops.mul(result, alpha)
    if beta != 0:  # otherwise even a NaN in the addend is ignored
        addend = ops.cast(addend, result.dtype)
        result = ops.add(result, addend if beta == 1 else ops.mul(addend, beta))
    return ops.cast(result, a.dtype)


def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    weight = ops.transpose(weight) if weight.rank > 1 else weight
    return addmm(bias, x, weight) if bias else matmul(x, weight)


def einsum(equation: str, operands: Sequence[Node], *, path: Sequence[int] | None = None) -> Node:
    require_one_type(*operands)
    sources, arrow, target = equation.replace(" ", "").partition("->")
    terms = [
        (x, _labels(text, x.rank)) for x, text in zip(operands, sources.split(","), strict=True)
    ]
    counts = Counter(label for _, labels in terms for label in labels)
    hidden = sum(isinstance(label, int) for label in counts)
    if not arrow:
        once = (label for label, count in counts.items() if isinstance(label, str) and count == 1)
        target = "..." + "".join(sorted(once))
    wanted = _labels(target, len(target.replace("...", "")) + hidden)
    sizes: dict[Hashable, int] = dict.fromkeys(counts, 1)
    for x, labels in terms:
        sizes |= {label: n for label, n in zip(labels, x.shape, strict=True) if n != 1}
    terms = [_with_distinct_labels(x, labels, sizes) for x, labels in terms]
    # `path` is opt_einsum's order of contraction, as pairs of places in the shrinking list.
    order = iter(path or [])
    while len(terms) > 1:
        places = sorted((next(order), next(order))) if path else [0, 1]
        right, left = terms.pop(places[1]), terms.pop(places[0])
        needed = dict.fromkeys([*wanted, *(label for _, labels in terms for label in labels)])
        kept = [label for label in needed if label in left[1] or label in right[1]]
        terms.insert(len(terms) if path else 0, (_product(left, right, kept), kept))
    return _summed_to(*terms[0], wanted)


def _labels(text: str, rank: int) -> list[Hashable]:
    """A label an axis. The axes under an ellipsis are numbered from their end."""
    before, dots, after = text.partition("...")
    return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]


def _with_distinct_labels(x: Node, labels: list[Hashable], sizes: dict[Hashable, int]) -> Labelled:
    """Takes the diagonal over a repeated label, and broadcasts axes of size 1."""
    fits = all(size in (1, sizes[label]) for label, size in zip(labels, x.shape, strict=True))
    require(fits, "its operands give one label different sizes")
    distinct = list(dict.fromkeys(labels))
    shape = tuple(sizes[label] for label in distinct)
    at = dict(zip(distinct, axes(shape), strict=True))
    index = [at[label] * (size > 1) for label, size in zip(labels, x.shape, strict=True)]
    return ops.view(x, shape, index), distinct


def _summed_to(x: Node, labels: list[Hashable], wanted: list[Hashable]) -> Node:
    summed = ops.reduce("sum", x, [a for a, label in enumerate(labels) if label not in wanted])
    left = [label for label in labels if label in wanted]
    return ops.permute(summed, [left.index(label) for label in wanted])


def _product(left: Labelled, right: Labelled, kept: list[Hashable]) -> Node:
    if any(label in right[1] and label not in kept for label in left[1]):
        return ops.einsum(*left, *right, kept)
    factors = []
    for x, labels in (left, right):
        x = _summed_to(x, labels, own := [label for label in kept if label in labels])
        factors.append(ops.reshape(x, [x.shape[own.index(k)] if k in own else 1 for k in kept]))
    return ops.mul(*factors)
