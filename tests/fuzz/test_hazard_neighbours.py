"""Each hazard on generated kernels: as it is, in other types and layouts, and on other tiles."""

from itertools import product
from random import Random

import pytest
import torch
from torch import nn

import fuser
from fuser.specialise.options import Options
from perf.workloads import tf32
from tests.frontends.aten.checking import assert_same
from tests.fuzz.configs import random_backend, with_random_configs
from tests.hazards import CASES
from tests.sampling import sampled

# A hazard, its type, and whether its inputs are transposed.
NEIGHBOURS = [*product(CASES, [None, torch.float16, torch.bfloat16, torch.float64], [False, True])]


def built(name, dtype, transposed):
    model, inputs = CASES[name]()
    if dtype:
        model = model.to(dtype) if isinstance(model, nn.Module) else model
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    if transposed:
        inputs = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in inputs]
    return model, inputs


@pytest.fixture
def random_tiles(monkeypatch, request):
    random = Random(request.node.name)
    backend, usual = random_backend(torch.device("cpu"), random), Options.schedule

    def schedule(options, source, capture, target):
        return with_random_configs(usual(options, source, capture, backend.target), backend, random)

    monkeypatch.setattr(Options, "schedule", schedule)


@tf32(False)
def assert_matches_eager(name, dtype=None, transposed=False):
    (model, inputs), (eager, eager_inputs) = (built(name, dtype, transposed) for _ in range(2))
    fast = fuser.compile(model)
    tolerance = {torch.float16: 1e-2, torch.bfloat16: 8e-2}.get(inputs[0].dtype, 1e-3)
    assert_same(fast(*inputs), eager(*eager_inputs), rtol=tolerance, atol=tolerance)
    assert_same(inputs, eager_inputs, rtol=tolerance, atol=tolerance)
    assert fast.plan.to_dict()["fallbacks"] == []


@pytest.mark.parametrize("name", CASES)
def test_a_hazard(name):
    assert_matches_eager(name)


@pytest.mark.usefixtures("random_tiles")
@pytest.mark.parametrize("case", sampled(NEIGHBOURS, every=13), ids=str)
def test_its_neighbours(case):
    assert_matches_eager(*case)
