from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from perf import __main__ as commands
from perf import provenance, proving
from perf.contenders import CONTENDERS
from perf.files import JOURNAL, ROOT
from perf.processes import Exit
from perf.proving import FAILED, NOT_RUN, OUT_OF_TIME, PASSED, Proof, Step, steps_into
from perf.workloads import WORKLOADS


def step(name, status=0, **more):
    return Step(name, ["-c", f"print('ran {name}'); raise SystemExit({status})"], **more)


def outcomes(folder, steps, seconds=600):
    Proof(folder, "cpu").advance(steps, seconds)
    return list(map(Proof(folder, "cpu").outcome, steps))


def ran(folder):
    lines = (folder / "log.txt").read_text().splitlines()
    return [line.removeprefix("ran ") for line in lines if line.startswith("ran ")]


@pytest.fixture(autouse=True)
def unchanging_sources(monkeypatch):
    monkeypatch.setattr(provenance, "source_digest", lambda: "first")


def test_a_second_run_runs_only_what_has_not_passed(tmp_path):
    assert outcomes(tmp_path, [step("a"), step("b", 1), step("c")]) == [PASSED, FAILED, PASSED]
    assert outcomes(tmp_path, [step("a"), step("b"), step("c")]) == [PASSED] * 3
    assert ran(tmp_path) == ["a", "b", "c", "b"]


def test_changed_sources_are_proved_afresh(tmp_path, monkeypatch):
    outcomes(tmp_path, [step("a")])
    monkeypatch.setattr(provenance, "source_digest", lambda: "second")
    assert Proof(tmp_path, "cpu").outcome(step("a")) == NOT_RUN


def test_a_step_that_failed_or_hung_goes_after_those_that_have_not_run(tmp_path):
    hang = Step("hang", ["-c", "import time; time.sleep(600)"], most_seconds=0.2)
    outcomes(tmp_path, [hang, step("bad", 1)])
    outcomes(tmp_path, [step("hang"), step("bad"), step("new")])
    assert ran(tmp_path) == ["bad", "new", "hang", "bad"]


@pytest.fixture
def limits(monkeypatch):
    """The time that each step is given. Every step uses it all."""
    given = {}

    def run_python(arguments, seconds, settings):
        given[Path(settings[JOURNAL]).name] = seconds
        return Exit(None, seconds, "")

    monkeypatch.setattr(proving, "run_python", run_python)
    monkeypatch.setattr(proving, "time", SimpleNamespace(monotonic=lambda: sum(given.values())))
    return given


def test_the_first_540_seconds_reach_every_main_workload_even_if_each_hangs(tmp_path, limits):
    steps = steps_into(tmp_path)
    outcomes(tmp_path, steps, seconds=540)
    small = {name for name, each in WORKLOADS.items() if each.target_ms and not each.large}
    assert set(limits) == {f"first:{name}" for name in {*small, "sd15_unet"}}
    assert all(limits[each.name] >= each.reserved_seconds > 0 for each in steps[:6])
    assert all(each.name.startswith("peers:") for each in steps[6:12])


def test_a_step_that_only_met_the_end_of_a_run_keeps_its_place(tmp_path, limits):
    steps = [step("long", most_seconds=500), step("cut"), step("later")]
    outcomes(tmp_path, steps, seconds=540)
    assert list(limits) == ["long", "cut"]
    limits.clear()
    outcomes(tmp_path, steps, seconds=540)
    assert list(limits) == ["cut"]


TESTS = """
import os, pathlib, pytest

@pytest.mark.parametrize("name", ["passes", "fails", "dies", "unreached"])
def test_it(name):
    with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
        print(name, file=calls)
    if not pathlib.Path(__file__).with_name("mended").exists():
        assert name != "fails"
        if name == "dies":
            os._exit(1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("processes", [0, 1])
def test_tests_resume_one_by_one(tmp_path, processes):
    (tmp_path / "test_some.py").write_text(TESTS)
    arguments = ["-m", "pytest", "-p", "perf.resuming", "--max-worker-restart=0", str(tmp_path)]
    steps = [Step("tests", [*arguments, f"-n{processes}", f"--rootdir={tmp_path}"])]
    assert outcomes(tmp_path, steps) == [FAILED]
    (tmp_path / "mended").touch()
    assert outcomes(tmp_path, steps) == [PASSED]
    calls = (tmp_path / "calls").read_text().split()
    assert calls == ["passes", "fails", "dies", "unreached", "fails", "dies"]


def test_a_hang_costs_only_its_own_step(tmp_path):
    hang = Step("hang", ["-c", "import time; time.sleep(600)"], most_seconds=0.2)
    assert outcomes(tmp_path, [hang, step("b")]) == [OUT_OF_TIME, PASSED]


def test_no_step_starts_once_the_time_is_spent(tmp_path):
    assert outcomes(tmp_path, [step("a")], seconds=1) == [NOT_RUN]


def test_the_command_succeeds_when_the_chosen_steps_have_passed(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "_gpu", lambda: "cpu")
    monkeypatch.setattr(commands, "steps_into", lambda _: [step("good"), step("bad", 1)])
    arguments = ["prove", "--output", str(tmp_path / "new")]
    assert CliRunner().invoke(commands.app, [*arguments, "--only", "g*"]).exit_code == 0
    ended = CliRunner().invoke(commands.app, arguments)
    assert ended.exit_code == 1
    assert "ran bad" in ended.stdout and "| bad  | failed" in ended.stdout


def test_serving_is_timed_in_full_for_fuser_and_its_peer_after_their_other_timings(tmp_path):
    steps = {each.name: each.arguments for each in steps_into(tmp_path)}
    for contender in ("fuser", "reduce_overhead"):
        name = f"serving:{contender}:bert_base"
        assert steps[name][-2:] == ["bert_base", f"--contender={contender}"]
        assert list(steps).index(name) > list(steps).index("peers:bert_base")


def test_the_real_steps_name_tests_that_exist_and_every_workload(tmp_path):
    arguments = {argument for each in steps_into(tmp_path) for argument in each.arguments}
    paths = [argument for argument in arguments if argument.startswith("tests/")]
    assert paths and all((ROOT / path).exists() for path in paths)
    assert arguments >= {*WORKLOADS, *(f"--contender={name}" for name in CONTENDERS)}
