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

_THREADS_PER_PROCESSOR, _REGISTERS_PER_PROCESSOR = 1024, 65536
# What a thread holds beside its accumulators: addresses, masks and operands.
_OTHER_REGISTERS = 48
# A sector of memory, the least that one access moves.
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Work:
    """What a group asks of the GPU: `programs`, each of `steps` dependent steps and `busy_us`."""

    programs: int
    steps: float
    busy_us: float
    shared_bytes: int = 0
    # The fp32 values that a program keeps in registers.
    accumulators: int = 0


def total_us(
    bundle: Bundle, works: Sequence[Work], config: Config, target: Target, *, second_launch: bool
) -> float:
    """The time of a bundle's launches, given each group's work."""
    programs = sum(work.programs for work in works)
    rounds = ceil_div(programs, target.processors)
    costs, threads = target.costs, config.warps * target.warp_size
    registers = max(work.accumulators for work in works) + _OTHER_REGISTERS * threads
    resident = min(
        _THREADS_PER_PROCESSOR // threads,
        target.shared_bytes // max(1, *(work.shared_bytes for work in works)),
        # AMD's processors have twice the registers, as their waves are twice as wide.
        _REGISTERS_PER_PROCESSOR * target.warp_size // 32 // registers,
    )
    busy = sum(work.programs * work.busy_us for work in works) / programs * rounds
    trip = costs.latency_us * ceil_div(rounds, max(1, resident))
    waiting = max(0, max(work.steps for work in works) - 1) / max(0.7, config.stages - 1) * trip
    # Nothing hides the first load, nor the one that a product's epilogue makes.
    unhidden = (1 + any(work.accumulators for work in works)) * trip
    memory = sum(group.bytes for group in bundle) / (target.memory_gbps * 1e3)
    # These overlap, but never perfectly, and hardly at all in a short pipeline.
    pipelined = any(work.shared_bytes for work in works) and any(work.steps > 1 for work in works)
    stalled = {1: 1, 2: 0.5}.get(config.stages, 0) * waiting if pipelined else 0
    overlapped = _overlapped_us(target, busy + stalled, waiting, memory)
    merging = _merging_us(bundle, config, target) if second_launch or config.counted else 0
    return costs.launch_us + unhidden + overlapped + merging


def _overlapped_us(target: Target, *times: float) -> float:
    return max(times) + target.costs.exposed * (sum(times) - max(times))


def _merging_us(bundle: Bundle, config: Config, target: Target) -> float:
    parts = sum(g.anchor.numel for g in bundle if isinstance(g.anchor, Contract)) * config.split
    traffic = 2 * 4 * parts / (target.memory_gbps * 1e3)
    return (0 if config.counted else target.costs.launch_us) + 2 * target.costs.latency_us + traffic


def loading_us(nbytes: float, target: Target) -> float:
    return nbytes / (target.costs.cache_speedup * target.memory_gbps * 1e3 / target.processors)


def _computing_us(operations: float, target: Target) -> float:
    return operations / (target.fp32_tflops * 1e6 / target.processors)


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
    return Work(programs, steps, loading_us(loaded, target))


def gemm(
    group: Group, config: Config, target: Target, *, by_tap: bool = False, barriers: bool = True
) -> Work:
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
    costs = target.costs
    step = costs.barrier_us * barriers + _overlapped_us(target, multiplying, loading)
    # Fewer threads hold more each, which leaves less room to overlap the epilogue.
    crowding = 1 + held / (config.warps * target.warp_size) / 2048
    epilogue = loading_us(rows * columns * 4, target) + _computing_us(
        costs.epilogue_ops * held, target
    )
    busy = steps * step * crowding + epilogue
    return Work(tiles * config.split, steps, busy, staged * config.stages, held)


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
    # Each step of the softmax also rescales the result.
    results = config.block_m * size.value_width
    softmax = _computing_us(target.costs.softmax_ops * scores + 2 * results, target)
    step = max(multiplying + softmax, loading_us(staged, target))
    programs = size.batch * ceil_div(size.queries, config.block_m)
    return Work(programs, steps, steps * step, staged * config.stages, scores + results)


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
