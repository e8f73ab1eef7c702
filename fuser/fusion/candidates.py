"""The configs that can compute a bundle of groups on a target, best first by the cost model."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from fuser.fusion.cost import estimate_us, staged_bytes
from fuser.fusion.geometry import (
    VECTOR,
    Grouped,
    Heads,
    Product,
    ceil_div,
    fit,
    power_of_two,
    reduces_across_memory,
    rows_and_columns,
    tile_parts,
)
from fuser.fusion.group import Group
from fuser.fusion.large_tiles import persistent_configs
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
# The model is rough and a launch is certain, so a second launch must promise this much.
_WORTH_A_LAUNCH = 0.75
# Elements in the tiles with which a group norm merges its statistics.
_LARGEST_MERGE = 4096
# Functions that no GPU has an instruction for. Their polynomials need registers of their own.
_POLYNOMIALS = {*FLOAT_FUNCTIONS, "pow", "atan2"} - {"exp", "exp2", "sqrt", "rsqrt", "sigmoid"}
# The least depth of a step that two of AMD's matrix instructions share, in elements and in bytes.
_PACKED_DEPTH, _PACKED_BYTES = 32, 64


def untuned_config(bundle: Bundle, target: Target) -> Config:
    safe = [config for config in offered_configs(bundle, target) if not config.needs_measuring]
    roomy = [config for config in safe if not _may_spill(bundle, config, target)]
    ranked = _ranked(roomy or safe, bundle, target)
    single = next((config for config in ranked if not config.has_second_launch), ranked[0])
    best, plain = (estimate_us(bundle, config, target) for config in (ranked[0], single))
    return ranked[0] if best < _WORTH_A_LAUNCH * plain else single


def _may_spill(bundle: Bundle, config: Config, target: Target) -> bool:
    """Whether full accumulators leave too little for a second weight, a norm or a polynomial.

    From sm90 on, the operands stay in shared memory, which leaves room.
    """
    room = _REGISTERS * config.warps * target.warp_size
    return target.matrix_rows == VECTOR and any(
        len(group.contractions) * config.rows * config.columns >= room
        and (
            len(group.contractions) > 1
            or group.swept
            or any(isinstance(node, Map) and node.op in _POLYNOMIALS for node in group.nodes)
        )
        for group in bundle
    )


def ranked_configs(bundle: Bundle, target: Target) -> list[Config]:
    return _ranked(offered_configs(bundle, target), bundle, target)


def _ranked(configs: Iterable[Config], bundle: Bundle, target: Target) -> list[Config]:
    return sorted(dict.fromkeys(configs), key=lambda config: estimate_us(bundle, config, target))


def offered_configs(bundle: Bundle, target: Target) -> Iterator[Config]:
    anchor = bundle[0].anchor
    if isinstance(anchor, Attention):
        configs = _attention(anchor, bundle[0].inner, target)
    elif isinstance(anchor, Contract) and anchor.uses_tensor_cores:
        # The model cannot tell how operands are loaded, so descriptors come first to win its ties.
        configs = itertools.chain(persistent_configs(bundle, target), _contraction(bundle, target))
    elif isinstance(anchor, Contract):
        size = Product.of(anchor, "depthwise")
        configs = _streaming("depthwise", size.rows, size.batch * size.columns, target)
    elif isinstance(anchor, Reduce) and anchor.covers:
        configs = _normalise(bundle[0], target)
    elif isinstance(anchor, Reduce):
        configs = itertools.chain(_rows(bundle[0], target), _group_norm(bundle[0], target))
    else:
        rows, columns = zip(*map(rows_and_columns, bundle), strict=True)
        tallest, widest = (max(axes.size for axes in side) for side in (rows, columns))
        configs = _streaming("pointwise", tallest, widest, target)
    return configs


def is_like_any(config: Config, offered: Iterable[Config], bundle: Bundle) -> bool:
    """Whether a config that may come from another size can compute the bundle, as those can."""
    first = bundle[0]
    height, width = first.block or (1, 2 if config.template == "chain" else 1)

    def form(each: Config) -> object:
        """With the sides of the tile that a reduction in the epilogue, or a chain, must span."""
        return each.template, each.library, height > 1 and each.rows, width > 1 and each.columns

    if form(config) not in map(form, offered):
        return False
    is_grouped = config.template in ("group_norm", "normalise")
    return not is_grouped or config.columns >= Grouped.of(first).width.size


def _streaming(template: str, rows: int, columns: int, target: Target) -> Iterator[Config]:
    for elements, warps in target.space.streaming_tiles:
        for width in (elements, 128, 64, 32):
            height = fit(elements // fit(width, columns), rows)
            yield Config(template, height, fit(elements // height, columns), warps=warps)


def _rows(group: Group, target: Target) -> Iterator[Config]:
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


def _group_norm(group: Group, target: Target) -> Iterator[Config]:
    """Only reductions that need none of the others can be merged from parts."""
    sources = upstream((node.source for node in group.swept), stop=set(group.inputs).__contains__)
    if not group.swept.keys().isdisjoint(sources):
        return
    size = Grouped.of(group)
    for config in _over_groups("group_norm", size, target):
        slots = power_of_two(size.groups_per_tile(config.columns))
        widest = max(power_of_two(config.split), config.columns if size.width.size > 1 else 1)
        if config.split > 1 and slots * widest <= _LARGEST_MERGE:
            yield config


def _normalise(group: Group, target: Target) -> Iterator[Config]:
    size, parts = Grouped.of(group), next(iter(group.swept)).count
    for config in _over_groups("normalise", size, target):
        slots = power_of_two(size.groups_per_tile(config.columns))
        if slots == 1 or slots * config.columns <= _LARGEST_MERGE:
            yield replace(config, depth=fit(max(1, config.rows * config.columns // slots), parts))


def _over_groups(template: str, size: Grouped, target: Target) -> Iterator[Config]:
    for elements, warps in target.space.streaming_tiles[-3:]:
        for lanes in (64, 128, 256):
            lanes = max(fit(lanes, size.channels), power_of_two(size.width.size))
            pixels = fit(max(1, elements // lanes), size.pixels.size)
            tiles = ceil_div(size.pixels.size, pixels)
            for chunks in (1, 8, 16, 32, 64, 128, _MOST_CHUNKS):
                split = ceil_div(tiles, ceil_div(tiles, chunks))
                yield Config(template, pixels, lanes, warps=warps, split=split)


def _contraction(bundle: Bundle, target: Target) -> Iterator[Config]:
    first, space = bundle[0], target.space
    node = first.contractions[0]
    # With few channels a step spans several taps, as a matmul's does.
    by_tap = node.convolution and node.depth_rank > 1 and node.depth[-1] >= VECTOR
    template = "chain" if first.inner else "conv" if by_tap else "matmul"
    sizes = [Product.of(group.contractions[0], template) for group in bundle]
    outputs = sum(size.batch * size.rows * size.columns for size in sizes)
    gated = any(len(group.contractions) > 1 for group in bundle)
    for rows, columns, depth, warps in _tiles(bundle, sizes, target):
        steps = sizes[0].steps(depth)
        tile = Config(template, rows, columns, depth)
        staged = max(staged_bytes(group, tile) for group in bundle)
        # Without a pipeline, a prologue's loads go to registers and need no shared memory.
        depths = [n for n in space.stages if min(n, steps) * staged <= target.shared_bytes] or [1]
        fitting = _knobs(rows, columns, depth, node.source.dtype.itemsize, target)
        for split, stages, knobs in itertools.product(space.splits, depths, fitting):
            stages = min(stages, ceil_div(steps, split))
            starved = outputs * split <= 2 * target.processors * rows * columns
            can_split = starved and steps >= split and not gated
            if split == 1 or can_split:
                split = ceil_div(steps, ceil_div(steps, split))
                config = Config(template, rows, columns, depth, warps, stages, split, **knobs)
                yield from [config, replace(config, counted=True)] if split > 1 else [config]
    if sizes[0].rows <= _MOST_VECTORS and not (first.swept or first.inner or first.addend or gated):
        for (elements, warps), columns in itertools.product(space.streaming_tiles[-2:], (2, 8, 32)):
            depth = fit(elements // columns, math.prod(node.depth))
            yield Config("matvec", 1, columns, depth, warps)


def _tiles(bundle: Bundle, sizes: list[Product], target: Target) -> Iterator[Tile]:
    """The search space's tiles, shrunk to the problem and to the registers."""
    first, space = bundle[0], target.space
    node = first.contractions[0]
    accumulators = max(len(group.contractions) for group in bundle)
    left, right = map(max, zip(*(group.operand_costs for group in bundle), strict=True))
    # A reduction in the epilogue needs its block to be the tile, and a chain its whole row.
    height, width = first.block or (1, sizes[0].columns if first.inner else 1)
    true_fp32 = node.source.dtype == torch.float32 and not node.tf32
    least_depth = 2 * VECTOR if node.source.dtype in FP8 else VECTOR
    for rows, columns, depth, warps in space.fp32_tiles if true_fp32 else space.tensor_tiles:
        rows = fit(rows, max(size.rows for size in sizes), VECTOR)
        if accumulators > 1 and columns > VECTOR:
            columns = power_of_two(columns) // 2
        columns = fit(columns, max(size.columns for size in sizes), VECTOR)
        if width > 1:
            columns, warps = max(VECTOR, power_of_two(width)), max(warps, 4)
            rows = max(VECTOR, min(rows, _REGISTERS // 2 * warps * target.warp_size // columns))
        if height > 1:
            rows, depth = height, min(depth, max(64, depth * rows // height))
            warps = max(warps, min(8, power_of_two(rows * columns // (64 * target.warp_size))))
        depth = depth // 2 if node.tf32 else depth * least_depth // VECTOR
        depth = fit(depth, sizes[0].channels, least_depth)
        warps = max(1, min(warps, rows * columns // (4 * target.warp_size)))
        # What is not a plain load passes through registers.
        awkward = rows * (left - 1) + columns * (right - accumulators)
        while depth > least_depth and (
            awkward * depth > _PROLOGUE_REGISTERS * warps * target.warp_size
            or staged_bytes(first, Config("", rows, columns, depth)) > target.shared_bytes // 2
        ):
            depth //= 2
        yield rows, columns, depth, warps


def _attention(node: Attention, inner: Contract | None, target: Target) -> Iterator[Config]:
    size, space = Heads.of(node), target.space
    key_width, value_width = (
        sum(part for _, part in tile_parts(width)) for width in (size.key_width, size.value_width)
    )
    itemsize = max(operand.dtype.itemsize for operand in node.operands[:3])
    smallest = min(space.attention_tiles)
    for tile in space.attention_tiles:
        rows, columns = fit(tile[0], size.queries, VECTOR), fit(tile[1], size.keys, VECTOR)
        held = rows * (value_width + columns) * itemsize // 2
        roomy = held <= _REGISTERS * tile[3] * target.warp_size
        fitting = _knobs(rows, columns, min(columns, key_width), itemsize, target)
        for stages, knobs in itertools.product((1, *space.stages[:2]), fitting):
            stages = stages + 1 if inner else min(stages, ceil_div(size.keys, columns))
            streamed = stages * columns * (key_width + value_width)
            shared = (streamed + rows * (key_width + columns)) * itemsize
            shared += stages * rows * columns * sum(o.dtype.itemsize for o in _dense_extras(node))
            if (roomy and shared <= target.shared_bytes) or (
                tile == smallest and stages <= 1 + bool(inner)
            ):
                yield Config(
                    "attention", rows, columns, 32 if inner else 0, tile[3], stages, **knobs
                )


def _knobs(
    rows: int, columns: int, depth: int, itemsize: int, target: Target
) -> list[dict[str, Any]]:
    """Those whose matrix instructions fit inside every part of the tile."""
    narrowest = min(rows, *(part for _, part in tile_parts(columns)))
    can_pack = depth >= max(_PACKED_DEPTH, _PACKED_BYTES // itemsize)
    return [
        knobs._asdict()
        for knobs in target.space.knobs
        if knobs.mfma <= narrowest and (knobs.kpack == 1 or can_pack)
    ]


def _dense_extras(node: Attention) -> list[Node]:
    return [extra for extra in node.operands[3:] if not isinstance(extra, Fill)]
