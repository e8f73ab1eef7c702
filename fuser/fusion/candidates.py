"""The configs that each template offers for a bundle of groups on a target."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from fuser.fusion.cost import staged_bytes
from fuser.fusion.geometry import (
    VECTOR,
    AttentionShape,
    GemmShape,
    GroupNormShape,
    TransposeShape,
    ceil_div,
    fit,
    power_of_two,
    reduces_across_memory,
    rows_and_columns,
    tile_parts,
)
from fuser.fusion.group import Group
from fuser.fusion.siblings import Bundle
from fuser.ir.graph import upstream
from fuser.ir.nodes import Attention, Contract, Fill, Map, Node, Reduce
from fuser.ir.scalar import FLOAT_FUNCTIONS, FP8
from fuser.targets import Target
from fuser.targets.config import Config
from fuser.targets.spaces import Tile

# Accumulator elements that a thread can hold beside its operands and addresses.
_REGISTERS = 128
_PROLOGUE_REGISTERS = 48
_MOST_CHUNKS = 256
_MOST_VECTORS = 4
# Elements in the tiles with which a group norm merges its statistics.
_LARGEST_MERGE = 4096
# Functions that no GPU has an instruction for. Their polynomials need registers of their own.
_POLYNOMIALS = {*FLOAT_FUNCTIONS, "pow", "atan2", "erf1p"} - {
    "exp",
    "exp2",
    "sqrt",
    "rsqrt",
    "sigmoid",
}
# The least depth of a step that two of AMD's matrix instructions share, in elements and in bytes.
_PACKED_DEPTH, _PACKED_BYTES = 32, 64


def may_spill(bundle: Bundle, config: Config, target: Target) -> bool:
    """Whether full accumulators leave too little for a second weight, a norm or a polynomial.

    From sm90 on, the operands stay in shared memory, which leaves room for all but the moments
    of several blocks.
    """
    room = _REGISTERS * config.warps * target.warp_size
    height, width = bundle[0].block or (1, 1)
    several = 1 < height < config.block_m or 1 < width < config.block_n
    crowded = target.matrix_rows == VECTOR or (several and config.split == 1)
    return crowded and any(
        len(group.contractions) * config.block_m * config.block_n >= room
        and (
            len(group.contractions) > 1
            or group.reductions
            or any(isinstance(node, Map) and node.op in _POLYNOMIALS for node in group.nodes)
        )
        for group in bundle
    )


def pointwise(bundle: Bundle, target: Target) -> Iterator[Config]:
    if not (bundle[0].anchor or all(map(TransposeShape.of, bundle))):
        sides = zip(*map(rows_and_columns, bundle), strict=True)
        tallest, widest = (max(axes.size for axes in side) for side in sides)
        yield from _streaming("pointwise", tallest, widest, target)


def transpose(bundle: Bundle, target: Target) -> Iterator[Config]:
    """One config, a run of channels for each thread: a model has many such launches to tune."""
    if all(map(TransposeShape.of, bundle)):
        elements, warps = min(target.space.streaming_tiles, key=lambda tile: abs(tile[0] - 1024))
        yield Config("transpose", elements // 8, 8, warps=warps)


def depthwise(bundle: Bundle, target: Target) -> Iterator[Config]:
    node = bundle[0].anchor
    if isinstance(node, Contract) and not node.uses_tensor_cores:
        size = GemmShape.of(node)
        yield from _streaming("depthwise", size.m, size.batch * size.n, target)


def _streaming(template: str, rows: int, columns: int, target: Target) -> Iterator[Config]:
    for elements, warps in target.space.streaming_tiles:
        for width in (elements, 128, 64, 32):
            height = fit(elements // fit(width, columns), rows)
            yield Config(template, height, fit(elements // height, columns), warps=warps)


def rows(bundle: Bundle, target: Target) -> Iterator[Config]:
    if not _reduces_a_tensor(group := bundle[0]):
        return
    rows, columns = rows_and_columns(group)
    whole = power_of_two(columns.size)
    least_rows = fit(VECTOR, rows.size) if reduces_across_memory(group) else 1
    sizes = [elements for elements, _ in target.space.streaming_tiles]
    if whole * least_rows <= target.space.longest_row:
        sizes.append(whole * least_rows)
    for elements in sizes:
        width = max(1, min(whole, elements // least_rows))
        height = fit(elements // width, rows.size)
        for per_thread in (8, 32):
            warps = min(512, max(1, height * width // per_thread)) // target.warp_size
            yield Config("rows", height, width, warps=max(1, warps))


def group_norm(bundle: Bundle, target: Target) -> Iterator[Config]:
    """Only reductions that need none of the others can be merged from parts."""
    if not _reduces_a_tensor(group := bundle[0]):
        return
    sources = upstream(
        (node.source for node in group.reductions), stop=set(group.inputs).__contains__
    )
    if not group.reductions.keys().isdisjoint(sources):
        return
    size = GroupNormShape.of(group)
    for config in _over_groups("group_norm", size, target):
        slots = power_of_two(size.groups_per_tile(config.block_n))
        widest = max(power_of_two(config.split), config.block_n if size.width.size > 1 else 1)
        if config.split > 1 and slots * widest <= _LARGEST_MERGE:
            yield config


def normalise(bundle: Bundle, target: Target) -> Iterator[Config]:
    group = bundle[0]
    if not (isinstance(group.anchor, Reduce) and group.anchor.covers):
        return
    size, parts = GroupNormShape.of(group), next(iter(group.reductions)).count
    for config in _over_groups("normalise", size, target):
        slots = power_of_two(size.groups_per_tile(config.block_n))
        if slots == 1 or slots * config.block_n <= _LARGEST_MERGE:
            yield replace(
                config, block_k=fit(max(1, config.block_m * config.block_n // slots), parts)
            )


def spans_a_group(group: Group, config: Config) -> bool:
    return config.block_n >= GroupNormShape.of(group).width.size


def _reduces_a_tensor(group: Group) -> bool:
    """As opposed to merging the partial statistics that its producer wrote."""
    return isinstance(group.anchor, Reduce) and not group.anchor.covers


def _over_groups(template: str, size: GroupNormShape, target: Target) -> Iterator[Config]:
    for elements, warps in target.space.streaming_tiles[-3:]:
        for lanes in (64, 128, 256):
            lanes = max(fit(lanes, size.channels), power_of_two(size.width.size))
            pixels = fit(max(1, elements // lanes), size.pixels.size)
            tiles = ceil_div(size.pixels.size, pixels)
            for chunks in (1, 8, 16, 32, 64, 128, _MOST_CHUNKS):
                split = ceil_div(tiles, ceil_div(tiles, chunks))
                yield Config(template, pixels, lanes, warps=warps, split=split)


def matmul(bundle: Bundle, target: Target) -> Iterator[Config]:
    if (node := _tensor_core_anchor(bundle)) and not (bundle[0].inner or _steps_by_tap(node)):
        yield from _gemm("matmul", bundle, target)


def conv(bundle: Bundle, target: Target) -> Iterator[Config]:
    if (node := _tensor_core_anchor(bundle)) and _steps_by_tap(node) and not bundle[0].inner:
        yield from _gemm("conv", bundle, target, by_tap=True)


def chain(bundle: Bundle, target: Target) -> Iterator[Config]:
    if _tensor_core_anchor(bundle) and bundle[0].inner:
        yield from _gemm("chain", bundle, target)


def matvec(bundle: Bundle, target: Target) -> Iterator[Config]:
    first, node = bundle[0], _tensor_core_anchor(bundle)
    if not node or first.reductions or first.inner or first.addend or _is_gated(bundle):
        return
    if (size := GemmShape.of(node)).m <= _MOST_VECTORS:
        tiles = itertools.product(target.space.streaming_tiles[-2:], (2, 8, 32))
        for (elements, warps), block_n in tiles:
            yield Config("matvec", 1, block_n, fit(elements // block_n, size.k), warps)


def _tensor_core_anchor(bundle: Bundle) -> Contract | None:
    node = bundle[0].anchor
    return node if isinstance(node, Contract) and node.uses_tensor_cores else None


def _steps_by_tap(node: Contract) -> bool:
    """With few channels, a convolution's step spans several taps, as a matmul's does."""
    return node.convolution and node.depth_rank > 1 and node.depth[-1] >= VECTOR


def _is_gated(bundle: Bundle) -> bool:
    return any(len(group.contractions) > 1 for group in bundle)


def _gemm(name: str, bundle: Bundle, target: Target, *, by_tap: bool = False) -> Iterator[Config]:
    space, itemsize = target.space, bundle[0].contractions[0].source.dtype.itemsize
    sizes = [GemmShape.of(group.contractions[0], by_tap=by_tap) for group in bundle]
    outputs, gated = sum(size.batch * size.m * size.n for size in sizes), _is_gated(bundle)
    for m, n, k, warps in _tiles(bundle, sizes, target):
        steps = sizes[0].steps(k)
        staged = max(staged_bytes(group, m, n, k) for group in bundle)
        # Without a pipeline, a prologue's loads go to registers and need no shared memory.
        depths = [d for d in space.stages if min(d, steps) * staged <= target.shared_bytes] or [1]
        fitting = _knobs(m, n, k, itemsize, target)
        for split, stages, knobs in itertools.product(space.splits, depths, fitting):
            stages = min(stages, ceil_div(steps, split))
            starved = outputs * split <= 2 * target.processors * m * n
            can_split = starved and steps >= split and not gated
            if split == 1 or can_split:
                split = ceil_div(steps, ceil_div(steps, split))
                config = Config(name, m, n, k, warps, stages, split, **knobs)
                yield from [config, replace(config, counted=True)] if split > 1 else [config]


def _tiles(bundle: Bundle, sizes: list[GemmShape], target: Target) -> Iterator[Tile]:
    """The search space's tiles, shrunk to the problem and to the registers."""
    first, space = bundle[0], target.space
    node = first.contractions[0]
    accumulators = max(len(group.contractions) for group in bundle)
    left, right = map(max, zip(*(group.operand_costs for group in bundle), strict=True))
    # A reduction in the epilogue needs a tile of one block or `several`, and a chain its whole row.
    height, width = first.block or (1, sizes[0].n if first.inner else 1)
    true_fp32 = node.source.dtype == torch.float32 and not node.tf32
    least_k = 2 * VECTOR if node.source.dtype in FP8 else VECTOR
    tiles = space.fp32_tiles if true_fp32 else space.tensor_tiles
    for several, (m, n, k, warps) in itertools.product(range(1 + first.writes_partials), tiles):
        m = fit(m, max(size.m for size in sizes), VECTOR)
        if accumulators > 1 and n > VECTOR:
            n = power_of_two(n) // 2
        n = fit(n, max(size.n for size in sizes), VECTOR)
        if width > 1 and not (several and tile_parts(n)[-1][1] >= width):
            n, warps = max(VECTOR, power_of_two(width)), max(warps, 4)
            m = max(VECTOR, min(m, _REGISTERS // 2 * warps * target.warp_size // n))
        if height > 1 and not (several and m > height):
            m, k = height, min(k, max(64, k * m // height))
            warps = max(warps, min(8, power_of_two(m * n // (64 * target.warp_size))))
        k = k // 2 if node.tf32 else k * least_k // VECTOR
        k = fit(k, sizes[0].channels, least_k)
        warps = max(1, min(warps, m * n // (4 * target.warp_size)))
        # What is not a plain load passes through registers.
        awkward = m * (left - 1) + n * (right - accumulators)
        while k > least_k and (
            awkward * k > _PROLOGUE_REGISTERS * warps * target.warp_size
            or staged_bytes(first, m, n, k) > target.shared_bytes // 2
        ):
            k //= 2
        yield m, n, k, warps


def attention(bundle: Bundle, target: Target) -> Iterator[Config]:
    node, inner = bundle[0].anchor, bundle[0].inner
    if not isinstance(node, Attention):
        return
    size, space = AttentionShape.of(node), target.space
    key_width, value_width = (
        sum(part for _, part in tile_parts(width)) for width in (size.key_width, size.value_width)
    )
    itemsize = max(operand.dtype.itemsize for operand in node.operands[:3])
    smallest = min(space.attention_tiles)
    for tile in space.attention_tiles:
        m, n = fit(tile[0], size.queries, VECTOR), fit(tile[1], size.keys, VECTOR)
        held = m * (value_width + n) * itemsize // 2
        roomy = held <= _REGISTERS * tile[3] * target.warp_size
        fitting = _knobs(m, n, min(n, key_width), itemsize, target)
        for stages, knobs in itertools.product((1, *space.stages[:2]), fitting):
            stages = stages + 1 if inner else min(stages, ceil_div(size.keys, n))
            streamed = stages * n * (key_width + value_width)
            shared = (streamed + m * (key_width + n)) * itemsize
            shared += stages * m * n * sum(o.dtype.itemsize for o in _dense_extras(node))
            if (roomy and shared <= target.shared_bytes) or (
                tile == smallest and stages <= 1 + bool(inner)
            ):
                yield Config("attention", m, n, 32 if inner else 0, tile[3], stages, **knobs)


def _knobs(m: int, n: int, k: int, itemsize: int, target: Target) -> list[dict[str, Any]]:
    """Those whose matrix instructions fit inside every part of the tile."""
    narrowest = min(m, *(part for _, part in tile_parts(n)))
    can_pack = k >= max(_PACKED_DEPTH, _PACKED_BYTES // itemsize)
    return [
        knobs._asdict()
        for knobs in target.space.knobs
        if knobs.mfma <= narrowest and (knobs.kpack == 1 or can_pack)
    ]


def _dense_extras(node: Attention) -> list[Node]:
    return [extra for extra in node.operands[3:] if not isinstance(extra, Fill)]
