"""What the interpreter's checks of memory cannot show."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fuser
from perf.workloads import WORKLOADS, tf32
from tests.simulator.detection import repeats

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]
COLUMNS = 1 << 10
ROWS = (1 << 21) + 3
PAST_32_BITS = {
    "pointwise": lambda x: x * 2 + 1,
    "transposed": lambda x: x.T.contiguous().T,
    "rows": lambda x: x.amax(-1),
    "matmul": lambda x: x @ torch.ones(COLUMNS, 16, dtype=x.dtype, device=x.device),
}


@pytest.fixture
def huge():
    """Small whole numbers, so that every sum of them is exact."""
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("it needs 24 GiB of free GPU memory")
    yield torch.empty(ROWS, COLUMNS, dtype=torch.float16, device="cuda").random_(-1, 2)
    torch.cuda.empty_cache()


@pytest.mark.hardware("its size")
@pytest.mark.parametrize("name", PAST_32_BITS)
def test_a_tensor_past_2_to_the_31_elements(name, huge):
    function = PAST_32_BITS[name]
    result = fuser.compile(function, tune="off")(huge)
    for rows in (slice(8), slice(ROWS // 2, ROWS // 2 + 8), slice(-8, None)):
        assert torch.equal(result[rows], function(huge[rows]))


@pytest.mark.hardware("its size")
def test_a_gather_and_a_whole_sum_past_2_to_the_31_elements(huge):
    ids = torch.tensor([0, ROWS - 1], device="cuda")
    fast = fuser.compile(lambda x, ids: (x[ids], x.sum(dtype=torch.float32)), tune="off")
    gathered, total = fast(huge, ids)
    assert torch.equal(gathered, huge[ids])
    assert total == huge.sum(1).double().sum()


def replayed_workloads():
    yield "tiny_classifier"
    for name, each in WORKLOADS.items():
        if not each.large and name != "tiny_classifier":
            # Tuning may take a minute for each.
            slow = [pytest.mark.slow] * (name not in ("resnet50", "bert_base"))
            yield pytest.param(name, marks=[*slow, pytest.mark.hardware("races in real time")])


@pytest.mark.parametrize("name", list(replayed_workloads()))
@tf32(True)
def test_a_thousand_replays_give_the_same_bits(name):
    model, inputs = WORKLOADS[name].build("cuda")
    fast = fuser.compile(model, inputs)
    first = fast(*inputs)
    differing = sum((fast(*inputs) != first).any() for _ in range(repeats(1000)))
    assert not differing


@pytest.mark.slow
@pytest.mark.hardware("compute-sanitizer")
def test_compute_sanitizer_finds_nothing_in_any_template():
    """It sees accesses outside an allocation, in shared memory, and off their alignment."""
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        pytest.skip("compute-sanitizer is not installed")
    tests = "tests/codegen/test_templates.py", "-m", "gpu", "-k", "under_each_config", "-q"
    done = subprocess.run(
        [sanitizer, "--error-exitcode", "9", sys.executable, "-m", "pytest", *tests],
        cwd=ROOT,
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout
