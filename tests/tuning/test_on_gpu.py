"""What tuning needs of the machine, and what it says when that is lacking."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.tuning.clock import gpu_clock
from fuser.tuning.search import EFFORTS
from fuser.tuning.trial import Trial
from tests.running import Planned

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))


def test_a_kernel_that_reads_nothing_is_tuned_at_any_size():
    def mask(x):
        return torch.full((x.shape[1],) * 2, -torch.inf, device=x.device).triu(1)

    fast = fuser.compile(mask)
    for size in 256, 200:
        assert torch.equal(fast(x := torch.zeros(1, size, device="cuda")), mask(x))
    assert fuser.check(fast, (x,)).ok


def conv_and_attention(x, w):
    tokens = F.conv2d(x, w, padding=1).flatten(2).mT[:, None, :4096]
    return F.scaled_dot_product_attention(tokens, tokens, tokens)


def conv_and_norm(x, w):
    return F.silu(F.group_norm(F.conv2d(F.interpolate(x, scale_factor=2), w, padding=1), 4))


def peak_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


def image_and_filters(dtype):
    return [torch.randn(s, device="cuda").to(dtype) for s in [(2, 32, 128, 128), (32, 32, 3, 3)]]


@pytest.mark.parametrize("function", [conv_and_attention, conv_and_norm])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_trial_holds_no_windows_and_no_scores(function, dtype):
    planned = Planned(function, image_and_filters(dtype))
    for step in planned.schedule.generated:
        assert peak_bytes(partial(Trial, step.bundle, planned.backend)) < 128 << 20


@pytest.mark.slow
def test_tuning_a_small_call_takes_under_256_mib():
    inputs = tuple(image_and_filters(torch.float16))
    assert peak_bytes(partial(fuser.compile, conv_and_attention, inputs)) < 256 << 20


def test_timing_with_cold_weights_takes_little_more_than_the_flush():
    model = torch.nn.Linear(2048, 2048, bias=False).to("cuda", torch.float16)
    planned = Planned(model, [torch.randn(1, 2048, device="cuda").half()])
    (step,) = planned.schedule.steps
    with planned.backend.building():
        trial = partial(Trial, step.bundle, planned.backend)
        assert peak_bytes(lambda: gpu_clock(step, trial().benchmark(step))) < 160 << 20


def test_a_spent_budget_is_reported_and_the_next_compile_goes_on(monkeypatch, caplog):
    x = torch.randn(64, 256, device="cuda").half()
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING, "fuser"):
        patch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], seconds=0))
        assert fuser.compile(F.linear, (x, x)).plan.schedule.provisional
    assert "tuning stopped early, as its 0 s were spent" in caplog.text
    assert not fuser.compile(F.linear, (x, x)).plan.schedule.provisional


def test_a_missing_c_compiler_is_named(tmp_path):
    script = "import fuser, torch; fuser.compile(torch.sin)(torch.ones(4).cuda())"
    settings = {"CC": str(tmp_path / "absent"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    ended = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
    )
    assert "ResourceError: Triton cannot build its kernel launcher with the C" in ended.stderr
    assert "dropped" not in ended.stderr
