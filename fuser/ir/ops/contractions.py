"""Matmul, convolution and attention, all as `Contract` over views."""

import math
from collections.abc import Hashable, Sequence

import torch

from fuser.errors import FuserError
from fuser.ir.index import axes
from fuser.ir.nodes import Contract, Node
from fuser.ir.ops.elementwise import add, apply, broadcast_shapes, cast, mul, where
from fuser.ir.ops.leaves import full, index_values
from fuser.ir.ops.reductions import reduce, softmax
from fuser.ir.ops.views import broadcast, flip, pad, permute, reshape, transpose, view, windows
from fuser.ir.scalar import compute_type

Labels = Sequence[Hashable]


def einsum(
    a: Node,
    a_labels: Labels,
    b: Node,
    b_labels: Labels,
    labels: Labels,
    *,
    dtype: torch.dtype | None = None,
    convolution: bool = False,
) -> Node:
    """Sums products over the axes whose labels are not in `labels`, in the order `a` has them.

    An operand has each label at most once, and axes of one label are of one size. `dtype` is the
    result's type, which may be wider than the operands'.
    """
    dtype = dtype or a.dtype
    a, a_labels = _sum_private_axes(a, a_labels, {*b_labels, *labels})
    b, b_labels = _sum_private_axes(b, b_labels, {*a_labels, *labels})
    sizes = dict(zip(a_labels, a.shape, strict=True))
    if any(sizes.setdefault(label, n) != n for label, n in zip(b_labels, b.shape, strict=True)):
        raise FuserError(f"tensors of shapes {list(a.shape)} and {list(b.shape)} do not contract")
    if not a.numel or not b.numel:
        return full([sizes[label] for label in labels], 0, dtype)
    batch = [label for label in labels if label in a_labels and label in b_labels]
    rows = [label for label in labels if label not in b_labels]
    columns = [label for label in labels if label not in a_labels]
    depth = [label for label in a_labels if label not in labels]
    produced = batch + rows + columns
    result = Contract(
        shape=tuple(sizes[label] for label in produced),
        dtype=dtype,
        operands=(
            _ordered(a, a_labels, batch + rows + depth),
            _ordered(b, b_labels, batch + columns + depth),
        ),
        batch_rank=len(batch),
        depth_rank=len(depth),
        convolution=convolution,
    )
    return _ordered(result, produced, labels)


def matmul(a: Node, b: Node, *, dtype: torch.dtype | None = None) -> Node:
    """NumPy's `matmul`, with its vectors and its broadcast batches."""
    rows, columns = ["m"] * (a.rank > 1), ["n"] * (b.rank > 1)
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    shared = list(range(len(batch)))

    def labelled(x: Node, last: list[str]) -> tuple[Node, Labels]:
        if x.rank <= 2:
            return x, last
        return broadcast(x, batch + x.shape[-2:]), [*shared, *last]

    left, right = labelled(a, [*rows, "k"]), labelled(b, ["k", *columns])
    return einsum(*left, *right, [*shared, *rows, *columns], dtype=dtype)


def conv(
    x: Node,
    kernel: Node,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int = 1,
    *,
    spacing: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Node:
    """Cross-correlates `x [N, C, *image]` with `kernel [O, C / groups, *taps]`.

    `spacing` sets the pixels of `x` that far apart before it is padded.
    """
    outputs, channels, *taps = kernel.shape
    patches = windows(pad(x, padding, 0, spacing), taps, stride, dilation)
    patches = reshape(patches, (x.shape[0], groups, channels, *patches.shape[2:]))
    image, tap_labels = ([(kind, axis) for axis in range(len(taps))] for kind in ("image", "tap"))
    channels_last = ["n", "g", *image, *tap_labels, "c"]
    result = einsum(
        _ordered(patches, ["n", "g", "c", *image, *tap_labels], channels_last),
        channels_last,
        reshape(kernel, (groups, outputs // groups, channels, *taps)),
        ["g", "o", "c", *tap_labels],
        ["n", "g", "o", *image],
        dtype=dtype,
        convolution=True,
    )
    return reshape(result, (x.shape[0], outputs, *result.shape[3:]))


def conv_transposed(
    x: Node,
    kernel: Node,
    stride: Sequence[int],
    cropping: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int = 1,
    *,
    dtype: torch.dtype | None = None,
) -> Node:
    """For `kernel [C, O / groups, *taps]`. `cropping` is cut from each side of the full result."""
    channels, outputs, *taps = kernel.shape
    swapped = transpose(reshape(kernel, (groups, channels // groups, outputs, *taps)), 1, 2)
    kernel = reshape(swapped, (groups * outputs, channels // groups, *taps))
    extents = [(size - 1) * gap for size, gap in zip(taps, dilation, strict=True)]
    padding = [
        (r - before, r - after) for r, (before, after) in zip(extents, cropping, strict=True)
    ]
    kernel = flip(kernel, range(2, kernel.rank))
    return conv(x, kernel, [1] * len(taps), padding, dilation, groups, spacing=stride, dtype=dtype)


def attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Node:
    """PyTorch's `scaled_dot_product_attention`, grouped heads included, spelled in primitives."""
    k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    scores = matmul(q, transpose(k), dtype=compute_type(q.dtype))
    scores = mul(scores, max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if mask is not None and mask.dtype == torch.bool:
        scores = add(scores, where(mask, 0, full((), -math.inf, scores.dtype)))
    elif mask is not None:
        scores = add(scores, cast(mask, scores.dtype))
    if causal:
        query, key = axes(scores.shape[-2:])
        behind = index_values(scores.shape[-2:], query - key, torch.int32)
        scores = where(apply("ge", behind, 0), scores, -math.inf)
    return matmul(cast(softmax(scores, -1, zero_empty_rows=True), v.dtype), v)


def _repeat_heads(x: Node, q: Node) -> Node:
    if min(x.rank, q.rank) < 3 or not 1 < x.shape[-3] < q.shape[-3]:
        return x
    shape = (*x.shape[:-3], q.shape[-3], *x.shape[-2:])
    *batch, head, row, column = axes(shape)
    return view(x, shape, [*batch, head // (q.shape[-3] // x.shape[-3]), row, column])


def _ordered(x: Node, labels: Labels, order: Labels) -> Node:
    return permute(x, [list(labels).index(label) for label in order])


def _sum_private_axes(x: Node, labels: Labels, shared: set[Hashable]) -> tuple[Node, Labels]:
    private = [axis for axis, label in enumerate(labels) if label not in shared]
    return reduce("sum", x, private), [label for label in labels if label in shared]
