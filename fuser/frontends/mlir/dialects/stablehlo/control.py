"""Branches, loops and tuples. A graph has none of them, so each is resolved while reading."""

from collections.abc import Sequence
from typing import Any

from fuser.errors import FuserError
from fuser.frontends.limits import MOST_OPS, too_many_ops
from fuser.frontends.mlir.dialects import func
from fuser.frontends.mlir.dialects.stablehlo.common import (
    ScalarBody,
    hlo,
    known_scalar,
    require,
    require_one_shape,
)
from fuser.frontends.mlir.interpreter import Site
from fuser.frontends.mlir.records import Operation, Region, Symbol, integers
from fuser.ir import ops
from fuser.ir.nodes import Fill, Map, Node

# After so many iterations, a loop that is on course to pass the limit on ops is refused.
_TRIAL_ITERATIONS = 256


def _choose(site: Site, conditions: Sequence[Node], branches: Sequence[Region]) -> tuple[Any, ...]:
    """The first branch whose condition holds, or the last. Those in doubt are all computed."""
    in_doubt = []
    taken = branches[-1]
    for condition, branch in zip(conditions, branches[:-1], strict=True):
        holds = known_scalar(site, condition)
        if holds:
            taken = branch
            break
        if holds is None:
            in_doubt.append((condition, branch))
    checks = len(site.trace.checks)
    results = site.run(taken, [])
    for condition, branch in reversed(in_doubt):
        pairs = list(zip(site.run(branch, []), results, strict=True))
        for pair in pairs:
            require_one_shape(*pair)
        results = [ops.where(condition, *pair) for pair in pairs]
        require(len(site.trace.checks) == checks, "a check inside a branch is not supported")
    return tuple(results)


@hlo("if")
def if_(site: Site, condition: Node) -> tuple[Any, ...]:
    return _choose(site, [condition], site.op.regions)


@hlo("case")
def case(site: Site, index: Node) -> tuple[Any, ...]:
    conditions = [ops.apply("eq", index, n) for n in range(len(site.op.regions) - 1)]
    return _choose(site, conditions, site.op.regions)


def _drop_region_names(op: Operation) -> None:
    op.positional = [item for item in op.positional if item not in ("cond", "do")]


@hlo("while", normalise=_drop_region_names)
def while_(site: Site, *carried: Any) -> tuple[Any, ...]:
    condition, body = site.op.regions
    start, distances = site.interpreter.ops_run, list[float | None]()
    while goes_on := known_scalar(site, test := site.run(condition, carried)[0]):
        distances.append(_distance(test))
        if len(distances) == _TRIAL_ITERATIONS:
            first, last, spent = distances[0], distances[-1], site.interpreter.ops_run - start
            if first is not None and last is not None and spent * last >= MOST_OPS * (first - last):
                raise too_many_ops()
        results = site.run(body, carried)
        carried = tuple(site.trace.folded(x) if isinstance(x, Node) else x for x in results)
    if goes_on is None:
        raise FuserError("a loop whose length depends on the inputs' values is not supported")
    return carried


def _distance(test: Node) -> float | None:
    """How far a loop's counter is from its bound, if the test compares the two."""
    match test:
        case Map(operands=(Fill(value=counter), Fill(value=bound))):
            return abs(bound - counter)
    return 1 if isinstance(test, Fill) else None


@hlo("map")
def map_(site: Site, *inputs: Node, dimensions: Any) -> Node:
    require_one_shape(*inputs)
    require(integers(dimensions) == list(range(inputs[0].rank)), "it must map over every axis")
    return ScalarBody(site, site.op.regions[0])(*inputs)[0]


@hlo(
    "composite",
    positional=["name"],
    renamed={"decomposition": "callee"},
    ignored=["name", "composite_attributes", "version"],
)
def composite(site: Site, *operands: Any, callee: Symbol) -> tuple[Any, ...]:
    return func.call(site, *operands, callee=callee)


@hlo("optimization_barrier")
def optimization_barrier(site: Site, *operands: Any) -> tuple[Any, ...]:
    return operands


@hlo("tuple")
def tuple_(site: Site, *items: Any) -> list[Any]:
    return list(items)


@hlo("get_tuple_element", positional=["index"])
def get_tuple_element(site: Site, items: list[Any], *, index: int | list[int]) -> Any:
    (position,) = index if isinstance(index, list) else [index]
    require(0 <= position < len(items), f"the tuple has no element {position}")
    return items[position]
