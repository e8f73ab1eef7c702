"""Fills in the templates of contractions without tensor cores: depthwise and matrix-vector."""

from fuser.codegen.body import Body
from fuser.codegen.contraction import contraction_context, result_point
from fuser.codegen.scope import Scope
from fuser.codegen.stage import Stage, render_stage
from fuser.codegen.tiles import Dim
from fuser.fusion.geometry import Product, fit
from fuser.fusion.group import Group
from fuser.ir.index import Index, unravel
from fuser.ir.nodes import Contract
from fuser.targets import Target
from fuser.targets.config import Config


def depthwise(group: Group, config: Config, target: Target) -> list[Stage]:
    (node,) = group.contractions
    size, body = Product.of(node, config.template), Body(group, target, config.varying)
    row = body.dim("row", size.rows, config.rows)
    column = body.dim("column", size.batch * size.columns, config.columns)
    tap = Dim("tap", size.channels)
    batch, within = unravel(column.index, (size.batch, size.columns))
    stage = render_stage(
        "depthwise",
        body,
        row.tiles * column.tiles,
        scope=Scope(body, result_point(node, batch, row.index, within), [column, row]),
        **_factors(body, node, batch, row.index, within, tap.index, [tap, column, row]),
        row=row,
        column=column,
        tap=tap,
        **contraction_context(group, node),
    )
    return [stage]


def matvec(group: Group, config: Config, target: Target) -> list[Stage]:
    (node,) = group.contractions
    size, body = Product.of(node, config.template), Body(group, target)
    vector = Dim("vector", size.batch * size.rows)
    column = Dim("column", size.columns, fit(config.columns, size.columns))
    down = Dim("down", size.channels, fit(config.depth, size.channels))
    batch, row = unravel(vector.index, (size.batch, size.rows))
    stage = render_stage(
        "matvec",
        body,
        vector.size * column.tiles,
        scope=Scope(body, result_point(node, batch, row, column.index), [vector, column]),
        **_factors(body, node, batch, row, column.index, down.index, [vector, column, down]),
        vector=vector,
        column=column,
        down=down,
        **contraction_context(group, node),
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
