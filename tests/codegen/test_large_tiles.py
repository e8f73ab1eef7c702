"""The kernels that load through descriptors. Here the Gluon one runs on a model of the GPU."""

import runpy
import statistics
from dataclasses import replace

import pytest
import torch

import fuser
from fuser.fusion.large_tiles import persistent_configs, specialised_configs
from fuser.report.plan import Plan
from fuser.report.reproducer import write_reproducer
from fuser.targets.large_tiles import persistent_tiles
from tests import hopper
from tests.large_products import CONVS, MATMULS, U_NET, check_values, drawn, heaviest, tf32_layers
from tests.running import Planned
from tests.sampling import quick


def one_of_each_kind(configs, rounds):
    """The tallest config for each way of sharing rows, in two parts if any is."""
    ordered = sorted(configs, key=lambda config: (config.block_n % 5 == 0, config.block_m))
    kinds = {config.alternating: config for config in ordered}
    return [replace(config, rounds=n) for config in kinds.values() for n in rounds]


def persistent(bundle, target):
    if not persistent_tiles(target):
        pytest.skip("this GPU has no copy engine")
    return one_of_each_kind(persistent_configs(bundle, target), rounds=(1, 4))


def specialised(bundle, target):
    return one_of_each_kind(specialised_configs(bundle, replace(target, processors=3)), [5])


@pytest.mark.parametrize("name", quick(MATMULS, "geglu", "siblings", "row_softmax"))
def test_persistent_values(name, device):
    function, shapes = MATMULS[name]
    check_values(function, drawn(shapes, device=device), persistent)


def test_persistent_values_in_other_types(device):
    check_values(*tf32_layers(1, device), persistent, tf32=True, freeze=True)
    function, shapes = MATMULS["sliced"]
    check_values(function, drawn(shapes, torch.bfloat16, device), persistent)


@pytest.mark.parametrize("name", quick([*MATMULS, *CONVS], "siblings", "dilated", "tile_moments"))
def test_specialised_values_on_a_model_of_the_gpu(name, monkeypatch):
    hopper.install(monkeypatch)
    function, shapes = (MATMULS | CONVS)[name]
    check_values(function, drawn(shapes), specialised)


def test_specialised_values_in_tf32(monkeypatch):
    hopper.install(monkeypatch)
    check_values(*tf32_layers(3, "cpu"), specialised, tf32=True, freeze=True)


def test_a_reproducer_describes_its_tensors(tmp_path, device, monkeypatch):
    function, shapes = MATMULS["sliced"]
    inputs = drawn(shapes, device=device)
    planned = Planned(function, inputs)
    (step,), target = planned.schedule.steps, planned.backend.target
    (step,) = planned.under(persistent(step.bundle, target)[0]).steps
    results = dict.fromkeys(step.bundle[0].outputs, function(*inputs))
    tensors = dict(zip(planned.schedule.graph.inputs, inputs, strict=True)) | results
    write_reproducer(tmp_path, step, target, tensors, results, allowed=2e-3)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(tmp_path / "run.py"))


@pytest.mark.parametrize(
    ("right", "wrong", "error"),
    [
        ("(position + 2) %", "position %", (AssertionError, TimeoutError)),
        ("warpgroup_mma_wait(2", "warpgroup_mma_wait(4", AssertionError),
        ("count=2", "count=3", TimeoutError),
    ],
)
def test_the_model_notices_a_broken_protocol(right, wrong, error, monkeypatch):
    def choose(bundle, target):
        return [replace(config, stages=3) for config in specialised(bundle, target)]

    def load_broken(name, source):
        return load(name, source.replace(right, wrong))

    hopper.install(monkeypatch)
    load = hopper.interpreter.load_function
    monkeypatch.setattr(hopper.interpreter, "_loaded", load_broken)
    function, shapes = MATMULS["linear"]
    with pytest.raises(error):
        check_values(function, drawn(shapes), choose)


def builds(name, choose, dtype=torch.float16):
    function, shapes = U_NET[name]
    schedule = fuser.explain(function, drawn(shapes, dtype, "meta"), target="sm90").schedule
    step = heaviest(schedule)
    for config in choose(step.bundle, schedule.target):
        alone = replace(schedule, steps=(step,)).configured({step.signature: config})
        yield from ((config, build) for build in Plan(alone).build())


@pytest.mark.parametrize(
    ("name", "configs", "dtype"),
    [
        pytest.param("linear", persistent_configs, torch.bfloat16, marks=pytest.mark.slow),
        ("geglu", specialised_configs, torch.bfloat16),
        pytest.param("shortcut", specialised_configs, torch.float16, marks=pytest.mark.slow),
    ],
)
def test_a_form_builds(name, configs, dtype):
    ((_, build),) = builds(name, lambda *given: list(configs(*given))[:1], dtype)
    assert build.tensor_cores and not build.spilled_bytes


@pytest.mark.slow
@pytest.mark.parametrize("name", U_NET)
def test_every_config_builds_at_a_u_nets_size(name):
    def choose(*given):
        return dict.fromkeys([*persistent_configs(*given), *specialised_configs(*given)])

    spills = {str(config): build.spilled_bytes for config, build in builds(name, choose)}
    # The fullest tiles spill a few words under some versions of Triton, which the tuner times.
    assert max(spills.values()) <= 128 and statistics.median(spills.values()) == 0, spills
