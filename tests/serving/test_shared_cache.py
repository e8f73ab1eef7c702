"""The functions here that are no tests run in both ranks. Only the tuner's clock is replaced."""

import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fuser
from examples.tensor_parallel import ParallelMlp
from fuser.runtime.cache import Cache
from fuser.runtime.compiler import Compiler
from fuser.tuning.replays import ReplayTuner
from fuser.tuning.search import EFFORTS
from fuser.tuning.tuner import Tuner
from tests.running import Planned
from tests.serving.test_collectives import whole_mlp
from tests.tuning.test_tuner import Clock, heights, tuned, two_layers


def sharing(folder):
    dist.barrier()
    return mock.patch.dict(os.environ, FUSER_CACHE_DIR=str(folder))


class MeetingClock(Clock):
    """Its first measurement ends only once the other rank is at one too."""

    def __call__(self, candidate, repetitions):
        if not self.timed:
            dist.barrier()
        return super().__call__(candidate, repetitions)


def tune_a_shard(folder):
    planned, clock = Planned(ParallelMlp(*whole_mlp()[::2]), [torch.randn(40, 16)]), MeetingClock()
    with sharing(folder):
        schedule = tuned(planned, clock)
    bundles = [step.bundle for step in planned.schedule.generated]
    timed = [(bundles.index(candidate.bundle), candidate.config) for candidate in clock.timed]
    return timed, [step.config for step in schedule.generated]


def test_ranks_tune_different_kernels_at_once_and_each_candidate_only_once(on_each_rank, tmp_path):
    (first, configs), (second, others) = on_each_rank(tune_a_shard, tmp_path)
    assert sorted([first[0][0], second[0][0]]) == [0, 1]
    assert set(first).isdisjoint(second)
    assert configs == others
    assert {path.suffix for path in tmp_path.iterdir()} == {".entry"}


def compile_kernels(folder):
    shapes = [(40, 200), (24, 200), (20, 24)]
    plan = fuser.explain(two_layers, tuple(torch.randn(shape).half() for shape in shapes))
    spy = mock.patch.object(Compiler, "_ask", autospec=True, side_effect=Compiler._ask)
    with sharing(folder), spy as asked:
        return len(plan.build()), asked.call_count


def test_ranks_compile_each_kernel_once(on_each_rank, tmp_path):
    built, compiled = zip(*on_each_rank(compile_kernels, tmp_path), strict=True)
    assert built == (2, 2) and sum(compiled) == 2


def search_replays(folder):
    planned, replays = Planned(two_layers, [torch.randn(24, 24).half()] * 3), []

    def clock(replay):
        time.sleep(0.1)  # so that the other rank arrives meanwhile
        replays.append(replay)
        return 1 / len(replays)

    tuner = ReplayTuner(lambda _: planned.schedule, lambda s: s, lambda _: list, clock, "card")
    with sharing(folder):
        return tuner.best(planned.schedule).overlapped, bool(replays)


def test_one_rank_times_whole_replays_for_both(on_each_rank, tmp_path):
    assert sorted(on_each_rank(search_replays, tmp_path)) == [(True, False), (True, True)]


def key_of(planned, step):
    tuner = Tuner(planned.backend, "card", "quick", Clock())
    return tuner._key(tuner._search(planned.schedule.steps[step]))


@pytest.fixture
def holder(planned):
    """Another process, which has locked the first kernel's record."""
    key = key_of(planned, 0)
    script = (
        "import sys, filelock\n"
        "with filelock.FileLock(sys.argv[1]): print(flush=True), sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, Cache()._path(key).with_suffix(".lock")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process, key


def test_a_holder_that_dies_costs_none_of_the_budget(planned, holder):
    (process, _), clock, hours = holder, Clock(), []
    locked = Cache.locked

    def locked_after_an_hour(cache, key, timeout):
        if timeout:
            hours.append(3600)
            threading.Timer(0.1, process.kill).start()
        return locked(cache, key, timeout)

    clock.now = lambda: sum(hours)
    with mock.patch.object(Cache, "locked", locked_after_an_hour):
        schedule = tuned(planned, clock)
    assert hours and clock.timed[0].bundle is planned.schedule.steps[1].bundle
    assert heights(schedule) == heights(tuned(planned, Clock(), card="alone"))


def test_a_holder_that_hangs_is_neither_waited_for_nor_overwritten(planned, holder):
    (_, key), clock = holder, Clock()
    with mock.patch.dict(EFFORTS, quick=replace(EFFORTS["quick"], seconds=0.1)):
        schedule = tuned(planned, clock)
    assert heights(schedule) == heights(tuned(planned, Clock(), card="alone"))
    assert Cache().get(key) is None


def test_a_spent_budget_does_not_overwrite_what_another_process_has_tuned(planned):
    best = tuned(planned, Clock()).steps[1].config
    record = Cache().get(key_of(planned, 1))
    Cache().trim(0)

    class Overtaken(Clock):
        def __call__(self, candidate, repetitions):
            if not self.timed:
                Cache().put(key_of(planned, 1), record)
            return super().__call__(candidate, repetitions)

    for clock in Overtaken(seconds=EFFORTS["quick"].seconds), Clock():
        assert tuned(planned, clock).steps[1].config == best != planned.schedule.steps[1].config


def test_a_folder_that_cannot_be_written_costs_only_time(planned, tmp_path, monkeypatch):
    expected = heights(tuned(planned, Clock()))
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert heights(tuned(planned, Clock())) == expected
