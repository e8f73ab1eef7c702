import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import fuser
from fuser.cli import app
from fuser.ir.nodes import Map
from fuser.runtime import schedule
from fuser.specialise.options import Options
from tests.api.models import Counter
from tests.hazards import CASES
from tests.planting import with_source_changed

FIXTURES = Path(__file__).parents[1] / "fixtures"


def model():
    layers = nn.Conv1d(4, 8, 3), nn.GELU(), nn.Conv1d(8, 8, 3), nn.Tanh(), nn.Conv1d(8, 2, 3)
    return nn.Sequential(*layers)


@pytest.fixture
def plant(monkeypatch):
    """Changes the source of the first kernel that has `old` in it."""
    original = Options.schedule

    def planted(old, new):
        def faulty(*arguments, **keywords):
            made = original(*arguments, **keywords)
            number = next(n for n, s in enumerate(made.steps) if old in s.kernels[0].source)
            return with_source_changed(made, number, old, new)

        monkeypatch.setattr(Options, "schedule", faulty)

    return planted


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_right_plan_passes_with_an_error_for_each_group(dtype, device):
    x = torch.randn(2, 4, 20).to(device, dtype)
    fast = fuser.compile(model().to(device, dtype), (x,), tune="off")
    report = fuser.check(fast, (x,))
    assert report.ok and report.reproducer is None, str(report)
    assert [g.name for g in report.groups] == [g["name"] for g in fast.plan.to_dict()["groups"]]
    assert 0 < report.results.error < report.results.allowed
    assert all(group.name in str(report) for group in report.groups)


@pytest.mark.parametrize("name", CASES)
def test_no_hazard_raises_a_false_alarm(name):
    report = fuser.check(*CASES[name]())
    assert report.ok, str(report)


def test_a_planted_fault_is_named_and_reproduced(plant, tmp_path, device):
    plant("libdevice.tanh(", "libdevice.sinh(")
    x = torch.randn(2, 4, 20, device=device)
    report = fuser.check(model().to(device), (x,), tune="off", reproducer=tmp_path)
    first = report.first_departure
    assert [group for group in report.groups if not group.ok] == [first]
    assert (first.place, first.ops) == ("2", ("aten.conv1d", "aten.tanh"))
    assert not report and f"first to depart is {first.name}" in str(report)

    def status():
        settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [sys.executable, tmp_path / "run.py"], capture_output=True, env=settings
        )
        assert b"relative error" in done.stdout, done.stderr
        return done.returncode

    assert status() == 1
    kernel = tmp_path / "kernel0.py"
    kernel.write_text(kernel.read_text().replace("sinh(", "tanh("))
    assert status() == 0


def test_a_fault_in_a_pass_shows_in_the_results(monkeypatch):
    def mistaken(node):
        return replace(node, op="cos") if isinstance(node, Map) else node

    monkeypatch.setattr(schedule, "optimise", lambda graph, *_: graph.rewritten(mistaken))
    report = fuser.check(torch.sin, (torch.randn(9),))
    assert report.first_departure is report.results


def test_checking_changes_nothing_and_allows_for_random_fallbacks():
    counter, x = Counter(), torch.ones(4)
    report = fuser.check(lambda x: counter(x.mul_(2)) * torch.rand_like(x), (x,))
    assert report.ok, str(report)
    assert (x.tolist(), counter.total.tolist()) == ([1] * 4, [0] * 4)


def test_an_index_out_of_range_is_an_error_at_once(device):
    with pytest.raises(fuser.FuserError, match="out of range"):
        fuser.check(nn.Embedding(3, 2).to(device), (torch.tensor([3], device=device),))


def command(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments), "--tune", "off"])


def test_the_command_passes_a_right_program():
    done = command(FIXTURES / "attention_2022.mlir")
    assert (done.exit_code, "every group agrees" in done.stdout) == (0, True)


def test_the_command_names_the_line_of_a_fault(plant, tmp_path):
    plant("= fast_exp2(", "= tl.exp(")
    done = command(FIXTURES / "attention_2022.mlir", "--reproducer", tmp_path)
    assert done.exit_code == 1
    assert "attention_2022.mlir:" in done.stdout.partition("the first to depart")[2]
    assert (tmp_path / "run.py").exists()
