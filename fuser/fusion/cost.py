"""A rough model of a launch's time. It ranks configs, and the tuner measures the first few."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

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
)
from fuser.fusion.group import Group
from fuser.fusion.siblings import Bundle
from fuser.ir.nodes import Attention, Contract
from fuser.targets import Target
from fuser.targets.config import Config

# The cache behind all processors is about this much faster than memory.
_CACHE_SPEEDUP = 2.5
_THREADS_PER_PROCESSOR = 1024
# A sector of memory, the least that one access moves.
_SECTOR_BYTES = 32
# What each step of a pipelined loop spends on waiting for all its warps.
_BARRIER_US = 0.06


@dataclass(frozen=True)
class Work:
    """What a group asks of the GPU: `programs`, each of `steps` dependent steps and `busy_us`."""

    programs: int
    steps: float
    busy_us: float
    shared_bytes: int = 0


def total_us(
    bundle: Bundle, works: Sequence[Work], config: Config, target: Target, *, second_launch: bool
) -> float:
    """The time of a bundle's launches, given each group's work."""
    programs = sum(work.programs for work in works)
    rounds = ceil_div(programs, target.processors)
    resident = min(
        _THREADS_PER_PROCESSOR // (config.warps * target.warp_size),
        target.shared_bytes // max(1, *(work.shared_bytes for work in works)),
    )
    busy = sum(work.programs * work.busy_us for work in works) / programs * rounds
    hidden_steps = max(work.steps for work in works) / max(0.7, config.stages - 1)
    waiting = (1 + hidden_steps) * target.latency_us * ceil_div(rounds, max(1, resident))
    memory = sum(group.bytes for group in bundle) / (target.memory_gbps * 1e3)
    # These overlap, but never perfectly, and hardly at all in a short pipeline.
    pipelined = any(work.shared_bytes for work in works) and any(work.steps > 1 for work in works)
    exposed = {1: 1, 2: 0.6}.get(config.stages, 0.25) if pipelined else 0.25
    overlapped = max(busy, waiting, memory) + 0.25 * busy + exposed * waiting
    merging = _merging_us(bundle, config, target) if second_launch or config.counted else 0
    return overlapped + target.launch_us + merging


def _merging_us(bundle: Bundle, config: Config, target: Target) -> float:
    parts = sum(g.anchor.numel for g in bundle if isinstance(g.anchor, Contract)) * config.split
    traffic = 2 * 4 * parts / (target.memory_gbps * 1e3)
    return (0 if config.counted else target.launch_us) + 2 * target.latency_us + traffic


def loading_us(nbytes: float, target: Target) -> float:
    return nbytes / (_CACHE_SPEEDUP * target.memory_gbps * 1e3 / target.processors)


def _multiplying_us(
    flops: int, node: Contract | Attention, config: Config, target: Target
) -> float:
    if node.source.dtype == torch.float32:
        tflops = target.half_tflops / 2 if node.tf32 else target.fp32_tflops
    else:
        tflops = target.half_tflops * 2 / node.source.dtype.itemsize
    efficiency = 1 if config.block_m >= target.matrix_rows else 0.5
    return flops / (efficiency * tflops * 1e6 / target.processors)


def staged_bytes(group: Group, block_m: int, block_n: int, block_k: int) -> int:
    """What one step of a contraction loads. A chain loads weights in place of its left operand."""
    left, right = group.operand_costs
    rows = power_of_two(math.prod(group.inner.depth)) + block_m if group.inner else block_m * left
    return (rows + block_n * right) * block_k * group.contractions[0].source.dtype.itemsize


def matvec(group: Group, config: Config, target: Target) -> Work:
    (node,) = group.contractions
    size = GemmShape.of(node)
    programs = size.batch * size.m * ceil_div(size.n, config.block_n)
    steps = ceil_div(size.channels, config.block_k)
    loaded = steps * (config.block_n + 1) * config.block_k * node.source.dtype.itemsize
    return Work(programs, steps - 1, loading_us(loaded, target))


def gemm(group: Group, config: Config, target: Target, *, by_tap: bool = False) -> Work:
    node = group.contractions[0]
    size = GemmShape.of(node, by_tap=by_tap)
    rows, columns = fit(config.block_m, size.m, VECTOR), fit(config.block_n, size.n, VECTOR)
    tiles = size.batch * ceil_div(size.m, rows) * ceil_div(size.n, columns)
    held = rows * columns * len(group.contractions)
    added = ceil_div(math.prod(group.addend.depth), config.block_k) if group.addend else 0
    steps = ceil_div(size.steps(config.block_k) + added, config.split)
    staged = staged_bytes(group, rows, columns, config.block_k)
    multiplying = _multiplying_us(2 * held * config.block_k, node, config, target)
    loading = loading_us(staged, target)
    step = _BARRIER_US + max(multiplying, loading) + 0.3 * min(multiplying, loading)
    # Fewer threads hold more each, which leaves less room to overlap the epilogue.
    crowding = 1 + held / (config.warps * target.warp_size) / 2048
    busy = steps * step * crowding + loading_us(rows * columns * 4, target)
    # One step needs no pipeline, and its weights arrive while the launch before it runs.
    return Work(tiles * config.split, steps if steps > 1 else 0, busy, staged * config.stages)


def depthwise(group: Group, config: Config, target: Target) -> Work:
    (node,) = group.contractions
    size = GemmShape.of(node)
    tiles = ceil_div(size.m, config.block_m) * ceil_div(size.batch * size.n, config.block_n)
    loaded = (config.block_m + 1) * config.block_n * node.source.dtype.itemsize * size.channels
    return Work(tiles, size.channels, loading_us(loaded, target))


def attention(group: Group, config: Config, target: Target) -> Work:
    node = group.anchor
    assert isinstance(node, Attention)
    size = AttentionShape.of(node)
    steps, width = ceil_div(size.keys, config.block_n), size.key_width + size.value_width
    staged = config.block_n * width * node.source.dtype.itemsize
    scores = config.block_m * config.block_n
    multiplying = _multiplying_us(2 * scores * width, node, config, target)
    # The softmax takes about twenty ordinary operations a score, and rescales the result.
    softmax = (20 * scores + 2 * config.block_m * size.value_width) / (
        target.fp32_tflops * 1e6 / target.processors
    )
    step = max(multiplying + softmax, loading_us(staged, target))
    programs = size.batch * ceil_div(size.queries, config.block_m)
    return Work(programs, steps, steps * step, staged * config.stages)


def streaming(group: Group, config: Config, target: Target) -> Work:
    rows, columns = rows_and_columns(group)
    height, width = fit(config.block_m, rows.size), fit(config.block_n, columns.size)
    programs, chunks = ceil_div(rows.size, height), ceil_div(columns.size, width)
    tile_bytes = height * width * group.bytes / (rows.size * columns.size)
    if not group.reductions:
        return Work(programs * chunks, 1, loading_us(tile_bytes, target))
    passes = 1 if chunks == 1 else 1 + len(group.reductions)
    run = height if reduces_across_memory(group) else _run_of_memory(group)
    waste = max(1, _SECTOR_BYTES / run)
    per_thread = height * width / (config.warps * target.warp_size)
    steps = passes * chunks * max(1, per_thread / 32)
    return Work(programs, steps, loading_us(passes * chunks * tile_bytes * waste, target))


def transpose(group: Group, config: Config, target: Target) -> Work:
    shape = TransposeShape.of(group)
    assert shape
    programs = ceil_div(shape.channels.size, config.block_m * shape.vector)
    return Work(programs, 1, loading_us(group.bytes / programs, target))


def _run_of_memory(group: Group) -> int:
    """How many neighbours in memory belong to one row."""
    size = GroupNormShape.of(group)
    return size.width.size if size.groups.size > 1 else size.width.size * size.pixels.size


def group_norm(group: Group, config: Config, target: Target) -> Work:
    programs, steps, streamed, per_tile = _over_groups(group, config)
    loaded = 1.5 * streamed + 8 * config.split * per_tile
    return Work(programs, 2 * steps, loading_us(loaded, target))


def normalise(group: Group, config: Config, target: Target) -> Work:
    programs, steps, streamed, per_tile = _over_groups(group, config)
    merged = sum(node.count for node in group.reductions)
    merging = ceil_div(merged, config.block_k)
    return Work(programs, steps + merging, loading_us(streamed + 4 * merged * per_tile, target))


def _over_groups(group: Group, config: Config) -> tuple[int, int, float, int]:
    """A group norm's programs, and each one's steps, bytes and groups."""
    size = GroupNormShape.of(group)
    per_tile = size.groups_per_tile(config.block_n)
    programs = size.images.size * ceil_div(size.groups.size, per_tile) * config.split
    steps = ceil_div(size.pixels.size, config.block_m * config.split)
    element_bytes = group.bytes / (size.images.size * size.pixels.size * size.channels)
    return programs, steps, steps * config.block_m * config.block_n * element_bytes, per_tile
