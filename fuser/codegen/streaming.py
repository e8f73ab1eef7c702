"""Fills in the memory-bound templates: pointwise, transpose, rows and the group norms."""

from dataclasses import dataclass, replace
from typing import Any

from fuser.codegen.body import Body
from fuser.codegen.reductions import reductions_of, split_outputs, two_pass_reductions
from fuser.codegen.scope import Scope
from fuser.codegen.stage import Stage, render_stage
from fuser.codegen.tiles import Dim, bind
from fuser.fusion.geometry import (
    GroupNormShape,
    TransposeShape,
    ceil_div,
    fit,
    power_of_two,
    rows_and_columns,
)
from fuser.ir.index import Index, Point, as_index, axes, compose
from fuser.ir.matching import Element
from fuser.targets.config import Config


def pointwise(body: Body, config: Config) -> list[Stage]:
    row, column, binding = _tile(body, config)
    scope = Scope(body, binding, [row, column])
    context = {"scope": scope, "row": row, "column": column, "outputs": body.group.outputs}
    return [render_stage("pointwise", body, row.tiles * column.tiles, **context)]


def transpose(body: Body, config: Config) -> list[Stage]:
    group, shape = body.group, TransposeShape.of(body.group)
    assert shape
    ((output, at),), width, taps = group.outputs.items(), shape.vector, shape.taps.size
    runs = shape.channels.size // width
    run, lane = Dim("run", runs, fit(config.block_m, runs)), Dim("lane", width, width)
    which, within = axes((runs, width))

    def element(channel: Index, tap: Index) -> Element:
        point = bind(group.space, (shape.channels.axes, channel), (shape.taps.axes, tap))
        return Element(output, compose(at, point))

    offsets = [(which * taps + vector) * width + within for vector in range(taps)]
    stage = render_stage(
        "transpose",
        body,
        run.tiles,
        scope=Scope(body, (run.index, lane.index), [run, lane]),
        run=run,
        lane=lane,
        loaded=[element(offset // taps, offset % taps) for offset in offsets],
        stored=[element(which * width + within, as_index(tap)) for tap in range(taps)],
    )
    return [stage]


def rows(body: Body, config: Config) -> list[Stage]:
    row, column, binding = _tile(body, config)
    stage = render_stage(
        "rows",
        body,
        row.tiles,
        scope=Scope(body, binding, [row, column]),
        row=row,
        column=column,
        reductions=two_pass_reductions(body),
        **split_outputs(body.group),
    )
    return [stage]


@dataclass(frozen=True)
class _Tiling:
    """A group norm's grid: `chunks` runs of each image's pixels, by `blocks` of its groups."""

    shape: GroupNormShape
    image: Dim
    pixel: Dim
    channel: Dim
    chunk_pixels: int
    chunks: int
    block_groups: int
    blocks: int

    @classmethod
    def of(cls, body: Body, config: Config) -> "_Tiling":
        size = GroupNormShape.of(body.group)
        lanes = max(fit(config.block_n, size.channels), power_of_two(size.width.size))
        block_groups = size.groups_per_tile(lanes)
        blocks = ceil_div(size.groups.size, block_groups)
        pixel = body.dim("pixel", size.pixels.size, config.block_m, outer=True)
        chunk_pixels = ceil_div(pixel.tiles, config.split) * pixel.tile
        chunks = ceil_div(pixel.size, chunk_pixels)
        image = body.dim("image", size.images.size, outer=True)
        channel = Dim("channel", size.channels, lanes, blocks * lanes)
        pixel = replace(pixel, extent=chunks * chunk_pixels)
        return cls(size, image, pixel, channel, chunk_pixels, chunks, block_groups, blocks)

    def stage(
        self,
        template: str,
        body: Body,
        scratch: int = 0,
        /,
        *,
        every_chunk: bool = False,
        **context: Any,
    ) -> Stage:
        size, outputs = self.shape, split_outputs(body.group)
        binding = bind(
            body.group.space,
            (size.images.axes, self.image.index),
            (size.pixels.axes, self.pixel.index),
            (size.groups.axes + size.width.axes, self.channel.index),
        )
        # One program is enough to write the statistics, if they are all that is wanted.
        chunk_programs = self.chunks if outputs["outputs"] or every_chunk else 1
        return render_stage(
            template,
            body,
            self.image.tiles * chunk_programs * self.blocks,
            scratch,
            scope=Scope(body, binding, [self.image, self.channel, self.pixel]),
            chunk_programs=chunk_programs,
            groups=size.groups.size,
            width=size.width.size,
            **vars(self) | outputs | context,
        )


def group_norm(body: Body, config: Config) -> list[Stage]:
    def stage(template: str, body: Body, *, every_chunk: bool) -> Stage:
        tiling = _Tiling.of(body, config)
        # In fp32 elements: room for any type, with each table starting on 16 bytes.
        table_size = 4 * ceil_div(tiling.image.tiles * tiling.chunks * tiling.shape.groups.size, 2)
        most_chunks = config.split if tiling.pixel.varies else tiling.chunks
        chunk = Dim("chunk", most_chunks, power_of_two(most_chunks), extent=most_chunks)
        scratch = 2 * len(body.group.reductions) * table_size
        return tiling.stage(
            template,
            body,
            scratch,
            every_chunk=every_chunk,
            reductions=reductions_of(body),
            table_size=table_size,
            chunk=chunk,
        )

    moments = stage("group_moments", body, every_chunk=True)
    return [moments, stage("group_norm", body.for_next_launch(), every_chunk=False)]


def normalise(body: Body, config: Config) -> list[Stage]:
    group, tiling = body.group, _Tiling.of(body, config)
    size, parts = tiling.shape, next(iter(group.reductions)).count
    slots = power_of_two(tiling.block_groups)
    row = Dim("group", size.groups.size, slots, extent=tiling.blocks * slots)
    part = body.dim("part", parts, config.block_k)
    binding = bind(
        group.space, (size.images.axes, tiling.image.index), (size.groups.axes, row.index)
    )
    merging = Scope(body, binding, [tiling.image, row, part])
    merging.binding["part"] = part.index
    reductions = two_pass_reductions(body)
    return [
        tiling.stage("normalise", body, reductions=reductions, merging=merging, row=row, part=part)
    ]


def _tile(body: Body, config: Config) -> tuple[Dim, Dim, Point]:
    down, across = rows_and_columns(body.group)
    column = body.dim("column", across.size, config.block_n)
    row = body.dim("row", down.size, config.block_m * config.block_n // column.tile, outer=True)
    return row, column, bind(body.group.space, (down.axes, row.index), (across.axes, column.index))
