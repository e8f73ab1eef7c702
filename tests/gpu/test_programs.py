"""Program files of every format."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import fuser
from tests.running import FLOORS, relative_error

pytestmark = pytest.mark.gpu

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPORTS = [
    "classifier_mil",
    *(f"{name}_linalg" for name in ("encoder", "vdiffusion")),
    *(f"{name}_stablehlo" for name in ("cnn_nhwc", "encoder", "mobilebert")),
    *(f"{name}_torch" for name in ("sdxl", "sdxl_decomposed", "sdxl_named")),
]


def assert_right(path, inputs, expected, tolerance):
    """When it is launched, and when it is replayed."""
    fast = fuser.compile(path, tune="off")
    for _ in range(2):
        results = tree_leaves(fast(*(x.to("cuda") for x in inputs)))
        for result, wanted in zip(results, expected, strict=True):
            assert result.device.type == "cuda"
            assert relative_error(result, wanted) <= tolerance
    assert fast.plan.to_dict()["fallbacks"] == []


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_its_stored_answers(name, shared):
    folder = shared / "exports" / name
    (path,) = folder.glob("program.*")
    inputs, expected = (
        list(map(torch.from_numpy, np.load(folder / f"{arrays}.npz").values()))
        for arrays in ("inputs", "expected")
    )
    assert_right(path, inputs, expected, float((folder / "tolerance").read_text()))


@pytest.mark.parametrize(
    "name", ["attention_2022.mlir", "layer.mlir", "matmul_bias_residual.mlir", "signal.mil"]
)
def test_a_fixture_gives_the_interpreters_answers(name):
    program = fuser.read(FIXTURES / name)
    inputs = [
        torch.randn([size or 11 for size in argument.shape], dtype=argument.dtype)
        for argument in program.arguments
    ]
    expected = tree_leaves(fuser.compile(program)(*inputs))
    assert_right(FIXTURES / name, inputs, expected, FLOORS[expected[0].dtype])
