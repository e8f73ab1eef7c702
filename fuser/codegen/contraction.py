"""Fills in the templates of contractions on tensor cores: matmul, conv and chain."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from fuser.codegen.body import Body
from fuser.codegen.reductions import split_outputs, two_pass_reductions
from fuser.codegen.scope import Scope
from fuser.codegen.stage import Stage, render_stage
from fuser.codegen.tiles import Dim, named_parts
from fuser.fusion.geometry import VECTOR, GemmShape, ceil_div, fit, power_of_two
from fuser.fusion.group import Group
from fuser.ir.index import ZERO, Index, Point, Shape, unravel
from fuser.ir.matching import Element, is_float_cast, under_views
from fuser.ir.nodes import Attention, Contract, Map, Node, Reduce, Weight
from fuser.ir.scalar import HALVES, compute_type
from fuser.targets import Target
from fuser.targets.config import Config

# Programs that run together take this many rows of tiles, and so share operands in the cache.
_GROUP_M = 8
_SUM_TILE = 1024
# Up to this width, the epilogue's vectors are worth their registers for the length of the loop.
_WIDEST_PRELOAD = 64
# The elements of residuals that a thread can hold meanwhile.
_EARLY_ELEMENTS = 32


def dot_options(node: Contract | Attention, operand: Node, target: Target) -> str:
    """What follows the operands of its `tl.dot`."""
    precision = target.tf32 if node.tf32 else "ieee"
    return f', input_precision="{precision}"' if operand.dtype == torch.float32 else ""


@dataclass(frozen=True)
class _Accumulator:
    """One accumulator, and the right operand that feeds it."""

    acc: str
    b: str
    n: Dim
    scope: Scope
    right: Element
    result: Element


@dataclass(frozen=True)
class _Part:
    """A run of a tile's columns, with its own epilogue."""

    start: int
    n: Dim
    scope: Scope
    accumulators: list[_Accumulator]


@dataclass(frozen=True)
class _Inner:
    """A chain's first contraction, whose whole depth is in one tile."""

    k_a: Dim
    k_b: Dim
    left: Scope
    right: Scope
    a: Element
    b: Element
    result: Element
    dot_options: str

    @classmethod
    def of(cls, body: Body, node: Contract, m: Dim, middle: Dim) -> "_Inner":
        depth = math.prod(node.depth)
        k_a, k_b = (
            Dim(f"inner_{name}", depth, max(VECTOR, power_of_two(depth))) for name in ("k_a", "k_b")
        )
        batch = unravel(ZERO, node.batch)
        left = batch + unravel(m.index, node.rows) + unravel(k_a.index, node.depth)
        right = batch + unravel(middle.index, node.columns) + unravel(k_b.index, node.depth)
        reads = body.group.slice(Element.of(body.group.contractions[0].source)).reads
        return cls(
            k_a,
            k_b,
            Scope(body, left, [m, k_a]),
            Scope(body, right, [middle, k_b]),
            Element.of(node.operands[0]),
            Element.of(node.operands[1]),
            next(read for read in reads if read.node is node),
            dot_options(node, node.source, body.target),
        )


@dataclass(frozen=True)
class _Addend:
    """A second contraction into the same accumulators. Each part of a split takes `steps` of it."""

    k_a: Dim
    k_b: Dim
    steps: int
    left: Scope
    rights: list[Scope]
    a: Element
    b: Element

    @classmethod
    def of(
        cls,
        body: Body,
        node: Contract,
        tile: int,
        split: int,
        batch: Dim,
        m: Dim,
        columns: list[Dim],
    ) -> "_Addend":
        depth = math.prod(node.depth)
        tile = fit(tile, depth, VECTOR)
        steps = ceil_div(depth, tile * split)
        k_a, k_b = (
            Dim(f"addend_{name}", depth, tile, split * steps * tile) for name in ("k_a", "k_b")
        )

        def factor(side: Dim, shape: Shape, along: Dim) -> Scope:
            point = unravel(batch.index, node.batch) + unravel(side.index, shape)
            return Scope(body, point + unravel(along.index, node.depth), [batch, side, along])

        rights = [factor(n, node.columns, k_b) for n in columns]
        a, b = map(Element.of, node.operands)
        return cls(k_a, k_b, steps, factor(m, node.rows, k_a), rights, a, b)


def gemm(template: str, body: Body, config: Config, *, by_tap: bool = False) -> list[Stage]:
    group, node = body.group, body.group.contractions[0]
    size = GemmShape.of(node, by_tap=by_tap)
    batch, tap = body.dim("batch", size.batch, outer=True), Dim("tap", size.taps, outer=True)
    m = body.dim("m", size.m, config.block_m, VECTOR, outer=True)
    whole = body.dim("n", size.n, config.block_n, VECTOR)
    k_a = body.dim("k_a", size.channels, config.block_k, VECTOR)
    width, n_tiles = whole.tile, whole.tiles
    steps = ceil_div(size.taps * k_a.tiles, config.split)
    split = config.split if k_a.varies else ceil_div(size.taps * k_a.tiles, steps)
    # The last of a split's sums may run past the end of the depth.
    if by_tap:
        tap = replace(tap, extent=ceil_div(split * steps, k_a.tiles))
    else:
        k_a = replace(k_a, extent=split * steps * k_a.tile)
    k_b = replace(k_a, name="k_b")

    def factor(side: Dim, depth: Dim, shape: Shape) -> Scope:
        outer = unravel(batch.index, node.batch) + unravel(side.index, shape)
        inner = unravel(tap.index * size.channels + depth.index, node.depth)
        return Scope(body, outer + inner, [batch, tap, side, depth])

    def part(suffix: str, start: int, tile: int) -> _Part:
        extent = (n_tiles - 1) * width + start + tile
        n = replace(whole, name="n" + suffix, tile=tile, extent=extent)
        accumulators = [
            _Accumulator(
                f"acc{gate}{suffix}",
                f"b{gate}{suffix}",
                n,
                factor(n, k_b, node.columns),
                Element.of(each.operands[1]),
                held_element(group, each),
            )
            for gate, each in zip(("", "_gate"), group.contractions, strict=False)
        ]
        return _Part(start, n, _result_scope(body, node, batch, m, n), accumulators)

    products = [*group.contractions, *filter(None, [group.inner])]
    rights = group.reads(*(Element.of(each.operands[1]) for each in products))
    scratch = split * node.numel if split > 1 else 0
    parts = [part(*each) for each in named_parts(width)]
    columns = [each.n for each in parts]
    threads = config.warps * body.target.warp_size
    is_steady = not (m.varies or whole.varies)
    first = render_stage(
        template,
        body,
        split * batch.tiles * m.tiles * n_tiles,
        scratch,
        parts=parts,
        accumulators=[each for part in parts for each in part.accumulators],
        addend=group.addend
        and _Addend.of(body, group.addend, config.block_k, split, batch, m, columns),
        left=factor(m, k_a, node.rows),
        batch=batch,
        m=m,
        tap=tap,
        k_a=k_a,
        k_b=k_b,
        BLOCK_M=m.tile,
        BLOCK_N=width,
        BLOCK_K=k_a.tile,
        n_tiles=n_tiles,
        steps=steps,
        SPLIT_K=split,
        counted=config.counted,
        reductions=two_pass_reductions(body),
        inner=group.inner and _Inner.of(body, group.inner, m, k_a),
        GROUP_M=math.gcd(m.tiles, _GROUP_M) if n_tiles > _GROUP_M and is_steady else 1,
        preloads=(split == 1 or config.counted)
        and width * len(group.contractions) <= _WIDEST_PRELOAD,
        early_tiles=_EARLY_ELEMENTS * threads // (m.tile * width) if split == 1 else 0,
        would_serialise=m.tile >= body.target.matrix_rows > VECTOR and _rounds_and_goes_on(group),
        b_is_weight=all(isinstance(read.node, Weight) for read in rights),
        dot_options=dot_options(node, node.source, body.target),
        **contraction_context(group, node),
    )
    if split == 1 or config.counted:
        return [first]
    return [first, _split_sum(body.for_next_launch(), split, scratch)]


def _rounds_and_goes_on(group: Group) -> bool:
    """Whether the epilogue rounds an accumulator to a half, and computes more from that."""
    results = {held_element(group, each).node for each in group.contractions}
    casts = (node for node in group.nodes if is_float_cast(node) and node.dtype in HALVES)
    rounded = {node for node in casts if under_views(node.source) in results}
    computing = (node for node in group.nodes if isinstance(node, Map | Reduce))
    return any(under_views(operand) in rounded for node in computing for operand in node.operands)


def _split_sum(body: Body, split: int, scratch: int) -> Stage:
    (node,) = body.group.contractions
    size = GemmShape.of(node)
    batch = body.dim("batch", size.batch, outer=True)
    height, block_width = body.group.block or (1, 1)
    if block_width > 1:
        n = body.dim("n", size.n, least=max(VECTOR, power_of_two(block_width)))
    else:
        n = body.dim("n", size.n, 64 if height == 1 else VECTOR)
    m = body.dim("m", size.m, _SUM_TILE // n.tile if height == 1 else 1, height, outer=True)
    return render_stage(
        "split_sum",
        body,
        batch.tiles * m.tiles * n.tiles,
        scratch,
        scope=_result_scope(body, node, batch, m, n),
        batch=batch,
        m=m,
        n=n,
        SPLIT_K=split,
        reductions=two_pass_reductions(body),
        **contraction_context(body.group, node),
    )


def _result_scope(body: Body, node: Contract, *dims: Dim) -> Scope:
    return Scope(body, result_point(node, *(dim.index for dim in dims)), dims)


def result_point(node: Contract, batch: Index, m: Index, n: Index) -> Point:
    return unravel(batch, node.batch) + unravel(m, node.rows) + unravel(n, node.columns)


def held_element(group: Group, node: Contract) -> Element:
    """What the accumulator holds in the end: with an addend, the sum of the two."""
    users = (user for user in group.nodes if group.addend in user.operands)
    return Element.of(next(users, node))


def contraction_context(group: Group, node: Contract) -> dict[str, Any]:
    a, b = map(Element.of, node.operands)
    acc_type = compute_type(node.dtype)
    return {
        "a": a,
        "b": b,
        "result": held_element(group, node),
        "dtype": node.source.dtype,
        "acc_type": acc_type,
        **split_outputs(group),
    }
