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
    m = body.dim("m", size.m, config.block_m, outer=True)
    n = body.dim("n", size.batch * size.n, config.block_n)
    tap = Dim("tap", size.channels, outer=True)
    batch, within = unravel(n.index, (size.batch, size.n))
    stage = render_stage(
        "depthwise",
        body,
        m.tiles * n.tiles,
        scope=Scope(body, result_point(node, batch, m.index, within), [n, m]),
        **_factors(body, node, batch, m.index, within, tap.index, [tap, n, m]),
        m=m,
        n=n,
        tap=tap,
        **contraction_context(body.group, node),
    )
    return [stage]


def matvec(body: Body, config: Config) -> list[Stage]:
    (node,) = body.group.contractions
    size = GemmShape.of(node)
    vector = Dim("vector", size.batch * size.m)
    n = Dim("n", size.n, fit(config.block_n, size.n))
    k_b = Dim("k_b", size.channels, fit(config.block_k, size.channels))
    batch, m = unravel(vector.index, (size.batch, size.m))
    stage = render_stage(
        "matvec",
        body,
        vector.size * n.tiles,
        scope=Scope(body, result_point(node, batch, m, n.index), [vector, n]),
        **_factors(body, node, batch, m, n.index, k_b.index, [vector, n, k_b]),
        vector=vector,
        n=n,
        k_b=k_b,
        **contraction_context(body.group, node),
    )
    return [stage]


def _factors(
    body: Body,
    node: Contract,
    batch: Index,
    m: Index,
    n: Index,
    depth: Index,
    dims: list[Dim],
) -> dict[str, Scope]:
    outer, inner = unravel(batch, node.batch), unravel(depth, node.depth)
    return {
        "left": Scope(body, outer + unravel(m, node.rows) + inner, dims),
        "right": Scope(body, outer + unravel(n, node.columns) + inner, dims),
    }
