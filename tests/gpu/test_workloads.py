"""The workloads as they are measured, but untuned: `python -m perf run` checks them tuned."""

import pytest
import torch

import fuser
from fuser.report.timing import kernel_times
from perf.accuracy import allowed_error, reference, relative_error
from perf.measuring import generated_launches
from perf.workloads import WORKLOADS, tf32

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def memory_given_back():
    """Other processes may be testing on the same GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("freeze", [False, True], ids=["default", "frozen"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.slow] * each.large, id="held_out-" * each.held_out + name
        )
        for name, each in WORKLOADS.items()
    ],
)
def test_it_is_right_and_launches_what_its_plan_states(name, freeze):
    model, inputs = WORKLOADS[name].build("cuda")
    fast = fuser.compile(model, tune="off", freeze=freeze)
    with tf32(True):
        launched, replayed = fast(*inputs), fast(*inputs)
        kernels = kernel_times(lambda: fast(*inputs))
    plan = fast.plan
    expected, eager_error = reference((model, inputs))

    assert plan.to_dict()["fallbacks"] == []
    assert relative_error(replayed, expected) <= allowed_error(eager_error)
    assert torch.equal(launched, replayed)
    assert generated_launches(kernels, plan) == plan.launches
    copies = sum(kernel.launches for kernel in kernels) - plan.launches
    assert copies <= len(inputs) + 1
