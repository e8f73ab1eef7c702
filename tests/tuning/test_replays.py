"""Whole plans are replayed for real, in the interpreter, against a clock that counts launches."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fuser.fusion.choices import Choices
from fuser.report.plan import Plan
from fuser.tuning.replays import ReplayTuner
from tests.running import Planned


def encoder(x, up, down, out):
    return F.linear(F.layer_norm(F.linear(F.linear(x, up).relu(), down), (16,)), out)


@pytest.fixture
def planned(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    return Planned(encoder, [torch.randn(16, 16).half() for _ in range(4)])


def best(planned, time_of, race=0, tune=lambda schedule: schedule):
    def bind(schedule):
        (result,) = planned.run(schedule)

        def replay():
            return [result + race * schedule.overlapped]

        replay.schedule = schedule
        return replay

    tuner = ReplayTuner(planned.plan, tune, bind, lambda r: time_of(r.schedule), "card")
    return tuner.best(tune(planned.schedule))


def templates(schedule):
    return [step.config.template for step in schedule.steps]


def test_a_close_call_goes_to_the_faster_plan_and_is_remembered(planned):
    fewest = best(planned, lambda schedule: Plan(schedule).launches)
    assert templates(planned.schedule) == ["matmul"] * 3
    assert templates(fewest) == templates(best(planned, pytest.fail)) == ["chain", "matmul"]


def test_a_fusion_that_loses_is_undone(planned):
    most = best(planned, lambda schedule: 1 / Plan(schedule).launches)
    assert templates(most) == ["matmul", "matmul", "rows", "matmul"]


@pytest.mark.parametrize(("race", "time", "overlaps"), [(0, 1, True), (0, 3, False), (1, 1, False)])
def test_launches_overlap_only_if_replays_are_the_same_and_faster(planned, race, time, overlaps):
    chosen = best(planned, lambda schedule: time if schedule.overlapped else 2, race)
    assert chosen.overlapped == best(planned, pytest.fail).overlapped == overlaps


def fewest_launches(schedule):
    return Plan(schedule).launches


def starved(schedule):
    if schedule.overlapped or schedule.choices.chains:
        raise torch.OutOfMemoryError
    return fewest_launches(schedule)


CUT_SHORT = {
    "the usual plan's budget": {"tune": lambda s: replace(s, provisional=True)},
    "another plan's budget": {"tune": lambda s: replace(s, provisional=s.choices != Choices())},
    "memory": {"time_of": starved},
}


@pytest.mark.parametrize("by", CUT_SHORT)
def test_a_search_that_was_cut_short_is_not_recorded(planned, by):
    guess = best(planned, **{"time_of": fewest_launches} | CUT_SHORT[by])
    assert guess.provisional and templates(guess) == ["matmul"] * 3
    assert templates(best(planned, fewest_launches)) == ["chain", "matmul"]


def test_a_plan_with_a_fallback_is_never_replayed():
    planned = Planned(lambda x: (x @ x + torch.rand(4, 4)) @ x, [torch.randn(4, 4)])
    assert best(planned, pytest.fail) is planned.schedule
