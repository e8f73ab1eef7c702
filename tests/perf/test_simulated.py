"""A run on the simulator goes through every command, and none of its times is kept."""

import json
import re

import pytest

from perf import results
from perf.proving import RESULTS_FILE
from tests.perf.command import perf
from tests.perf.synthetic import measured, recorded

SIMULATED = {"gpu": "Simulated H100"}
TIME = 0.123456


def with_times(contender, **more):
    kernels = [{"name": "k", "launches": 1, "microseconds": TIME}]
    seconds = dict.fromkeys(["start_seconds", "warm_start_seconds", "load_seconds"], TIME)
    return measured(contender, ms=TIME, kernels=kernels, new_shape_seconds=[TIME], **seconds | more)


def assert_shown_without_times(path, folder):
    assert perf("compare", path, path).exit_code == 0
    assert perf("dashboard", "--results", path, "--output", folder / "page.html").exit_code == 0
    page = (folder / "page.html").read_text()
    assert "Not a GPU" in page and not re.search("Speed-up over|Cold compile|Time by kernel", page)
    for row in results.results_rows(results.load(path)):
        assert (row["ms"], row["goal"], row["note"]) == ("", "", "simulated: no times")


def test_a_simulators_times_are_not_stored(tmp_path):
    runs = (with_times(name, hardware=SIMULATED) for name in ("fuser", "torch_compile"))
    path = tmp_path / "r.json"
    assert all(each.counts for each in recorded(path, *runs))
    assert str(TIME) not in path.read_text()
    assert_shown_without_times(path, tmp_path)


def test_a_simulators_times_are_not_read_from_a_file_that_has_them(tmp_path):
    recorded(path := tmp_path / "r.json", with_times("fuser"))
    stored = json.loads(path.read_text())
    stored["measurements"][0]["hardware"] = SIMULATED
    path.write_text(json.dumps(stored))
    assert_shown_without_times(path, tmp_path)


def test_a_simulator_is_no_baseline_for_a_gpu(tmp_path):
    recorded(tmp_path / "old.json", with_times("fuser", hardware=SIMULATED))
    recorded(tmp_path / "new.json", with_times("fuser"))
    assert perf("compare", tmp_path / "old.json", tmp_path / "new.json").exit_code == 2


@pytest.mark.gpu
@pytest.mark.simulator
@pytest.mark.slow
def test_the_commands_run_on_the_simulator(tmp_path):
    ended = perf("prove", "--output", tmp_path, "--only=fuser_generated:fusion_matmul_small")
    assert ended.exit_code == 0, ended.output
    assert_shown_without_times(tmp_path / RESULTS_FILE, tmp_path)
