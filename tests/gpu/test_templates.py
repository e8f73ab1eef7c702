"""Each template, compiled and launched. `tests/codegen/` takes them through many more configs."""

import functools
from dataclasses import replace

import pytest
import torch

from fuser.codegen.templates import TEMPLATES
from fuser.targets import target_of
from tests.fusions import FUSIONS
from tests.large_products import MATMULS, drawn
from tests.running import FLOORS, Planned, relative_error

pytestmark = pytest.mark.gpu


@functools.cache
def planned_program(name):
    if name in FUSIONS:
        fusion = FUSIONS[name]
        inputs = fusion.inputs(torch.float16, "cuda")
        return fusion.function, Planned(fusion.function, inputs, **fusion.choices)
    function, shapes = MATMULS["channel_moments"]
    return function, Planned(function, drawn(shapes, device="cuda"))


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_is_right_on_the_first_program_that_it_suits(template):
    # With few processors, a small product is enough for the kernels that fill the card.
    target = replace(target_of(torch.device("cuda")), processors=3)
    for name in ["a large product", *FUSIONS]:
        function, planned = planned_program(name)
        for step in planned.schedule.generated:
            for config in TEMPLATES[template].candidates(step.bundle, target):
                (result,) = planned.run(planned.schedule.configured({step.signature: config}))
                expected = function(*(x.cpu().double() for x in planned.inputs))
                assert relative_error(result, expected) < FLOORS[torch.float16], (name, config)
                return
    assert target.architecture != 90, "no program in tests/fusions.py suits it"
    pytest.skip(f"it is not for {target.name}")
