from functools import partial

import pytest
import torch

import fuser
from perf.accuracy import relative_error
from perf.workloads import NARROW_UNETS, seeded


@pytest.mark.parametrize(
    "size", [(8, 24), pytest.param((16, 16), marks=pytest.mark.slow)], ids=["oblong", "square"]
)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "sd15_unet")) for n in NARROW_UNETS]
)
def test_it_matches_eager_with_no_fallbacks(name, size):
    model, inputs = seeded(partial(NARROW_UNETS[name], *size), "cpu", torch.float32)
    fast = fuser.compile(model)
    assert relative_error(fast(*inputs), model(*inputs)) <= 1e-4
    assert fast.plan.to_dict()["fallbacks"] == []
