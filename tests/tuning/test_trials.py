"""Every kernel is verified before it runs, so a trial must not fail a right one."""

from random import Random

import pytest
import torch

from fuser.tuning.trial import Trial
from tests.fuzz.differential import Case
from tests.fuzz.generator import random_program
from tests.running import backend_for


@pytest.mark.parametrize(
    "seeds", [range(30, 36), pytest.param(range(400), marks=pytest.mark.slow)], ids=["few", "many"]
)
@torch.no_grad()
def test_the_kernels_of_random_programs_pass(seeds):
    backend = backend_for(torch.device("cpu"))
    for seed in seeds:
        print("seed", seed)
        schedule = Case(random_program(Random(seed)), Random(seed)).schedule(backend)
        for step in schedule.distinct.values():
            Trial(step.bundle, backend).verify(step)
