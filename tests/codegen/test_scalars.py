"""Every scalar op in every type. The interpreter only stands in for a GPU's own functions."""

import pytest
import torch

from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.reference import evaluate_nodes
from fuser.ir.scalar import DTYPES, OPS
from fuser.passes.precision import Precision
from fuser.report.plan import Plan
from fuser.runtime.executable import Executable
from fuser.runtime.schedule import make_schedule
from fuser.targets import TARGETS
from tests.running import FLOORS, backend_for

LENGTH = 200
TYPES = sorted(DTYPES, key=str)


def every_op(dtype):
    """Their results in a row, so that one kernel computes them all. Casts go there and back."""
    a, b = (ops.argument(name, (1, LENGTH), dtype) for name in "ab")
    operands = {1: [a], 2: [a, b], 3: [ops.apply("lt", a, b), a, b]}
    results = {
        name: ops.apply(name, *operands[op.arity])
        for name, op in OPS.items()
        if dtype in op.accepts
    }
    results |= {str(other): ops.cast(b, other) for other in TYPES}
    joined = ops.concat([ops.cast(result, dtype) for result in results.values()], 0)
    return list(results), Graph([a, b], [joined])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_values(dtype, device):
    """The second operand is positive: it is a divisor, and is cast to unsigned types."""
    names, graph = every_op(dtype)
    scale = 1 if dtype.is_floating_point else 8
    a, b = torch.randn(1, LENGTH) * scale, (torch.rand(1, LENGTH) * 4 + 0.25) * scale
    inputs = [(x if dtype.is_floating_point else x.long()).to(dtype) for x in (a, b)]
    backend = backend_for(device)
    schedule = make_schedule(graph, backend.target, Precision(), set())
    with backend.building():
        (results,) = Executable(schedule, backend, {}, [None])([x.to(device) for x in inputs])
    (expected,) = evaluate_nodes(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)))
    torch.testing.assert_close(
        dict(zip(names, results.cpu(), strict=True)),
        dict(zip(names, expected, strict=True)),
        rtol=FLOORS.get(dtype, 0),
        atol=FLOORS.get(dtype, 0),
        equal_nan=True,
    )


@pytest.mark.parametrize("target", ["sm80", "gfx942"])
@pytest.mark.parametrize(
    "dtype",
    [pytest.param(each, marks=[pytest.mark.slow] * (each != torch.float32)) for each in TYPES],
    ids=str,
)
def test_each_vendor_has_every_function(dtype, target):
    _, graph = every_op(dtype)
    assert Plan(make_schedule(graph, TARGETS[target], Precision(), set())).build()
