import pytest
import torch

import fuser
from perf.accuracy import allowed_error, reference, relative_error
from perf.planning import Exported
from perf.workloads import WORKLOADS

FUSIONS = [name for name, each in WORKLOADS.items() if each.is_fusion]


@pytest.mark.parametrize("name", FUSIONS)
def test_it_is_one_group_or_a_convolution_and_its_norm(name):
    plan = Exported(WORKLOADS[name].build("meta")).plan("sm90", freeze=True).to_dict()
    assert plan["fallbacks"] == []
    assert len(plan["groups"]) == 1 + ("conv_group_norm" in name)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * name.endswith("odd"))
        for name in FUSIONS
        if not name.endswith("large")
    ],
)
def test_it_is_right_in_the_interpreter(name):
    model, inputs = WORKLOADS[name].build("cpu")
    with torch.no_grad():
        result = fuser.compile(model)(*inputs)
    expected, eager_error = reference((model, inputs))
    assert relative_error(result, expected) <= allowed_error(eager_error)
