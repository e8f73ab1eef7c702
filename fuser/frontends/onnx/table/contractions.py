"""Matrix products, convolutions and poolings."""

import math
from collections.abc import Sequence
from functools import partial

from fuser.frontends.onnx.table.registry import RUNTIME, lowers
from fuser.frontends.oplib import arithmetic, contractions, reductions, require
from fuser.frontends.oplib.attributes import chosen, image_steps
from fuser.frontends.oplib.windows import Padding, Pooling, biased, halved, same_padding, spans
from fuser.ir import ops
from fuser.ir.nodes import Fill, Map, Node
from fuser.ir.scalar import FLOATS, compute_type

_ODD_ONE_FIRST = {"SAME_UPPER": False, "SAME_LOWER": True}


@lowers("MatMul")
def matmul(a: Node, b: Node) -> Node:
    return contractions.matmul(_with_empty_rows_named(a), b)


def _with_empty_rows_named(weights: Node) -> Node:
    """PyTorch exports attention's "a fully masked row is zero" as "a softmax's NaNs are zero".

    The first is what an attention kernel does. They differ only if a score is NaN or +inf.
    """
    match weights:
        case Map(op="where", operands=(Map(op="ne", operands=tested), Fill(value=0), x)):
            match x.source if isinstance(x, Map) and x.op == "cast" else x:
                case Map(op="div", operands=(Map(op="exp", source=Map(op="sub") as shifted), _)):
                    if tested == (x, x) and x.origin.op == "Softmax":
                        return ops.where(ops.apply("eq", shifted.operands[1], -math.inf), 0, x)
    return weights


@lowers("Gemm", RUNTIME + "FusedMatMul")
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Node:
    require(not transBatchA and not transBatchB, "it transposes its batches")
    require(a.dtype in FLOATS or alpha % 1 == beta % 1 == 0, "it scales integers by a fraction")
    a, b = (
        ops.transpose(x) if turn and x.rank > 1 else x for x, turn in ((a, transA), (b, transB))
    )
    return contractions.addmm(c or a, a, b, alpha=alpha, beta=beta if c else 0)


@lowers("Einsum")
def einsum(*operands: Node, equation: str) -> Node:
    return contractions.einsum(equation, operands)


def _stated_padding(x: Node, pads: Sequence[int] | None) -> Padding:
    count = x.rank - 2
    require(pads is None or len(pads) == 2 * count, "`pads` does not have two numbers an axis")
    return list(zip(pads[:count], pads[count:], strict=True)) if pads else [(0, 0)] * count


def _padding(
    x: Node, covered: list[int], strides: list[int], auto_pad: str, pads: list[int] | None
) -> Padding:
    if auto_pad in ("NOTSET", "VALID", ""):
        return _stated_padding(x, None if auto_pad == "VALID" else pads)
    return same_padding(x, covered, strides, chosen(auto_pad, _ODD_ONE_FIRST))


@lowers("Conv")
def conv(
    x: Node,
    kernel: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Node:
    strides, dilations = image_steps(x.rank, strides), image_steps(x.rank, dilations)
    padding = _padding(x, spans(kernel.shape[2:], dilations), strides, auto_pad, pads)
    total = ops.conv(x, kernel, strides, padding, dilations, group, dtype=compute_type(x.dtype))
    return biased(total, bias, x.dtype)


@lowers("ConvTranspose")
def conv_transpose(
    x: Node,
    kernel: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Node:
    strides, dilations = image_steps(x.rank, strides), image_steps(x.rank, dilations)
    image, extras = x.shape[2:], output_padding or [0] * (x.rank - 2)
    cropping = _stated_padding(x, None if auto_pad == "VALID" else pads)
    if auto_pad in _ODD_ONE_FIRST and not output_shape:
        output_shape = [n * stride for n, stride in zip(image, strides, strict=True)]
    if output_shape:
        covered, wanted = spans(kernel.shape[2:], dilations), output_shape[-len(image) :]
        axes = zip(image, strides, covered, extras, wanted, strict=True)
        spare = [(n - 1) * stride + span + extra - size for n, stride, span, extra, size in axes]
        cropping = [halved(n, auto_pad != "SAME_UPPER") if n > 0 else (0, n) for n in spare]
    cropping = [(before, after - n) for (before, after), n in zip(cropping, extras, strict=True)]
    wide = compute_type(x.dtype)
    total = ops.conv_transposed(x, kernel, strides, cropping, dilations, group, dtype=wide)
    return biased(total, bias, x.dtype)


def _pool(
    kind: str,
    x: Node,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    count_include_pad: bool = False,
    p: int = 2,
    storage_order: int = 0,
) -> Node:
    size, strides, dilations = (image_steps(x.rank, n) for n in (kernel_shape, strides, dilations))
    covered = spans(size, dilations)
    padding, overhang = _padding(x, covered, strides, auto_pad, pads), []
    for n, span, stride, (before, after) in zip(
        x.shape[2:], covered, strides, padding, strict=True
    ):
        extra = (span - n - before - after) % stride if ceil_mode else 0
        starts_in_padding = ceil_mode and after + extra >= span
        overhang.append(extra - stride if starts_in_padding else extra)
    pooling = Pooling(size, strides, padding, overhang, dilations)
    if kind == "Max":
        return pooling.of("max", x)
    if kind == "Average":
        is_disputed = count_include_pad and max(dilations) > 1 and max(overhang) > 0
        require(not is_disputed, "ONNX and ONNX Runtime count its last, dilated window differently")
        return pooling.mean(x, count_padding=count_include_pad)
    total = pooling.of("sum", arithmetic.power(ops.apply("abs", ops.widen(x)), p))
    return ops.cast(arithmetic.power(total, 1 / p), x.dtype)


def _global_pool(op: str, x: Node) -> Node:
    return ops.reduce(op, x, range(2, x.rank), keepdim=True)


for _kind in ("Max", "Average", "Lp"):
    lowers(f"{_kind}Pool")(partial(_pool, _kind))
lowers("GlobalMaxPool")(partial(_global_pool, "max"))
lowers("GlobalAveragePool")(partial(_global_pool, "mean"))


@lowers("GlobalLpPool")
def global_lp_pool(x: Node, *, p: int = 2) -> Node:
    require(x.rank > 2, "it has no image")
    return reductions.vector_norm(x, p, range(2, x.rank), keepdim=True)
