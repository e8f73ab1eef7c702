"""Fills in the attention template."""

import math
from dataclasses import dataclass, replace

import torch

from fuser.codegen.body import Body
from fuser.codegen.contraction import dot_options
from fuser.codegen.scope import Scope
from fuser.codegen.stage import Stage, render_stage
from fuser.codegen.tiles import Dim, named_parts
from fuser.fusion.geometry import VECTOR, AttentionShape, fit
from fuser.fusion.group import Group
from fuser.ir.index import Index, unravel
from fuser.ir.matching import Element
from fuser.ir.nodes import Attention, Contract, Fill, Step
from fuser.targets.config import Config


@dataclass(frozen=True)
class _KeyPart:
    """A run of the head's width, with the scopes that load it from Q and from K."""

    suffix: str
    across: Dim
    down: Dim
    queries: Scope
    keys: Scope
    # Where the attention computes its own queries, the weights of this part of them.
    projection: Scope | None


@dataclass(frozen=True)
class _ValuePart:
    """A run of the result's width, with the scopes that load it from V and store it."""

    suffix: str
    across: Dim
    values: Scope
    results: Scope


@dataclass(frozen=True)
class _Projection:
    """The contraction that makes the queries, at the element `result` for each of theirs."""

    node: Contract
    result: Element
    a: Element
    b: Element
    across: Dim
    down: Dim

    @classmethod
    def of(cls, node: Contract, group: Group, config: Config) -> "_Projection":
        assert group.anchor
        reads = group.slice(Element.of(group.anchor.source)).reads
        depth = math.prod(node.depth)
        across, down = (
            Dim(f"inner_{n}", depth, fit(config.block_k, depth, VECTOR)) for n in ("k_a", "k_b")
        )
        a, b = map(Element.of, node.operands)
        return cls(node, next(read for read in reads if read.node is node), a, b, across, down)

    def left(self, queries: Scope, dims: list[Dim]) -> Scope:
        point = queries.in_tile(self.result.point)[: self.node.rank - len(self.node.columns)]
        return Scope(
            queries.body, point + unravel(self.across.index, self.node.depth), [*dims, self.across]
        )

    def right(self, queries: Scope, dims: list[Dim]) -> Scope:
        at = queries.in_tile(self.result.point)
        point = at[: self.node.batch_rank] + at[self.node.rank - len(self.node.columns) :]
        return Scope(
            queries.body, point + unravel(self.down.index, self.node.depth), [*dims, self.down]
        )


def attention(body: Body, config: Config) -> list[Stage]:
    group, target, node = body.group, body.target, body.group.anchor
    assert isinstance(node, Attention)
    size = AttentionShape.of(node)
    q, k, v, *extras = map(Element.of, node.operands)
    batch = body.dim("batch", size.batch, outer=True)
    query = body.dim("query", size.queries, config.block_m, VECTOR, outer=True)
    key = body.dim("key", size.keys, config.block_n, VECTOR)
    value = replace(key, name="value")

    def scope(row: Dim, column: Dim, start: int = 0) -> Scope:
        point: tuple[Index, ...] = (
            *unravel(batch.index, node.shape[:-2]),
            row.index,
            column.index + start,
        )
        return Scope(body, point, [batch, row, column])

    def parts(name: str, width: int) -> list[tuple[str, Dim, int]]:
        return [
            (suffix, Dim(name + suffix, min(tile, width - start), tile), start)
            for suffix, start, tile in named_parts(width)
        ]

    inner = _Projection.of(group.inner, group, config) if group.inner else None
    key_parts = []
    for suffix, across, start in parts("d_q", size.key_width):
        down, queries = replace(across, name="d_k" + suffix), scope(query, across, start)
        projection = inner.right(queries, [batch, across]) if inner else None
        key_parts.append(
            _KeyPart(suffix, across, down, queries, scope(key, down, start), projection)
        )
    score, scale = without_scale(node)
    rate = scale * math.log2(math.e)
    stage = render_stage(
        "attention",
        body,
        batch.tiles * query.tiles,
        batch=batch,
        query=query,
        key=key,
        value=value,
        key_parts=key_parts,
        value_parts=[
            _ValuePart(suffix, dim, scope(value, dim, start), scope(query, dim, start))
            for suffix, dim, start in parts("d_v", size.value_width)
        ],
        scoring=scope(query, key),
        inner=inner,
        inner_left=inner and inner.left(key_parts[0].queries, [batch, query]),
        inner_options=inner and dot_options(inner.node, inner.node.source, target),
        q=q,
        k=k,
        v=v,
        extras=extras,
        score=score,
        rate=rate,
        exact_rate=2.0 ** max(0, math.floor(math.log2(rate))),
        product_type=node.product_dtype,
        diagonal=node.diagonal,
        zero_empty_rows=node.zero_empty_rows,
        key_options=dot_options(node, q.node, target),
        value_options=dot_options(node, v.node, target),
        rounds_weights=node.tf32 and v.node.dtype == torch.float32,
        acc_type=torch.float32,
        result=Element.of(node),
        outputs=group.outputs,
    )
    return [stage]


def without_scale(node: Attention) -> tuple[tuple[Step, ...], float]:
    """A score that only scales the product costs nothing: the exponent takes the factor."""
    match node.score, node.operands[3:]:
        case [Step("mul", _, (0, 1) | (1, 0))], [Fill(value=scale)] if 1e-6 < scale < 1e6:
            return (), scale
    return node.score, 1
