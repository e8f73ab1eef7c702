"""Control flow that is decided while reading: a branch is chosen, and a loop is unrolled."""

from collections.abc import Callable, Sequence

import torch

from fuser.frontends.onnx.table.registry import Site, lowers
from fuser.frontends.oplib import require
from fuser.frontends.oplib.attributes import checked_axis
from fuser.ir import ops
from fuser.ir.nodes import Node

Subgraph = Callable[..., list[Node]]

_MOST_STEPS = 4096


def require_steps(count: int) -> None:
    require(0 < count <= _MOST_STEPS, f"it has no steps, or more than the limit of {_MOST_STEPS}")


@lowers("If")
def if_(condition: bool, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Node]:
    return then_branch() if condition else else_branch()


def stacked(steps: Sequence[Node], axis: int = 0) -> Node:
    axis = checked_axis(steps[0].rank + 1, axis)
    return ops.concat([ops.unsqueeze(step, axis) for step in steps], axis)


@lowers("Loop")
def loop(
    count: int | None = None, condition: bool = True, *carried: Node, body: Subgraph, site: Site
) -> list[Node]:
    steps: list[list[Node]] = []
    while condition and (count is None or len(steps) < count):
        require_steps(len(steps) + 1)
        number, going = ops.full((), len(steps), torch.int64), ops.full((), True, torch.bool)
        going, *results = body(number, going, *carried)
        carried = tuple(map(site.trace.folded, results[: len(carried)]))
        steps.append(results[len(carried) :])
        (condition,) = site.trace.numbers(going, "condition")
    require(steps or len(site.outputs) <= len(carried), "it gathers results from no iterations")
    return [*carried, *map(stacked, zip(*steps, strict=True))]


@lowers("Scan")
def scan(
    *inputs: Node,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> list[Node]:
    require(0 < num_scan_inputs <= len(inputs), "it has nothing to scan")
    carried, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    zeros = [0] * len(scanned)
    rows = []
    for x, axis, backwards in zip(
        scanned, scan_input_axes or zeros, scan_input_directions or zeros, strict=True
    ):
        axis = checked_axis(x.rank, axis)
        rows.append((ops.flip(x, [axis] * bool(backwards)), axis))
    (length,) = {x.shape[axis] for x, axis in rows}
    require_steps(length)
    steps = []
    for number in range(length):
        results = body(*carried, *(ops.select(x, axis, number) for x, axis in rows))
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    zeros = [0] * len(steps[0])
    columns = zip(
        zip(*steps, strict=True),
        scan_output_axes or zeros,
        scan_output_directions or zeros,
        strict=True,
    )
    return [
        *carried,
        *(stacked(column[:: -1 if back else 1], axis) for column, axis, back in columns),
    ]
