"""Random programs, through eager PyTorch, the reference evaluator and the kernels."""

from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fuser.targets import TARGETS
from tests.fuzz.differential import Case
from tests.fuzz.generator import random_program
from tests.fuzz.sweep import check_seed


def case(random, device="cpu"):
    return Case(random_program(random), random, device)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@settings(max_examples=20)
@given(random=st.randoms(use_true_random=False))
def test_programs_that_shrink(random, device):
    case(random, device).check()


def batches(count, size, quick):
    """Ranges of seeds. Those past the first `quick` seeds are slow."""
    return [
        pytest.param(range(n, n + size), marks=[pytest.mark.slow] * (n >= quick), id=f"from{n}")
        for n in range(0, count, size)
    ]


@pytest.mark.parametrize("seeds", batches(5000, 100, quick=100))
def test_the_plans_of_seeded_programs(seeds):
    for seed in seeds:
        print("seed", seed)
        check_seed(seed, kernels=False)


@pytest.mark.parametrize("seeds", batches(1000, 25, quick=25))
def test_seeded_programs(seeds, device, pytestconfig):
    if device.type == "cuda" and seeds.start and pytestconfig.option.markexpr == "gpu":
        pytest.skip('each program compiles its kernels: -m "gpu and slow" runs the long sweep')
    for seed in seeds:
        print("seed", seed)
        check_seed(seed, kernels=True, device=device)


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.parametrize("seeds", batches(60, 2, quick=2))
def test_the_compiler_accepts_the_kernels(seeds, target):
    """The interpreter runs source that the compiler rejects."""
    for seed in seeds:
        case(Random(seed)).build(TARGETS[target])
