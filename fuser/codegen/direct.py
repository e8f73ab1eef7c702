"""Fills in the templates of contractions without tensor cores: depthwise and matrix-vector."""

from fuser.codegen.body import Body
from fuser.codegen.contraction import contraction_context, result_point
from fuser.codegen.scope import Scope
from fuser.codegen.stage import Stage, render_stage
from fuser.codegen.tiles import Dim
from fuser.fusion.geometry import GemmShape, fit
from fuser.ir.index import Index, unravel
from fuser.ir.nodes import Contract
from fuser.targets.config import Config


def depthwise(body: Body, config: Config) -> list[Stage]:
    (node,) = body.group.contractions
    size = GemmShape.of(node)
    row = body.dim("row", size.m, config.block_m, outer=True)
    column = body.dim("column", size.batch * size.n, config.block_n)
    tap = Dim("tap", size.channels, outer=True)
    batch, within = unravel(column.index, (size.batch, size.n))
    stage = render_stage(
        "depthwise",
        body,
        row.tiles * column.tiles,
        scope=Scope(body, result_point(node, batch, row.index, within), [column, row]),
        **_factors(body, node, batch, row.index, within, tap.index, [tap, column, row]),
        row=row,
        column=column,
        tap=tap,
        **contraction_context(body.group, node),
    )
    return [stage]


def matvec(body: Body, config: Config) -> list[Stage]:
    (node,) = body.group.contractions
    size = GemmShape.of(node)
    vector = Dim("vector", size.batch * size.m)
    column = Dim("column", size.n, fit(config.block_n, size.n))
    down = Dim("down", size.channels, fit(config.block_k, size.channels))
    batch, row = unravel(vector.index, (size.batch, size.m))
    stage = render_stage(
        "matvec",
        body,
        vector.size * column.tiles,
        scope=Scope(body, result_point(node, batch, row, column.index), [vector, column]),
        **_factors(body, node, batch, row, column.index, down.index, [vector, column, down]),
        vector=vector,
        column=column,
        down=down,
        **contraction_context(body.group, node),
    )
    return [stage]


def _factors(
    body: Body,
    node: Contract,
    batch: Index,
    row: Index,
    column: Index,
    depth: Index,
    dims: list[Dim],
) -> dict[str, Scope]:
    outer, inner = unravel(batch, node.batch), unravel(depth, node.depth)
    return {
        "left": Scope(body, outer + unravel(row, node.rows) + inner, dims),
        "right": Scope(body, outer + unravel(column, node.columns) + inner, dims),
    }
