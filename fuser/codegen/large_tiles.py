"""Fills in the templates whose operands come through tensor descriptors."""

import math
from dataclasses import dataclass

from fuser.codegen.body import Body, Window
from fuser.codegen.contraction import contraction_context, dot_options, held_element, result_point
from fuser.codegen.reductions import two_pass_reductions
from fuser.codegen.scope import Scope
from fuser.codegen.stage import Stage, render_stage
from fuser.codegen.tiles import Dim, named_parts
from fuser.fusion.large_tiles import WARP_GROUPS, Tiling
from fuser.fusion.operands import Operand, Term, terms_of
from fuser.ir.index import ZERO, Index, Shape
from fuser.ir.matching import Element
from fuser.targets.config import Config

# A warp group's epilogue works on this many elements at a time, or it would spill.
_PIECE = 8192


@dataclass(frozen=True)
class _Product:
    """One accumulator, and the number of the right operand that feeds it."""

    acc: str
    b: str
    right: int
    width: int
    first_column: Index


@dataclass(frozen=True)
class _Piece:
    """A run of a tile's columns, with its own epilogue, and what its accumulators hold.

    If they are halves of others, `halved` lists those that are to be split before it.
    """

    first_column: Index
    n: Dim
    scope: Scope
    results: dict[str, Element]
    halved: list[str]


@dataclass(frozen=True)
class _Load:
    """A step's block, which starts at `corner`, for the variable `name`."""

    name: str
    descriptor: str
    corner: str


@dataclass(frozen=True)
class _Loop:
    """A term's steps. The first of its `loads` is of the left operand."""

    steps: int
    loads: list[_Load]


def large_tiles(template: str, body: Body, config: Config) -> list[Stage]:
    group, printer, gluon = body.group, body.printer, body.printer.gluon
    node = group.contractions[0]
    tiling = Tiling.of(group, terms_of(group), config)
    extent = math.prod(tiling.boxes) * config.block_m
    m = Dim(
        "m",
        math.prod(tiling.extent),
        tiling.height(WARP_GROUPS if gluon else 1),
        extent,
        outer=True,
    )

    gates = dict(zip(("", "_gate"), group.contractions, strict=False))
    _, block_width = group.block or (1, 1)
    live = len(gates) + bool(group.reductions)
    widest = max(block_width, _PIECE // m.tile // live) if gluon else config.block_n

    def pieces(suffix: str, start: int, width: int, halved: list[str]) -> list[_Piece]:
        results = {f"acc{gate}{suffix}": held_element(group, each) for gate, each in gates.items()}
        if width > widest:
            half = width // 2
            left = pieces(f"{suffix}_left", start, half, [*halved, *results])
            return left + pieces(f"{suffix}_right", start + half, half, [])
        first = tiling.first_column + start
        n = Dim("n" + suffix, tiling.columns, width, first.high + width)
        scope = Scope(body, result_point(node, ZERO, m.index, n.index), [m, n])
        return [_Piece(first, n, scope, results, halved)]

    def load(name: str, operand: Operand, box: Shape, *corner: Index) -> _Load:
        window = Window(
            operand.start, operand.shape, operand.strides, (*box, config.block_k), gluon
        )
        return _Load(
            name, body.descriptor(operand.tensor, window), ", ".join(map(printer.index, corner))
        )

    def loop(term: Term) -> _Loop:
        left = load("a", term.left, tiling.box, *tiling.left_corner(term))
        rights = (
            load(p.b, term.rights[p.right], (p.width,), p.first_column, tiling.first_depth(term))
            for p in products
        )
        return _Loop(tiling.steps(term), [left, *rights])

    parts = named_parts(config.block_n)
    products = [
        _Product(
            f"acc{gate}{suffix}", f"b{gate}{suffix}", number, width, tiling.first_column + start
        )
        for suffix, start, width in parts
        for number, gate in enumerate(gates)
    ]
    stage = render_stage(
        template,
        body,
        tiling.programs,
        config=config,
        tiling=tiling,
        block=group.block or (1, 1),
        m=m,
        pieces=[piece for part in reversed(parts) for piece in pieces(*part, [])],
        products=products,
        loops=list(map(loop, tiling.terms)),
        itemsize=node.source.dtype.itemsize,
        parameters=body.pointers.values(),
        reductions=two_pass_reductions(body),
        dot_options=dot_options(node, node.source, body.target),
        **contraction_context(group, node),
    )
    return [stage]
