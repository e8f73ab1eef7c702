"""The ops that carry their own body: `generic`, `map` and `reduce`."""

from collections.abc import Sequence
from typing import Any

from fuser.errors import FuserError
from fuser.frontends.mlir.dialects.bodies import enclosing_body, loop_indices, run_body
from fuser.frontends.mlir.dialects.linalg.nest import RESTATED, Nest, projection, split_operands
from fuser.frontends.mlir.dialects.linalg.reductions import Accumulation
from fuser.frontends.mlir.dialects.tensor.shapes import axis_of
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.records import Operation, Region, Value, integers
from fuser.frontends.mlir.registry import lowers
from fuser.ir.nodes import Node


def _merge_extra_attributes(op: Operation) -> None:
    """Its attributes may be given by an alias, and continued after `attrs =`."""
    if op.positional and isinstance(op.positional[0], dict):
        op.attributes |= op.positional.pop(0)
    op.attributes |= op.attributes.pop("attrs", {})


@lowers("linalg.generic", ignored=RESTATED, normalise=_merge_extra_attributes)
def generic(
    site: Site, *operands: Node, indexing_maps: list[Any], iterator_types: list[Any]
) -> tuple[Node, ...]:
    nest = Nest(indexing_maps, operands)
    if len(iterator_types) != len(nest.loops):
        raise FuserError(f"it has {len(nest.loops)} loops, but {len(iterator_types)} iterators")
    return _results(site, nest)


def _write_out_payload(op: Operation) -> None:
    """The short form `{ arith.addf }` names the one op of the body."""
    names = [key for key, value in op.attributes.items() if "." in key and value is True]
    if op.regions and len(op.regions[0].operations) == 1 and not op.regions[0].arguments:
        payload = op.regions[0].operations[0]
    elif names and not op.regions:
        payload = Operation(names[0], op.offset)
    else:
        return
    arguments = [f"%operand {number}" for number in range(len(op.operands))]
    *inputs, output = map(Value, arguments)
    payload.operands = [output, *inputs] if op.name == "linalg.reduce" else inputs
    payload.results = [("%payload result", 1)]
    ending = Operation("linalg.yield", op.offset, operands=[Value("%payload result")])
    op.regions = [Region([(name, None) for name in arguments], [payload, ending])]


@lowers("linalg.map", ignored=RESTATED, normalise=_write_out_payload)
def map_(site: Site, *operands: Node) -> tuple[Node, ...]:
    rank = operands[-1].rank
    nest = Nest([projection(rank, range(rank))] * len(operands), operands)
    # Older versions pass no element of the output to the body.
    return _results(site, nest, len(site.op.regions[0].arguments))


@lowers("linalg.reduce", ignored=RESTATED, normalise=_write_out_payload)
def reduce(site: Site, *operands: Node, dimensions: Any) -> tuple[Node, ...]:
    inputs, outputs = split_operands(site, operands)
    rank = inputs[0].rank
    over = [axis_of(rank, axis) for axis in integers(dimensions)]
    whole, kept = range(rank), [axis for axis in range(rank) if axis not in over]
    maps = [projection(rank, whole)] * len(inputs) + [projection(rank, kept)] * len(outputs)
    return _results(site, Nest(maps, operands))


@lowers("linalg.index", positional=["dim"])
def index(site: Site, *, dim: int) -> Node:
    body = enclosing_body(site)
    if body is None:
        raise FuserError("it is not inside the body of a linalg op")
    return loop_indices(body.loops)[axis_of(len(body.loops), dim)]


def _results(site: Site, nest: Nest, argument_count: int | None = None) -> tuple[Node, ...]:
    inputs, outputs = split_operands(site, nest.operands)
    (region,) = site.op.regions
    if nest.empty:
        return tuple(outputs)
    positions: Sequence[int] = range(len(nest.operands))
    if any(nest.reduced(position) for position in positions[len(inputs) :]):
        return tuple(Accumulation(site, nest, region).results())
    arguments = [nest.read(position) for position in positions[:argument_count]]
    values = run_body(site, region, nest.loops, arguments)
    return tuple(nest.write(*pair) for pair in zip(positions[len(inputs) :], values, strict=True))
