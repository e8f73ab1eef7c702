"""Runs a region that is written for one element on every point of its loops at once.

Inside, a value is a scalar, or has an axis for each loop, of size 1 where it does not vary.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fuser.errors import FuserError
from fuser.frontends.mlir.dialects.sizes import index_of, known_integer
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.records import Region
from fuser.frontends.mlir.registry import lowers
from fuser.ir import ops
from fuser.ir.index import Index, Shape, axes, axis_name
from fuser.ir.nodes import Map, Node, Origin, originating
from fuser.ir.scalar import INTEGERS


@dataclass
class Body:
    """The loops around a region, and the assertions and range checks found inside it."""

    loops: Shape
    assertions: list[tuple[Node, Origin]] = field(default_factory=list)
    # The positions that a gather checks anyway, each with the size that it must stay below.
    bounded: list[tuple[Node, int]] = field(default_factory=list)


def enclosing_body(site: Site) -> Body | None:
    return (site.context or {}).get("body")


def run_body(site: Site, region: Region, loops: Shape, arguments: Sequence[Node]) -> list[Node]:
    if enclosing_body(site):
        raise FuserError("an op on tensors inside the body of another is not supported")
    body = Body(loops)
    results = site.run(region, arguments, body=body)
    for condition, origin in body.assertions:
        if not _checked_by_a_gather(condition, body):
            with originating(origin):
                results = [_requiring(condition, result) for result in results]
    return results


def varying_shape(indices: Sequence[Index], loops: Shape) -> Shape:
    """`loops`, with size 1 for each that none of `indices` depends on."""
    used = frozenset().union(*(index.variables for index in indices))
    return tuple(size if axis_name(axis) in used else 1 for axis, size in enumerate(loops))


def loop_indices(loops: Shape) -> list[Node]:
    return [ops.index_values(varying_shape([index], loops), index) for index in axes(loops)]


@lowers("cf.assert", positional=["msg"])
def assertion(site: Site, condition: Node, *, msg: str) -> None:
    holds, body = known_integer(site, condition), enclosing_body(site)
    if holds is None and body:
        body.assertions.append((condition, Origin(f"cf.assert {msg!r}", site.origin.place)))
    elif holds is None:
        raise FuserError("an assertion about an input's values is supported only in a loop's body")
    elif not holds:
        raise FuserError(f"the program's assertion fails: {msg}")


def _checked_by_a_gather(condition: Node, body: Body) -> bool:
    if not isinstance(condition, Map) or condition.op not in ("lt", "ge"):
        return False
    position, limit = condition.source, index_of(condition.operands[1])
    return limit is not None and any(
        _unextended(position) is _unextended(bounded)
        and (limit.low >= size if condition.op == "lt" else limit.high <= 0)
        for bounded, size in body.bounded
    )


def _unextended(x: Node) -> Node:
    is_cast = isinstance(x, Map) and x.op == "cast" and x.source.dtype in INTEGERS
    return x.source if is_cast and x.source.dtype.itemsize < x.dtype.itemsize else x


def _requiring(condition: Node, x: Node) -> Node:
    """`x`, read out of range where `condition` fails: that is how a kernel reports an error."""
    shape = ops.broadcast_shapes([condition.shape, x.shape])
    failed = ops.cast(ops.apply("not", condition), torch.int32)
    return ops.gather(ops.unsqueeze(ops.broadcast(x, shape), 0), shape, [failed, *axes(shape)])
