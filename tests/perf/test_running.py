"""The runner, with the CPU standing in for a GPU and a tiny workload."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import fuser
from fuser.report.timing import KernelTime
from perf import __main__ as commands
from perf import results
from perf.measuring import launch_fields, stages
from perf.roofs import measure_roofs
from perf.running import Runner
from perf.workloads import WORKLOADS, Workload
from tests.perf.command import perf

TINY = "tiny_classifier"


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(commands, "_gpu", lambda: "cpu")
    monkeypatch.delenv("FUSER_CHECK_MEMORY")


@pytest.mark.parametrize("arguments", [["run"], ["prove", "--output", "unused"]])
def test_without_a_gpu_it_says_so(arguments, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    ended = perf(*arguments)
    assert ended.exit_code == 2
    assert "PyTorch sees no GPU" in ended.stderr


@pytest.mark.parametrize(
    "arguments", [["run", "vgg"], ["run", "--contender", "vgg"], ["plan", "--build", "vgg"]]
)
def test_an_unknown_name_is_refused_with_the_choices(arguments):
    ended = perf(*arguments)
    assert ended.exit_code == 2
    assert "'vgg'. Choose from" in ended.stderr


@pytest.mark.slow
def test_fuser_is_measured_beside_a_reused_peer(on_the_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "RESULTS", tmp_path)
    for contender in ("fuser", "torch_compile"):
        blank = Runner("cpu", tmp_path, 0).blank(TINY, contender)
        stored = replace(blank, ms=7.0, bursts_ms=[7.0], error=0.0, eager_error=0.0)
        results.record(tmp_path / "old.json", stored)

    ended = perf("run", "tiny*", "--contender=fuser", "--contender=torch_compile", "--reuse")

    assert ended.exit_code == 0, ended.output
    (path,) = set(tmp_path.glob("*.json")) - {tmp_path / "old.json"}
    ours, peer = results.load(path)
    assert (peer.ms, peer.reused_from) == (7.0, "old.json")
    assert ours.right and ours.reused_from is None
    assert 0 < ours.error < 5e-3 and 0 < ours.eager_error < 5e-3
    assert ours.ms == sorted(ours.bursts_ms)[2]
    assert None not in (ours.planned_launches, ours.start_seconds, ours.warm_start_seconds)
    assert None not in (ours.load_seconds, ours.flops, ours.moved_bytes)
    assert torch.__version__.startswith(ours.versions["torch"])


def test_a_contender_skips_the_workloads_that_it_does_not_suit(on_the_cpu, tmp_path):
    ended = perf("run", TINY, "--contender=fuser_fp8", "--output", tmp_path / "r.json")
    assert ended.exit_code == 0 and not results.load(tmp_path / "r.json")


@pytest.mark.slow
def test_fp8_is_measured_against_fp16_too(on_the_cpu, monkeypatch):
    def make():
        return nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 512)), (torch.randn(512, 512),)

    monkeypatch.setitem(WORKLOADS, "normed", Workload(make, torch.float16))
    _, fields, *_ = stages("normed", "fuser_fp8", "cpu")
    assert 1e-2 < fields["fp16_error"] < 5e-2
    assert fields["fp16_error"] == pytest.approx(fields["error"], abs=fields["eager_error"])


@pytest.mark.slow
def test_a_failure_is_recorded_and_the_run_goes_on(on_the_cpu, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("it relies on a CUDA graph failing")
    path = tmp_path / "r.json"
    ended = perf("run", TINY, "--contender=eager_graph", "--contender=eager", "--output", path)
    assert ended.exit_code == 1
    failed, eager = results.load(path)
    assert "ended with status 1" in failed.failure and "Traceback" in failed.failure
    assert failed.ms is None and not failed.counts
    assert eager.counts and eager.warm_start_seconds is None


@pytest.mark.slow
def test_torch_compile_is_measured(on_the_cpu, tmp_path):
    ended = perf("run", TINY, "--contender=torch_compile", "--output", tmp_path / "r.json")
    assert ended.exit_code == 0, ended.output


def test_generated_launches_are_told_from_copies():
    plan = fuser.explain(torch.relu, (torch.randn(8),))
    seen = [KernelTime(plan.schedule.kernels[0].name, 1, 2.0), KernelTime("Memcpy DtoD", 2, 1.0)]
    fields = launch_fields(seen, plan)
    assert (fields["launches"], fields["generated_launches"]) == (3, 1)
    assert launch_fields(seen, None)["generated_launches"] is None


def test_the_roofs_are_a_products_flops_and_a_copys_two_passes(monkeypatch):
    monkeypatch.setattr("perf.roofs.burst_times_ms", lambda call, _: [call().numel() / 64**2])
    assert measure_roofs("cpu", torch.float32, side=64) == {
        "roof_flops_per_second": pytest.approx(2 * 64**3 / 1e-3),
        "roof_bytes_per_second": pytest.approx(2 * 4 * 64**2 / 1e-3),
    }


def test_plan_needs_no_gpu():
    (planned,) = json.loads(perf("plan", TINY, "--json").stdout)
    assert planned["fallbacks"] == 0 and planned["built"] is None
    assert 0 < planned["frozen_launches"] <= planned["launches"]
    assert f"| {TINY} | {planned['launches']} " in perf("plan", TINY).stdout
