"""Each template, compiled and launched. `tests/codegen/` takes them through many more configs."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from torch import nn

from fuser.codegen.templates import TEMPLATES
from fuser.targets import target_of
from tests.fusions import FUSIONS
from tests.large_products import MATMULS, drawn
from tests.running import FLOORS, Planned, relative_error

pytestmark = pytest.mark.gpu


@functools.cache
def planned_program(name):
    """The program as planned, and its exact result."""
    choices = {}
    if name == "live filter":
        function, inputs = nn.Conv2d(24, 50, 3).cuda().half(), drawn([(1, 24, 9, 9)], device="cuda")
        exact = copy.deepcopy(function).cpu().double()
    elif name == "large product":
        function, shapes = MATMULS["channel_moments"]
        exact, inputs = function, drawn(shapes, device="cuda")
    else:
        function = exact = FUSIONS[name].function
        inputs, choices = FUSIONS[name].inputs(torch.float16, "cuda"), FUSIONS[name].choices
    return Planned(function, inputs, **choices), exact(*(x.cpu().double() for x in inputs))


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_is_right_on_the_first_program_that_it_suits(template):
    # With few processors, a small product is enough for the kernels that fill the card.
    target = replace(target_of(torch.device("cuda")), processors=3)
    for name in ["live filter", "large product", *FUSIONS]:
        planned, expected = planned_program(name)
        for step in planned.schedule.generated:
            for config in TEMPLATES[template].candidates(step.bundle, target):
                (result,) = planned.run(planned.schedule.configured({step.signature: config}))
                assert relative_error(result, expected) < FLOORS[torch.float16], (name, config)
                return
    assert target.architecture != 90, "no program in tests/fusions.py suits it"
    pytest.skip(f"it is not for {target.name}")
