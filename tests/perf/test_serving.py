"""New shapes and loading, with the CPU standing in for a GPU and a tiny workload."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import fuser
from perf import measuring, running, serving
from perf.contenders import CONTENDERS
from perf.processes import Exit
from perf.results import results_rows
from perf.running import Runner
from perf.workloads import WORKLOADS, Workload


def rows(length):
    return (torch.randn(length, 16),)


TINY = Workload(
    lambda: (nn.Sequential(nn.Linear(16, 16), nn.GELU()), rows(128)),
    torch.float32,
    inputs_of_length=rows,
)


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path):
    for name in serving.CACHES:
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def in_this_process(monkeypatch):
    """A child would not know the tiny workload."""

    def run_python(arguments, seconds, settings):
        measuring.main(*arguments[2:])
        return Exit(0, 0, "")

    monkeypatch.setitem(WORKLOADS, "tiny", TINY)
    monkeypatch.setattr(running, "run_python", run_python)


@pytest.mark.slow
def test_a_run_records_every_kind_of_start(in_this_process, tmp_path):
    (taken,) = Runner("cpu", tmp_path / "r.json", 60).run(["tiny"], ["fuser"])
    assert taken.counts
    assert None not in (taken.start_seconds, taken.warm_start_seconds, taken.load_seconds)
    assert len(taken.new_shape_seconds) == len(set(serving.LENGTHS)) - 2
    assert "of 12 compiled" in results_rows([taken])[0]["new shape s"]


@pytest.mark.slow
def test_torch_compile_is_allowed_its_symbolic_sizes(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.freezing", False)  # to have it put back
    fields = serving.new_shape_times(TINY, CONTENDERS["reduce_overhead"].for_any_size, "cpu")
    assert serving._cached_files() and fields["new_shape_compiles"] <= 1


def test_only_calls_from_the_third_on_that_add_to_a_cache_count_as_compiling():
    def compiler(module):
        def call(x):
            folder = Path(os.environ["TRITON_CACHE_DIR"], str(len(x) // 128))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "binary").touch()
            return module(x)

        return call

    # The first two lengths make buckets 1 and 0; 256, 384 and 512 each make another.
    assert serving.new_shape_times(TINY, compiler, "cpu")["new_shape_compiles"] == 3


def test_a_wrong_answer_at_one_length_is_a_failure():
    def compiler(module):
        return lambda x: module(x) * (1.1 if len(x) == 77 else 1)

    with pytest.raises(fuser.FuserError, match="at length 77"):
        serving.new_shape_times(TINY, compiler, "cpu")


def test_a_loaded_build_must_give_the_saved_modules_answer(tmp_path):
    module, inputs = TINY.build("cpu")
    compiled = fuser.compile(module, inputs)
    serving.save_build(compiled, inputs, tmp_path)
    assert "load_seconds" in serving.load_time(tmp_path)
    module[0].bias.data += 1e-3
    compiled.save(tmp_path / "model.fuser")
    with pytest.raises(fuser.FuserError, match="after loading"):
        serving.load_time(tmp_path)
