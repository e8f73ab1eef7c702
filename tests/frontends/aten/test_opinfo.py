"""The op table against eager, on PyTorch's OpInfo samples."""

import contextlib

import pytest
import torch

import fuser
from fuser.errors import FuserError
from fuser.frontends.aten import capture
from fuser.guards.structure import Flattened
from fuser.ir.scalar import HALVES
from tests.frontends.aten.checking import assert_same, fallbacks, run
from tests.frontends.aten.opinfo import OPS, samples
from tests.sampling import sampled

pytestmark = pytest.mark.filterwarnings("ignore")

TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 4e-2, torch.float32: 2e-4, torch.float64: 1e-6}
TYPES = [*TOLERANCES, torch.int64, torch.int32, torch.uint8, torch.bool]
# Some of their samples are random, or in a form that the table leaves to PyTorch.
MAY_FALL_BACK = (
    *("dropout", "scaled_dot_product_attention", "embedding", "batch_norm", "instance_norm"),
    *("native_", "linspace", "norm.nuc", "repeat_interleave", "scatter", "complex", "polar"),
)
# Some of their samples have a shape that depends on the values.
MAY_BE_REFUSED = ("__getitem__", "narrow", "one_hot", "repeat_interleave", "tensor_split")


def through_reference(function, tensors):
    captured = capture(function, tuple(tensors), {})
    return fallbacks(captured), lambda: run(captured, *tensors)


def through_kernels(function, tensors):
    fast = fuser.compile(function, example_inputs=tuple(tensors))
    return fast.plan.to_dict()["fallbacks"], lambda: fast(*tensors)


def largest(result):
    floats = [x for x in list(Flattened(result)) if x.is_floating_point() and x.numel()]
    return max([1, *(x.nan_to_num(0, 0, 0).abs().max().item() for x in floats)])


def sweep(name, dtype, most, prepare):
    tolerance = TOLERANCES.get(dtype, 1e-4)
    for sample in samples(OPS[name], dtype, most):
        # Eager rounds partial sums of narrow floats, so its error grows with the largest result.
        slack = tolerance * (largest(sample.expected) if dtype in HALVES else 1)
        with contextlib.suppress(*[FuserError] * name.endswith(MAY_BE_REFUSED)):
            try:
                left, call = prepare(sample.function, sample.tensors)
                if dtype.is_floating_point and not any(part in name for part in MAY_FALL_BACK):
                    assert left == []
                torch.manual_seed(0)
                assert_same(call(), sample.expected, rtol=tolerance, atol=slack)
            except Exception as error:
                error.add_note(sample.description)
                raise


@pytest.mark.parametrize("name", sampled(OPS, every=5))
def test_a_few_samples(name):
    sweep(name, torch.float32, 3, through_reference)
    sweep(name, TYPES[list(OPS).index(name) % len(TYPES)], 1, through_reference)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*TYPES, torch.complex64], ids=str)
@pytest.mark.parametrize("name", OPS)
def test_all_samples(name, dtype):
    sweep(name, dtype, None, through_reference)


@pytest.mark.parametrize("name", sampled(list(OPS)[::8], every=3))
def test_one_sample_on_kernels(name):
    sweep(name, torch.float32, 1, through_kernels)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", OPS)
def test_samples_on_kernels(name, dtype):
    sweep(name, dtype, 10, through_kernels)
