"""The workloads as they are measured, but untuned: `python -m perf run` checks them tuned."""

import pytest
import torch

import fuser
from fuser.report.timing import kernel_times
from perf.accuracy import allowed_error, reference, relative_error
from perf.measuring import generated_launches
from perf.workloads import WORKLOADS, tf32

pytestmark = pytest.mark.gpu

# Each takes minutes to simulate, as the diffusion models and the large fusions do.
HUGE = "bert_base_b32", "gpt2_prefill"


@pytest.fixture(autouse=True)
def memory_given_back():
    """Other processes may be testing on the same GPU."""
    yield
    torch.cuda.empty_cache()


def cases():
    for name, each in WORKLOADS.items():
        is_huge = each.large or name in HUGE or name.endswith("_large")
        is_slow = each.large or (each.held_out and not each.is_fusion)
        marks = [pytest.mark.slow] * is_slow + [pytest.mark.hardware("its size")] * is_huge
        for freeze in False, True:
            label = "held_out-" * each.held_out + name + "-frozen" * freeze
            yield pytest.param(name, freeze, marks=marks, id=label)


@pytest.mark.parametrize(("name", "freeze"), list(cases()))
@tf32(True)
def test_it_is_right_when_launched_and_when_replayed(name, freeze):
    model, inputs = WORKLOADS[name].build("cuda")
    fast = fuser.compile(model, tune="off", freeze=freeze)
    launched, replayed = fast(*inputs), fast(*inputs)
    assert fast.plan.to_dict()["fallbacks"] == []
    expected, eager_error = reference((model, inputs))
    assert relative_error(replayed, expected) <= allowed_error(eager_error)
    assert torch.equal(launched, replayed)


@pytest.mark.hardware("the profiler")
@pytest.mark.parametrize(("name", "freeze"), list(cases()))
@tf32(True)
def test_it_launches_what_its_plan_states(name, freeze):
    model, inputs = WORKLOADS[name].build("cuda")
    fast = fuser.compile(model, tune="off", freeze=freeze)
    for _ in range(2):
        fast(*inputs)
    kernels = kernel_times(lambda: fast(*inputs))
    assert generated_launches(kernels, fast.plan) == fast.plan.launches
    copies = sum(kernel.launches for kernel in kernels) - fast.plan.launches
    assert copies <= len(inputs) + 1
