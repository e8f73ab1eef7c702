"""Whichever dims vary and whichever numbers are lifted, a kernel computes the same."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.codegen.configs import needs_measuring
from fuser.codegen.kernels import draft
from fuser.codegen.sizes import Argument, Draft, Operand, Operands, lifts_for
from fuser.report.plan import Plan
from fuser.targets import TARGETS
from fuser.targets.config import Config
from tests.codegen.test_templates import schedules
from tests.fusions import FUSIONS
from tests.running import FLOORS, Planned, relative_error
from tests.sampling import quick


def wholly_general(schedule, target=None):
    """With every dim varying, and every size operand an argument."""
    (step,), target = schedule.steps, target or schedule.target
    names = {name for name, _ in draft(step.bundle, step.config, target).ranges}
    config = replace(step.config, varying=tuple(names))
    count = len(draft(step.bundle, config, target).operands)
    config = replace(config, lifted=tuple((n, n, 1) for n in range(count)))
    return replace(schedule, target=target).configured({step.signature: config})


def portable(planned, template):
    chosen = schedules(planned, template)
    return [
        s
        for s in chosen
        if not needs_measuring(s.steps[0].config) and s.steps[0].config.block_k <= 64
    ]


@pytest.mark.parametrize(
    "name",
    quick(
        FUSIONS,
        "geglu",
        "conv_strided_dilated",
        "layer_norm",
        "group_norm",
        "causal_grouped_attention",
        "gather",
    ),
)
def test_values(name, device):
    fusion = FUSIONS[name]
    inputs = fusion.inputs(torch.float32, device)
    expected = fusion.function(*(x.cpu().double() for x in inputs))
    planned = Planned(fusion.function, inputs, **fusion.choices)
    general = [wholly_general(each) for each in portable(planned, fusion.template)[-2:]]
    assert all(kernel.numbers for each in general for kernel in each.kernels)
    for result in planned.run(*general):
        assert relative_error(result, expected) < FLOORS[torch.float32]


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_float64_numbers_keep_their_precision(name, device):
    fusion = FUSIONS[name]
    inputs = fusion.inputs(torch.float64, device)
    planned = Planned(fusion.function, inputs)
    (result,) = planned.run(wholly_general(portable(planned, fusion.template)[0]))
    assert relative_error(result, fusion.function(*inputs)) < FLOORS[torch.float64]


QUICK = {("matmul", "sm90")}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[pytest.mark.slow] * ((name, target) not in QUICK))
        for name in FUSIONS
        for target in ("sm90", "gfx942")
    ],
)
def test_it_builds(name, target):
    fusion = FUSIONS[name]
    planned = Planned(fusion.function, fusion.inputs(torch.float16), **fusion.choices)
    general = wholly_general(portable(planned, fusion.template)[0], TARGETS[target])
    assert len(Plan(general).build()) == len(general.kernels)


def operands_at(n):
    """A stride, a constant, two limits and a scale."""
    return (
        Operand(768 * n, "int32", may_align=True),
        Operand(4, "int32", may_align=True),
        Operand(16 * n, "int32"),
        Operand(n, "int32", may_align=True),
        Operand(1 / n, "float32"),
    )


def test_only_what_differs_is_lifted_and_a_stride_keeps_its_alignment():
    lifts = lifts_for([Draft(("source",), operands_at(n), frozenset()) for n in (32, 33)])
    texts, arguments = zip(*map(Operands(lifts).add, operands_at(50)), strict=True)
    assert texts == ("(size_1 * 16)", "4", "size_2", "size_3", "scale_4")
    assert [each.value for each in arguments if each] == [48 * 50, 16 * 50, 50, 1 / 50]


def test_a_draft_of_other_code_lifts_nothing():
    drafts = [Draft((f"source {n}",), operands_at(n), frozenset()) for n in (32, 33)]
    assert lifts_for(drafts) == ()


def test_a_number_that_its_lift_does_not_fit_stays_as_it_is():
    operands = Operands([(0, 0, 16), (1, 1, 16), (2, 0, 1), (3, 2, 4)])
    values = [(48, "int32"), (20, "int32"), (7, "int32"), (8.0, "float32")]
    assert [operands.add(Operand(*each)) for each in values] == [
        ("(size_1 * 16)", Argument("size_1", "int32", 3)),
        ("20", None),
        ("7", None),
        ("8.0", None),
    ]


def test_a_size_past_32_bits_is_never_an_argument():
    x = torch.empty(3, 1 << 32, dtype=torch.float16, device="meta")
    (kernel,) = wholly_general(fuser.explain(lambda x: x[:, 1:] * 2, (x,)).schedule).kernels
    assert str(1 << 32) in kernel.source and max(kernel.numbers) < 1 << 31


def test_siblings_take_their_own_sizes(device):
    def function(x, q, k, v):
        return F.linear(x, q).relu(), F.linear(x, v) * 2, F.linear(x, k).relu()

    inputs = [torch.randn(s, device=device) for s in [(21, 100), (40, 100), (40, 100), (9, 100)]]
    planned = Planned(function, inputs)
    general = wholly_general(planned.under(Config("matmul", 16, 16, 16, split=3)))
    assert general.kernels[0].source.count("def part") == 2
    expected = function(*(x.double() for x in inputs))
    assert max(map(relative_error, *planned.run(general), expected)) < FLOORS[torch.float32]
