"""The tuner runs its candidates for real, in the interpreter. Only its clock is replaced."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import triton

import fuser
from fuser.codegen.configs import needs_measuring, untuned_config
from fuser.runtime.interpreter import Interpreter
from fuser.tuning.tuner import EFFORTS, Tuner
from tests.running import Planned, relative_error


def two_layers(x, a, b):
    return F.linear(F.linear(x, a).relu(), b)


class Clock:
    """The tallest tile is the fastest, and every measurement takes `seconds`."""

    def __init__(self, seconds=0):
        self.timed, self.seconds = [], seconds

    def __call__(self, candidate, repetitions):
        self.timed.append(candidate)
        return 1 / candidate.config.block_m

    def now(self):
        return self.seconds * len(self.timed)


class Faulty(Interpreter):
    """Changes the source of the kernels whose config is `afflicted`."""

    def __init__(self, backend, afflicted, change):
        super().__init__(backend.device, backend.target)
        self.afflicted, self.change = afflicted, change

    def launch(self, kernel, tensors):
        if self.afflicted(kernel.config):
            kernel = replace(kernel, source=self.change(kernel.source))
        return super().launch(kernel, tensors)


@pytest.fixture
def planned(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    return Planned(two_layers, [torch.randn(s).half() for s in [(40, 200), (24, 200), (20, 24)]])


def tuned(planned, clock, effort="quick", card="card", backend=None):
    tuner = Tuner(backend or planned.backend, card, effort, clock, clock.now)
    return tuner.tuned(planned.schedule)


def heights(schedule):
    return [step.config.block_m for step in schedule.steps]


def test_the_fastest_candidate_wins_and_is_right(planned):
    clock, before = Clock(), [x.clone() for x in planned.inputs]
    schedule = tuned(planned, clock)
    tried = [
        {c.config.block_m for c in clock.timed if c.bundle is s.bundle} for s in schedule.steps
    ]
    assert heights(schedule) == list(map(max, tried)) != heights(planned.schedule)
    assert len(clock.timed) <= 2 * EFFORTS["quick"].for_products
    assert all(map(torch.equal, before, planned.inputs))
    assert relative_error(*planned.run(schedule), two_layers(*(x.double() for x in before))) < 2e-3


def test_the_cost_models_first_choice_is_timed_first(planned):
    tuned(planned, clock := Clock())
    first = clock.timed[0]
    assert first.config == untuned_config(first.bundle, planned.backend.target)
    assert first.bundle is planned.schedule.steps[0].bundle  # the longer of the two kernels


def test_off_measures_nothing_and_full_measures_more(planned):
    clocks = {effort: Clock() for effort in EFFORTS}
    for effort, clock in clocks.items():
        tuned(planned, clock, effort, card=effort)
    assert 0 == len(clocks["off"].timed) < len(clocks["quick"].timed) < len(clocks["full"].timed)


def test_equal_kernels_are_tuned_once(planned):
    tuned(Planned(two_layers, [torch.randn(24, 24).half()] * 3), single := Clock(), card="a")

    def deeper(x, a, b):
        for _ in range(5):
            x = F.linear(x, a).relu()
        return F.linear(x, b)

    tuned(Planned(deeper, [torch.randn(24, 24).half()] * 3), repeated := Clock(), card="b")
    assert len(repeated.timed) == len(single.timed) > 0


def test_records_are_kept_by_kernel_card_and_triton(planned, monkeypatch):
    first = tuned(planned, Clock())
    assert heights(tuned(planned, again := Clock())) == heights(first) and not again.timed
    tuned(planned, other_card := Clock(), card="another")
    monkeypatch.setattr(triton, "__version__", "99")
    tuned(planned, other_triton := Clock())
    assert other_card.timed and other_triton.timed


def test_tuning_stops_when_its_budget_is_spent(planned):
    clock = Clock(seconds=EFFORTS["quick"].seconds / 2)
    schedule = tuned(planned, clock)
    assert len(clock.timed) == 2
    assert schedule.steps[1].config == planned.schedule.steps[1].config


def test_an_interrupt_loses_no_finished_kernel(planned):
    class Interrupted(Clock):
        def __call__(self, candidate, repetitions):
            if candidate.bundle is planned.schedule.steps[1].bundle:
                raise KeyboardInterrupt
            return super().__call__(candidate, repetitions)

    with pytest.raises(KeyboardInterrupt):
        tuned(planned, Interrupted())
    tuned(planned, clock := Clock())
    assert {candidate.bundle for candidate in clock.timed} == {planned.schedule.steps[1].bundle}


def refuse(source):
    raise fuser.FuserError("it does not fit")


FAULTS = {
    "relative error": lambda source: source.replace("tl.dot(a,", "tl.dot(a + a,"),
    "NaNs": lambda source: source.replace("tl.store(", "print or tl.store("),
    "does not fit": refuse,
    "division by zero": lambda source: source.replace("    pid = ", "    pid = 1 / 0 + "),
    "changes from run to run": lambda source: (
        source.replace("    acc = tl.zeros(", "    acc = 1e-4 * next(runs) + tl.zeros(")
        + "\nruns = __import__('itertools').count()"
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_candidate_is_dropped_and_reported(planned, fault, caplog):
    backend = Faulty(planned.backend, lambda config: config.block_m == 64, FAULTS[fault])
    assert heights(tuned(planned, Clock(), backend=backend)) == [32, 32]
    assert fault in caplog.text


def test_it_is_an_error_if_no_candidate_is_right(planned):
    backend = Faulty(planned.backend, lambda config: True, FAULTS["relative error"])
    with pytest.raises(fuser.FuserError, match="no config of matmul_linear"):
        tuned(planned, Clock(), backend=backend)


def test_without_tuning_a_config_that_does_not_fit_gives_way(planned):
    backend = Faulty(planned.backend, lambda config: config.block_m == 16, refuse)
    assert 16 not in heights(tuned(planned, Clock(), "off", backend=backend))


def test_a_terminal_is_shown_a_progress_bar(planned, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    tuned(planned, Clock())
    shown = capsys.readouterr()
    assert "Tuning" in shown.err and not shown.out


def test_only_a_measured_plan_counts_its_parts_or_leaves_the_tensor_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    planned = Planned(F.linear, [torch.randn(s).half() for s in [(1, 8192), (16, 8192)]])
    (untuned,) = tuned(planned, Clock(), "off").steps
    assert not needs_measuring(untuned.config)
    tuned(planned, clock := Clock())
    assert any(each.config.counted for each in clock.timed)
    assert any(each.config.template == "matvec" for each in clock.timed)
