"""Every scalar op in every type. The interpreter only stands in for a GPU's own functions."""

import itertools
import math
import re

import numpy as np
import pytest
import torch

from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.reference import evaluate_nodes
from fuser.ir.scalar import COMPARISONS, DTYPES, FLOATS, INTEGERS, OPS, ROUNDINGS
from fuser.passes.precision import Precision
from fuser.report.plan import Plan
from fuser.runtime.compiler import job_for
from fuser.runtime.executable import Executable
from fuser.runtime.schedule import make_schedule
from fuser.targets import TARGETS
from fuser.targets.config import Config
from tests.precision.test_fp8 import assembly
from tests.running import FLOORS, Planned, backend_for
from tests.sampling import quick

LENGTH = 200
TYPES = sorted(DTYPES, key=str)
# IEEE 754 gives each of these one right answer.
EXACT = {*ROUNDINGS, *COMPARISONS, "add", "sub", "mul", "div", "sqrt", "rem", "neg", "abs", "where"}


def every_op(dtype, length=LENGTH, casts=TYPES):
    """Their results in a row, so that one kernel computes them all. Casts go there and back."""
    a, b = (ops.argument(name, (1, length), dtype) for name in "ab")
    operands = {1: [a], 2: [a, b], "where": [ops.apply("lt", a, b), a, b], "fma": [a, b, 0]}
    results = {
        name: ops.apply(name, *operands.get(name) or operands[op.arity])
        for name, op in OPS.items()
        if dtype in op.accepts
    }
    results |= {str(other): ops.cast(b, other) for other in casts}
    joined = ops.concat([ops.cast(result, dtype) for result in results.values()], 0)
    return list(results), Graph([a, b], [joined])


def results_and_expected(names, graph, inputs, device):
    backend = backend_for(device)
    schedule = make_schedule(graph, backend.target, Precision(), set())
    if device.type == "cpu":  # the interpreter pays for each program
        schedule = schedule.configured(
            {schedule.steps[-1].signature: Config("pointwise", 64, 1024)}
        )
    with backend.building():
        (results,) = Executable(schedule, backend, {}, [None])([x.to(device) for x in inputs])
    (expected,) = evaluate_nodes(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)))
    return (dict(zip(names, each.cpu(), strict=True)) for each in (results, expected))


@pytest.mark.parametrize("dtype", quick(TYPES, torch.float16, torch.int64, torch.bool), ids=str)
def test_values(dtype, device):
    """The second operand is positive: it is a divisor, and is cast to unsigned types."""
    scale = 1 if dtype.is_floating_point else 8
    a, b = torch.randn(1, LENGTH) * scale, (torch.rand(1, LENGTH) * 4 + 0.25) * scale
    inputs = [(x if dtype.is_floating_point else x.long()).to(dtype) for x in (a, b)]
    results, expected = results_and_expected(*every_op(dtype), inputs, device)
    allowed = FLOORS.get(dtype, 0)
    torch.testing.assert_close(results, expected, rtol=allowed, atol=allowed, equal_nan=True)


def pairs_of(firsts, seconds, dtype):
    pairs = torch.tensor(list(itertools.product(firsts, seconds)), dtype=dtype)
    return [column[None].contiguous() for column in pairs.T]


@pytest.mark.parametrize("dtype", quick(sorted(FLOATS, key=str), torch.float32), ids=str)
def test_extreme_floats(dtype, device):
    """Zeros, denormals, ties, the edges of `exp`, the largest floats, infinities and NaN."""
    info = torch.finfo(dtype)
    least, root = info.tiny * info.eps, math.sqrt(info.tiny)
    sizes = [0.0, least, info.tiny / 3, info.tiny, root / 4, 0.5, 1 - info.eps, 1.0, 2.5]
    sizes += [-math.log(info.tiny / 32), -math.log2(info.tiny / 8), 1.5 / info.eps, info.max]
    values = [sign * size for size in (*sizes, math.inf) for sign in (1, -1)] + [math.nan]
    a, b = inputs = pairs_of(values, values, dtype)
    # A float outside an integer type's range has no defined cast to it.
    names, graph = every_op(dtype, a.numel(), [each for each in TYPES if each not in INTEGERS])
    results, expected = results_and_expected(names, graph, inputs, device)
    # PyTorch's CPU kernels round a root wrongly at times, and give NaN for a remainder whose
    # quotient overflows. The interpreter takes its remainder from them.
    with np.errstate(invalid="ignore"):
        x, y = (each[0].double().numpy() for each in inputs)
        better = {"sqrt": np.sqrt(x)} | ({"rem": np.fmod(x, y)} if device.type == "cuda" else {})
    expected |= {name: torch.from_numpy(value).to(dtype) for name, value in better.items()}
    wrong = {}
    for name, result in results.items():
        ours, theirs, exact = result.double(), expected[name].double(), name in EXACT
        rtol, atol = (0, 0) if exact else (2 * FLOORS[dtype], 4 * least)
        atol += 2e-7 * (name == "erf1p")
        right = torch.isclose(ours, theirs, rtol, atol, equal_nan=True)
        if exact:
            right &= (ours.signbit() == theirs.signbit()) | ours.isnan()
        if not right.all():
            wrong[name] = torch.stack([a[0], b[0], result, expected[name]], 1)[~right][:3].tolist()
    assert wrong == {}


def test_the_short_erf_is_as_close_as_the_sum_that_it_replaces(device):
    x = torch.linspace(-12, 12, 20001)
    planned = Planned(lambda x: 1 + x.erf(), [x.to(device)])
    assert "erf1p(" in planned.schedule.kernels[0].source
    (result,) = planned.run(planned.schedule)
    assert (result.cpu() - (1 + x.double().erf())).abs().max() < 3e-7
    assert (result.cpu()[x < -8] == 0).all() and (result.cpu()[x > 4] == 2).all()


@pytest.mark.parametrize("dtype", sorted(INTEGERS, key=str), ids=str)
def test_extreme_integers(dtype, device):
    """All but a division by zero, and the one quotient that overflows, which are unspecified."""
    info = torch.iinfo(dtype)
    near = [info.min, info.min + 1, -2, 1, info.bits - 1, info.bits, info.max - 1, info.max]
    values = [value for value in near if value >= info.min]
    inputs = pairs_of([0, *values], [value for value in values if value], dtype)
    names, graph = every_op(dtype, inputs[0].numel(), [t for t in TYPES if t not in FLOATS])
    torch.testing.assert_close(*results_and_expected(names, graph, inputs, device), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "instruction"), [("exp2", "exp"), ("rsqrt", "rsq"), ("sqrt", "sqrt")]
)
def test_amd_scales_a_denormal_for_an_instruction_that_would_flush_it(op, instruction):
    x, target = ops.argument("x", (64,), torch.float32), TARGETS["gfx942"]
    (kernel,) = make_schedule(Graph([x], [ops.apply(op, x)]), target, Precision(), set()).kernels
    code = assembly(job_for(kernel, target))
    assert re.search(rf"v_cmp_gt_f32.*v_cndmask.*v_{instruction}_f32", code, re.DOTALL)


@pytest.mark.parametrize("target", quick(["sm80", "gfx942"], "gfx942"))
@pytest.mark.parametrize(
    "dtype",
    [pytest.param(each, marks=[pytest.mark.slow] * (each != torch.float32)) for each in TYPES],
    ids=str,
)
def test_each_vendor_has_every_function(dtype, target):
    _, graph = every_op(dtype)
    assert Plan(make_schedule(graph, TARGETS[target], Precision(), set())).build()
