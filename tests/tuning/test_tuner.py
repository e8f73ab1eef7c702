"""The tuner runs its candidates for real, in the interpreter. Only its clock is replaced."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import triton

import fuser
from fuser.codegen.configs import estimate_us, needs_measuring, untuned_config
from fuser.runtime.failures import CaptureError, ResourceError
from fuser.runtime.interpreter import Interpreter
from fuser.tuning.search import EFFORTS
from fuser.tuning.trial import Trial
from fuser.tuning.tuner import Tuner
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


QUICK = EFFORTS["quick"]


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """Kernels this small could gain nothing, so here every candidate counts as promising."""
    monkeypatch.setitem(EFFORTS, "quick", replace(QUICK, least_gain=0))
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


@pytest.mark.slow
def test_off_measures_nothing_and_full_measures_more(planned):
    clocks = {effort: Clock() for effort in EFFORTS}
    for effort, clock in clocks.items():
        tuned(planned, clock, effort, card=effort)
    assert 0 == len(clocks["off"].timed) < len(clocks["quick"].timed) < len(clocks["full"].timed)


def test_equal_kernels_are_tuned_once(planned):
    tuned(
        Planned(two_layers, [torch.randn(24, 24).half() for _ in "xab"]),
        single := Clock(),
        card="a",
    )

    def deeper(x, a, b):
        for _ in range(5):
            x = F.linear(x, a).relu()
        return F.linear(x, b)

    tuned(
        Planned(deeper, [torch.randn(24, 24).half() for _ in "xab"]), repeated := Clock(), card="b"
    )
    assert len(repeated.timed) == len(single.timed) > 0


@pytest.mark.slow
def test_records_are_kept_by_kernel_card_and_triton(planned, monkeypatch):
    first = tuned(planned, Clock())
    assert heights(tuned(planned, again := Clock())) == heights(first) and not again.timed
    tuned(planned, other_card := Clock(), card="another")
    monkeypatch.setattr(triton, "__version__", "99")
    tuned(planned, other_triton := Clock())
    assert other_card.timed and other_triton.timed


def configs(steps):
    return [step.config for step in steps]


def test_tuning_stops_when_its_budget_is_spent_and_goes_on_next_time(planned):
    whole = tuned(planned, unhurried := Clock(), card="unhurried")
    clocks = [Clock(seconds=EFFORTS["quick"].seconds / 2)]
    schedule = tuned(planned, clocks[0])
    assert len(clocks[0].timed) == 2 and schedule.provisional
    assert schedule.steps[1].config == planned.schedule.steps[1].config

    schedule = tuned(planned, rest := Clock())
    assert heights(schedule) == heights(whole) and not schedule.provisional
    timed = [(each.signature, each.config) for each in (*clocks[0].timed, *rest.timed)]
    assert len(set(timed)) == len(timed) >= len(unhurried.timed)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), CaptureError("spoilt")], ids=repr)
def test_a_timing_that_cannot_be_taken_blames_no_kernel_and_is_taken_later(planned, error, caplog):
    class Failing(Clock):
        def __call__(self, candidate, benchmark):
            raise error

    schedule = tuned(planned, Failing())
    assert schedule.provisional and configs(schedule.steps) == configs(planned.schedule.steps)
    assert "dropped" not in caplog.text
    assert heights(tuned(planned, Clock())) != heights(planned.schedule)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")], ids=repr
)
def test_no_memory_for_a_trial_is_an_error_that_says_so(planned, error, monkeypatch):
    def starved(*_):
        raise error

    monkeypatch.setattr(Trial, "_reference", lambda *_, **__: starved())
    with pytest.raises(ResourceError, match="not enough memory to verify matmul"):
        tuned(planned, Clock())


@pytest.mark.parametrize("effort", ["off", "quick"])
def test_a_fault_of_the_machine_is_reported_as_it_is(planned, effort, caplog):
    def lacking(source):
        raise ResourceError("there is no C compiler")

    with pytest.raises(ResourceError, match=r"^there is no C compiler"):
        tuned(planned, Clock(), effort, backend=Faulty(planned.backend, bool, lacking))
    assert not caplog.text


def test_an_interrupt_loses_no_finished_measurement(planned):
    class Interrupted(Clock):
        def __call__(self, candidate, benchmark):
            if candidate.bundle is planned.schedule.steps[1].bundle:
                raise KeyboardInterrupt
            return super().__call__(candidate, benchmark)

    with pytest.raises(KeyboardInterrupt):
        tuned(planned, first := Interrupted())
    tuned(planned, second := Clock())
    again = configs(each for each in second.timed if each.bundle is first.timed[0].bundle)
    assert set(again).isdisjoint(configs(first.timed))


@pytest.mark.slow
def test_a_record_does_not_vouch_for_kernels_that_are_rendered_otherwise(planned, monkeypatch):
    tuned(planned, Clock())
    monkeypatch.setattr("fuser.tuning.tuner._keys", lambda step: ["another release"])
    tuned(planned, clock := Clock())
    assert clock.timed


def test_upcoming_plans_compile_meanwhile_and_a_warm_start_plans_none(planned, monkeypatch):
    later = Planned(F.linear, [torch.randn(48, 48).half()] * 2).schedule
    queues, clock = [], Clock()
    monkeypatch.setattr(planned.backend, "prepare", lambda kernels: queues.append(list(kernels)))
    Tuner(planned.backend, "card", "quick", clock).tuned(planned.schedule, [later])
    assert queues[2][: len(queues[1])] == queues[1] and later.kernels[0] in queues[2]
    Tuner(planned.backend, "card", "quick", clock).tuned(planned.schedule, map(pytest.fail, "x"))


@pytest.mark.parametrize(("slowdown", "has_rivals"), [(1, False), (30, True)])
def test_a_kernel_with_a_small_share_has_rivals_only_if_it_is_slow(planned, slowdown, has_rivals):
    def lopsided(x, a, b):
        for _ in range(40):
            x = F.linear(x, a).relu()
        return F.linear(x, b)

    def clock(candidate, benchmark):
        is_last = candidate.bundle is planned.schedule.steps[-1].bundle
        timed.extend([candidate] * is_last)
        return estimate_us(candidate.bundle, candidate.config, planned.backend.target) * (
            slowdown if is_last else 1
        )

    EFFORTS["quick"], timed = QUICK, []
    planned = Planned(lopsided, [torch.randn(s).half() for s in [(40, 48), (48, 48), (20, 48)]])
    Tuner(planned.backend, "card", "quick", clock).tuned(planned.schedule)
    assert (len(timed) > 1) == has_rivals and timed[0].config == planned.schedule.steps[-1].config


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


def test_a_kernel_past_the_budget_is_verified_and_a_wrong_one_gives_way(planned):
    last = planned.schedule.steps[1]
    backend = Faulty(planned.backend, last.config.__eq__, FAULTS["relative error"])
    schedule = tuned(planned, Clock(seconds=EFFORTS["quick"].seconds), backend=backend)
    assert schedule.provisional and schedule.steps[1].config != last.config


NO_RIVALS = {
    "small": lambda x: x + 1,
    "no input": lambda x: torch.full((8, 8), 2.0).triu(1),
    "indices never in range": lambda x: torch.stack([x, -x])[(x > 9).long() - 7 * (x < 9), 0],
}


@pytest.mark.parametrize("name", NO_RIVALS)
def test_a_kernel_with_one_candidate_is_verified(planned, name):
    planned = Planned(NO_RIVALS[name], [torch.randn(8)])
    backend = Faulty(planned.backend, bool, lambda s: s.replace("tl.store(", "print or tl.store("))
    if name == "indices never in range":  # there NaN is the right answer
        backend.change = lambda source: source.replace('float("nan")', "0.0")
    with pytest.raises(fuser.FuserError, match=r"no config of .* NaNs"):
        tuned(planned, Clock(), backend=backend)
    assert not tuned(planned, Clock()).provisional


def test_ops_that_magnify_rounding_errors_are_not_taken_for_a_wrong_kernel(planned):
    planned = Planned(lambda x: ((x + 1e4) * 1e3).sin(), [torch.randn(64)])
    assert configs(tuned(planned, Clock()).steps) == configs(planned.schedule.steps)


def test_without_tuning_a_config_that_does_not_fit_gives_way(planned):
    backend = Faulty(planned.backend, lambda config: config.block_m == 16, refuse)
    assert 16 not in heights(tuned(planned, Clock(), "off", backend=backend))


def test_a_terminal_is_shown_a_progress_bar(planned, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    tuned(planned, Clock())
    shown = capsys.readouterr()
    assert "Tuning" in shown.err and not shown.out


@pytest.mark.slow
def test_only_a_measured_plan_counts_its_parts_or_leaves_the_tensor_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    planned = Planned(F.linear, [torch.randn(s).half() for s in [(1, 8192), (16, 8192)]])
    (untuned,) = tuned(planned, Clock(), "off").steps
    assert not needs_measuring(untuned.config)
    tuned(planned, clock := Clock())
    assert any(each.config.counted for each in clock.timed)
    assert any(each.config.template == "matvec" for each in clock.timed)
