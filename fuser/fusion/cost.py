"""A rough model of a launch's time. It ranks configs, and the tuner measures the first few."""

import math
from dataclasses import dataclass

import torch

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
class _Work:
    """`programs` programs, each of `steps` dependent steps that keep a processor busy so long."""

    programs: int
    steps: float
    busy_us: float
    shared_bytes: int = 0


def estimate_us(bundle: Bundle, config: Config, target: Target) -> float:
    works = [_work(group, config, target) for group in bundle]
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
    return overlapped + target.launch_us + _merging_us(bundle, config, target)


def _merging_us(bundle: Bundle, config: Config, target: Target) -> float:
    if not (config.has_second_launch or config.counted):
        return 0
    parts = sum(g.anchor.numel for g in bundle if isinstance(g.anchor, Contract)) * config.split
    traffic = 2 * 4 * parts / (target.memory_gbps * 1e3)
    return (0 if config.counted else target.launch_us) + 2 * target.latency_us + traffic


def _work(group: Group, config: Config, target: Target) -> _Work:
    if isinstance(group.anchor, Attention):
        return _attention(group.anchor, config, target)
    if isinstance(group.anchor, Contract):
        if config.template == "depthwise":
            return _depthwise(group.anchor, config, target)
        if config.template == "matvec":
            return _matvec(group.anchor, config, target)
        return _contraction(group, config, target)
    if config.template in ("group_norm", "normalise"):
        return _group_norm(group, config, target)
    return _streaming(group, config, target)


def _loading_us(nbytes: float, target: Target) -> float:
    return nbytes / (_CACHE_SPEEDUP * target.memory_gbps * 1e3 / target.processors)


def _multiplying_us(
    flops: int, node: Contract | Attention, config: Config, target: Target
) -> float:
    if node.source.dtype == torch.float32:
        tflops = target.half_tflops / 2 if node.tf32 else target.fp32_tflops
    else:
        tflops = target.half_tflops * 2 / node.source.dtype.itemsize
    efficiency = 1 if config.rows >= target.matrix_rows else 0.5
    return flops / (efficiency * tflops * 1e6 / target.processors)


def staged_bytes(group: Group, tile: Config) -> int:
    """What one step of a contraction loads. A chain loads weights in place of its left operand."""
    left, right = group.operand_costs
    rows = (
        power_of_two(math.prod(group.inner.depth)) + tile.rows if group.inner else tile.rows * left
    )
    return (rows + tile.columns * right) * tile.depth * group.contractions[0].source.dtype.itemsize


def _matvec(node: Contract, config: Config, target: Target) -> _Work:
    size = Product.of(node, config.template)
    programs = size.batch * size.rows * ceil_div(size.columns, config.columns)
    steps = ceil_div(size.channels, config.depth)
    loaded = steps * (config.columns + 1) * config.depth * node.source.dtype.itemsize
    return _Work(programs, steps - 1, _loading_us(loaded, target))


def _contraction(group: Group, config: Config, target: Target) -> _Work:
    node = group.contractions[0]
    size = Product.of(node, config.template)
    rows, columns = fit(config.rows, size.rows, VECTOR), fit(config.columns, size.columns, VECTOR)
    tiles = size.batch * ceil_div(size.rows, rows) * ceil_div(size.columns, columns)
    held = rows * columns * len(group.contractions)
    added = ceil_div(math.prod(group.addend.depth), config.depth) if group.addend else 0
    steps = ceil_div(size.steps(config.depth) + added, config.split)
    staged = staged_bytes(group, Config(config.template, rows, columns, config.depth))
    multiplying = _multiplying_us(2 * held * config.depth, node, config, target)
    loading = _loading_us(staged, target)
    step = _BARRIER_US + max(multiplying, loading) + 0.3 * min(multiplying, loading)
    # Fewer threads hold more each, which leaves less room to overlap the epilogue.
    crowding = 1 + held / (config.warps * target.warp_size) / 2048
    busy = steps * step * crowding + _loading_us(rows * columns * 4, target)
    # One step needs no pipeline, and its weights arrive while the launch before it runs.
    return _Work(tiles * config.split, steps if steps > 1 else 0, busy, staged * config.stages)


def _depthwise(node: Contract, config: Config, target: Target) -> _Work:
    size = Product.of(node, config.template)
    tiles = ceil_div(size.rows, config.rows) * ceil_div(size.batch * size.columns, config.columns)
    loaded = (config.rows + 1) * config.columns * node.source.dtype.itemsize * size.channels
    return _Work(tiles, size.channels, _loading_us(loaded, target))


def _attention(node: Attention, config: Config, target: Target) -> _Work:
    size = Heads.of(node)
    steps, width = ceil_div(size.keys, config.columns), size.key_width + size.value_width
    staged = config.columns * width * node.source.dtype.itemsize
    scores = config.rows * config.columns
    multiplying = _multiplying_us(2 * scores * width, node, config, target)
    # The softmax takes about twenty ordinary operations a score, and rescales the result.
    softmax = (20 * scores + 2 * config.rows * size.value_width) / (
        target.fp32_tflops * 1e6 / target.processors
    )
    step = max(multiplying + softmax, _loading_us(staged, target))
    programs = size.batch * ceil_div(size.queries, config.rows)
    return _Work(programs, steps, steps * step, staged * config.stages)


def _streaming(group: Group, config: Config, target: Target) -> _Work:
    rows, columns = rows_and_columns(group)
    height, width = fit(config.rows, rows.size), fit(config.columns, columns.size)
    programs, chunks = ceil_div(rows.size, height), ceil_div(columns.size, width)
    tile_bytes = height * width * group.bytes / (rows.size * columns.size)
    if not group.swept:
        return _Work(programs * chunks, 1, _loading_us(tile_bytes, target))
    passes = 1 if chunks == 1 else 1 + len(group.swept)
    run = height if reduces_across_memory(group) else _run_of_memory(group)
    waste = max(1, _SECTOR_BYTES / run)
    per_thread = height * width / (config.warps * target.warp_size)
    steps = passes * chunks * max(1, per_thread / 32)
    return _Work(programs, steps, _loading_us(passes * chunks * tile_bytes * waste, target))


def _run_of_memory(group: Group) -> int:
    """How many neighbours in memory belong to one row."""
    size = Grouped.of(group)
    return size.width.size if size.groups.size > 1 else size.width.size * size.pixels.size


def _group_norm(group: Group, config: Config, target: Target) -> _Work:
    size = Grouped.of(group)
    per_tile = size.groups_per_tile(config.columns)
    programs = size.images.size * ceil_div(size.groups.size, per_tile) * config.split
    steps = ceil_div(size.pixels.size, config.rows * config.split)
    element_bytes = group.bytes / (size.images.size * size.pixels.size * size.channels)
    streamed = steps * config.rows * config.columns * element_bytes
    if config.template == "group_norm":
        return _Work(
            programs, 2 * steps, _loading_us(1.5 * streamed + 8 * config.split * per_tile, target)
        )
    merged = sum(node.count for node in group.swept)
    merging = ceil_div(merged, config.depth)
    return _Work(programs, steps + merging, _loading_us(streamed + 4 * merged * per_tile, target))
