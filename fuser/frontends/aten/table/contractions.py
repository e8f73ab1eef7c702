"""Matrix products, convolutions and attention."""

from collections.abc import Sequence
from functools import partial

from fuser.frontends.aten.table.registry import lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.arguments import along, per_axis, promoted
from fuser.frontends.oplib.contractions import addmm, einsum, linear, matmul, require_one_type
from fuser.ir import ops
from fuser.ir.nodes import Node
from fuser.ir.scalar import Scalar, compute_type

lowers("matmul mm.default bmm.default mv dot")(matmul)
lowers("linear")(linear)
lowers("einsum")(einsum)


@lowers("addmm.default baddbmm.default addmv")
def scaled_addmm(addend: Node, a: Node, b: Node, *, beta: Scalar = 1, alpha: Scalar = 1) -> Node:
    # Eager skips the product, and any NaN in it, only for some types, sizes and devices.
    require(alpha != 0, "its alpha is 0")
    return addmm(addend, a, b, beta=beta, alpha=alpha)


@lowers("outer")
def outer(a: Node, b: Node) -> Node:
    a, b = promoted(a, b)
    require_one_type(a, b)
    return ops.mul(ops.unsqueeze(a, 1), b)


@lowers("convolution")
def convolution(
    x: Node,
    kernel: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Node:
    require_one_type(x, kernel)
    batched, spatial = x.rank == kernel.rank, kernel.rank - 2
    require(x.shape[-spatial - 1], "it has no channels")
    stride, dilation = per_axis(stride, spatial), per_axis(dilation, spatial)
    if padding == "same":
        extents = [(taps - 1) * gap for taps, gap in zip(kernel.shape[2:], dilation, strict=True)]
        sides = [(total // 2, total - total // 2) for total in extents]
    else:
        sides = [(n, n) for n in per_axis(0 if isinstance(padding, str) else padding, spatial)]
    if transposed:
        extras = per_axis(output_padding, spatial)
        sides = [(n, n - extra) for (n, _), extra in zip(sides, extras, strict=True)]
    convolve = partial(ops.conv_transposed if transposed else ops.conv, dtype=compute_type(x.dtype))
    result = convolve(
        x if batched else ops.unsqueeze(x, 0), kernel, stride, sides, dilation, groups
    )
    if bias:
        result = ops.add(result, along(ops.cast(bias, result.dtype), 1, result.rank))
    result = ops.cast(result, x.dtype)
    return result if batched else ops.select(result, 0, 0)


@lowers("conv1d conv2d conv3d")
def conv(
    x: Node,
    kernel: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
) -> Node:
    return convolution(x, kernel, bias, stride, padding, dilation, False, [0], groups)


@lowers("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(
    x: Node,
    kernel: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    dilation: Sequence[int],
) -> Node:
    return convolution(x, kernel, bias, stride, padding, dilation, True, output_padding, groups)


@lowers("scaled_dot_product_attention")
def attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    require(not dropout, "its dropout is random; call eval()")
    require_one_type(q, k, v)
    return ops.attention(q, k, v, mask, causal=causal, scale=scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention_for_cpu(
    q: Node,
    k: Node,
    v: Node,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> tuple[Node, None]:
    return attention(q, k, v, attn_mask, dropout, causal, scale=scale), None
