"""The warp-specialised kernel on the only GPU that can run it."""

from dataclasses import replace

import pytest
import torch

from fuser.fusion.large_tiles import specialised_configs
from fuser.tuning.trial import Trial
from tests.large_products import CONVS, MATMULS, U_NET, check_values, drawn, heaviest, tf32_layers
from tests.running import Planned

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper():
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs sm90")


def on_few_processors(bundle, target):
    return list(specialised_configs(bundle, replace(target, processors=3)))


@pytest.mark.parametrize("name", [*MATMULS, *CONVS])
def test_ragged_shapes_with_several_tiles_a_program(name):
    function, shapes = (MATMULS | CONVS)[name]
    check_values(function, drawn(shapes, device="cuda"), on_few_processors)


def test_tf32():
    check_values(*tf32_layers(3, "cuda"), on_few_processors, tf32=True, freeze=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.hardware("its size")] * (name != "linear"))
        for name in U_NET
    ],
)
def test_every_config_is_right_on_every_run(name, dtype):
    function, shapes = U_NET[name]
    planned = Planned(function, drawn(shapes, dtype, "cuda"))
    step, backend = heaviest(planned.schedule), planned.backend
    configs = specialised_configs(step.bundle, backend.target)
    candidates = [step.of(step.bundle, config, backend.target) for config in configs]
    assert candidates
    with backend.building():
        backend.prepare(kernel for each in candidates for kernel in each.kernels)
        trial = Trial(step.bundle, backend)
        for candidate in candidates:
            trial.verify(candidate)
