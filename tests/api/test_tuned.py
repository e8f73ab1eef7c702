"""The path that a call takes on a GPU, with the interpreter and two clocks standing in for one."""

import pytest
import torch
from torch import nn

import fuser
from fuser.codegen.sizes import Operands
from fuser.runtime.interpreter import Interpreter
from fuser.runtime.libraries import offers
from fuser.specialise import devices
from fuser.targets import TARGETS
from fuser.tuning import clock
from fuser.tuning.trial import Trial


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        return self.layers(x)


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """All that has been timed. Each replay is faster than the one before it."""
    seen = []

    def read(subject, *_):
        seen.append(subject)
        return 0.5 ** len(seen)

    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    monkeypatch.setattr(devices, "target_of", lambda device: TARGETS["sm90"])
    monkeypatch.setattr(devices, "Gpu", Interpreter)
    monkeypatch.setattr(clock, "gpu_clock", read)
    monkeypatch.setattr(clock, "device_time_us", read)
    return seen


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_tuned_call_changes_its_buffers_once_and_a_warm_start_times_nothing(timed, freeze):
    model, x = Counting(), torch.randn(20, 16)
    fast = fuser.compile(model, freeze=freeze)
    torch.testing.assert_close(first := fast(x), model.layers(x))
    plan, count = fast.plan.to_dict(), len(timed)
    assert model.calls == 1 and plan["overlapped"]
    assert "chain" in [group["template"] for group in plan["groups"]]

    warm = fuser.compile(model, freeze=freeze)
    assert torch.equal(warm(x), first)
    assert (warm.plan.to_dict(), len(timed)) == (plan, count)


@pytest.mark.parametrize("libraries", [False, True])
def test_a_library_runs_only_where_it_may_and_is_checked_like_a_kernel(
    libraries, timed, monkeypatch
):
    monkeypatch.setattr(offers, "LEAST_FLOPS", 1)
    monkeypatch.setattr(clock, "gpu_clock", lambda step, _: 2 - step.config.library)
    model, x = nn.Linear(16, 32), torch.randn(20, 16)
    fast = fuser.compile(model, libraries=libraries)
    torch.testing.assert_close(fast(x), model(x))
    (group,) = fast.plan.to_dict()["groups"]
    assert (group["template"] == "cublas") == libraries
    assert fuser.check(fast, (x,)).ok


def test_an_untuned_call_times_nothing_and_overlaps_nothing(timed):
    fast = fuser.compile(Counting(), (torch.randn(20, 16),), tune="off")
    assert not timed and not fast.plan.to_dict()["overlapped"]


@torch.no_grad()
def test_a_new_size_takes_the_nearest_tuned_tile_and_proves_only_its_overlap(timed, monkeypatch):
    monkeypatch.setattr(clock, "gpu_clock", lambda step, _: -step.config.block_n)
    model = nn.Sequential(nn.Linear(16, 64), nn.Softmax(0))
    fast, tiles = fuser.compile(model), []
    for rows in (12, 30, 13):
        timed.clear()
        torch.testing.assert_close(fast(x := torch.randn(rows, 16)), model(x))
        tiles.append([(s.config.block_m, s.config.block_n) for s in fast.plan.schedule.generated])
    untuned = fuser.explain(model, (x,)).schedule.steps[0].config
    assert tiles[2][0] == tiles[0][0] != (untuned.block_m, untuned.block_n)
    assert len(timed) == 2 and fast.plan.to_dict()["overlapped"]


@torch.no_grad()
def test_a_general_kernel_is_verified_once_and_a_wrong_one_gives_way(timed, monkeypatch, caplog):
    fast, tried, verify = fuser.compile(lambda x: x.softmax(0)), [], Trial.verify
    fast(torch.randn(5, 8))
    monkeypatch.setattr(Trial, "verify", lambda *both: tried.append(both[1]) or verify(*both))
    for rows in (6, 7, 6):
        fast(torch.randn(rows, 8))
    assert [bool(step.kernels[0].numbers) for step in tried] == [True]

    add = Operands.add
    monkeypatch.setattr(Operands, "add", lambda *given: _one_too_few(*add(*given)))
    fast = fuser.compile(lambda x: x.softmax(0))
    for rows in (5, 6, 7):
        torch.testing.assert_close(fast(x := torch.randn(rows, 8)), x.softmax(0))
    assert "dropped" in caplog.text and not fast.plan.schedule.kernels[0].numbers


def test_a_new_size_that_cannot_be_verified_for_lack_of_memory_says_so(timed, monkeypatch):
    def verify(*_):
        raise torch.OutOfMemoryError

    fast = fuser.compile(lambda x: x.softmax(0), (torch.randn(5, 8),))
    with monkeypatch.context() as patch, pytest.raises(fuser.FuserError, match="not enough memory"):
        patch.setattr(Trial, "verify", verify)
        fast(torch.randn(6, 8))
    torch.testing.assert_close(fast(x := torch.randn(6, 8)), x.softmax(0))


def _one_too_few(text, argument):
    return f"({text} - 1)" if argument else text, argument
