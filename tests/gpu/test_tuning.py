"""The tuner with a real clock, on a cache of its own."""

import logging
import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuser
from fuser.tuning import clock
from perf.accuracy import allowed_error, reference, relative_error
from perf.workloads import seeded, tf32

pytestmark = [pytest.mark.gpu, pytest.mark.default_tuning(budget=False)]


class Block(nn.Module):
    """A convolution, a group norm, a layer norm, matmuls and attention."""

    def __init__(self):
        super().__init__()
        self.conv, self.group_norm = nn.Conv2d(64, 128, 3, padding=1), nn.GroupNorm(8, 128)
        self.layer_norm, self.qkv = nn.LayerNorm(128), nn.Linear(128, 384)

    def forward(self, x):
        tokens = F.silu(self.group_norm(self.conv(x))).flatten(2).mT
        heads = self.qkv(self.layer_norm(tokens)).unflatten(-1, (6, 64)).transpose(1, 2)
        return F.scaled_dot_product_attention(*heads.chunk(3, 1))


def block(dtype):
    return seeded(lambda: (Block(), (torch.randn(2, 64, 12, 20),)), "cuda", dtype)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))


@pytest.fixture
def recordings(monkeypatch):
    """One for each candidate that is timed."""
    seen, gpu_clock = [], clock.gpu_clock
    monkeypatch.setattr(clock, "gpu_clock", lambda *given: seen.append(None) or gpu_clock(*given))
    return seen


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_candidate_is_right_and_so_is_the_winner(dtype, recordings, caplog):
    model, inputs = block(dtype)
    with caplog.at_level(logging.INFO, "fuser"), tf32(True):
        fast = fuser.compile(model, inputs)
        results = [fast(*inputs) for _ in range(2)]
    assert len(recordings) > fast.plan.launches
    complaints = [record.getMessage() for record in caplog.records if record.name == "fuser"]
    # Only the compiler can tell for sure that a tile is too large.
    assert [each for each in complaints if "shared memory" not in each] == []
    expected, eager_error = reference((model, inputs))
    assert relative_error(results[1], expected) <= allowed_error(eager_error)
    assert torch.equal(*results)


def test_a_warm_start_compiles_and_times_nothing(recordings, monkeypatch):
    model, inputs = block(torch.float16)
    cold = fuser.compile(model, inputs)
    recordings.clear()
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **_: pytest.fail(f"it started {a}"))
    warm = fuser.compile(model, inputs)
    assert recordings == []
    assert warm.plan.to_dict() == cold.plan.to_dict()
    assert torch.equal(warm(*inputs), cold(*inputs))
