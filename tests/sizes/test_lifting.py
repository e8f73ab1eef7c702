"""Whichever dims vary and whichever numbers are lifted, a kernel computes the same."""

import re
from dataclasses import replace

import pytest
import torch

from fuser.codegen.configs import needs_measuring
from fuser.codegen.kernels import draft
from fuser.codegen.literals import Text, lifts_for
from fuser.report.plan import Plan
from fuser.targets import TARGETS
from tests.codegen.test_templates import schedules
from tests.fusions import FUSIONS
from tests.running import FLOORS, Planned, relative_error


def wholly_general(schedule, target=None):
    """With every dim varying, and every number of the kernel's own body an argument."""
    (step,), target = schedule.steps, target or schedule.target
    names = {name for name, _ in draft(step.bundle, step.config, target)[1]}
    config, positions, first = replace(step.config, varying=tuple(names)), [], 0
    for kernel in draft(step.bundle, config, target)[0].kernels:
        helpers = Text.of(kernel.source[: kernel.source.index(f"def {kernel.name}")]).literals
        count = len(Text.of(kernel.source).literals)
        positions += range(first + len(helpers), first + count)
        first += count
    config = replace(config, lifted=tuple((n, n, 1) for n in positions))
    return replace(schedule, target=target).configured({step.signature: config})


def portable(planned, template):
    chosen = schedules(planned, template)
    return [
        s
        for s in chosen
        if not needs_measuring(s.steps[0].config) and s.steps[0].config.block_k <= 64
    ]


@pytest.mark.parametrize("name", FUSIONS)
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


QUICK = {("matmul", "sm90"), ("masked_attention", "gfx942"), ("layer_norm", "sm90")}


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


def sources(*sizes):
    line = "tl.load(x + tl.arange(0, 64) + batch * {}, (row < {}) & (key < {}), {}) / 4"
    return [[Text.of(line.format(768 * n, 16 * n, n, 1 / n))] for n in sizes]


def test_only_what_differs_is_lifted_and_a_stride_keeps_its_alignment():
    examples = sources(32, 33)
    source, numbers = sources(50)[0][0].lifted(lifts_for(examples), 0)
    assert re.findall(r"\d+(?<!_\d)", source) == ["0", "64", "16", "4"]
    assert "batch * (size_1 * 16)" in source
    assert list(numbers.values()) == [48 * 50, 16 * 50, 50, 1 / 50]


def test_a_number_that_its_lift_does_not_fit_stays_as_it_is():
    text = Text.of("x + 48 + 20 + 7 + 4294967296")
    lifts = [(0, 0, 16), (1, 1, 16), (2, 0, 1), (3, 2, 1), (4, 3, 1)]
    assert text.lifted(lifts, 0) == (
        "x + (size_1 * 16) + 20 + 7 + 4294967296",
        {"size_1: tl.int32": 3},
    )
