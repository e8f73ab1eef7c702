"""The cost model against the probes. These are stored times: nothing is timed here."""

from dataclasses import replace

import pytest
import torch

from fuser.targets import TARGETS
from fuser.targets.costs import Costs
from perf import fitting
from perf.probes import ProbeKernel, append_probe, load_probes, timed_probes
from tests.perf.command import perf

SM90 = TARGETS["sm90"]


@pytest.fixture(scope="module")
def probes():
    return [probe for probe in load_probes() if probe.target == "sm90"]


def test_probes_are_read_back_as_they_were_added(probes, tmp_path):
    for probe in probes:
        append_probe(tmp_path / "probes.jsonl", probe)
    assert load_probes(tmp_path / "probes.jsonl") == probes


def test_a_target_without_probes_is_refused():
    ended = perf("fit", "gfx950")
    assert ended.exit_code == 2 and "has no probes for gfx950" in ended.stderr


@pytest.mark.slow
def test_the_stored_constants_are_the_fit_to_the_stored_probes(probes):
    """After a change to the model, run `python -m perf fit --save`."""
    assert vars(fitting.fit(probes, SM90)) == pytest.approx(vars(SM90.costs), rel=0.1)
    assert all(0.7 < probe.estimate_us(SM90) / probe.us < 1.4 for probe in probes)


@pytest.mark.slow
def test_a_fit_finds_the_constants_that_made_the_times(probes):
    made_up = replace(SM90, costs=Costs(launch_us=1, cache_speedup=1.5, softmax_ops=30))
    exact = [replace(probe, us=probe.estimate_us(made_up)) for probe in probes]
    assert vars(fitting.fit(exact, SM90)) == pytest.approx(vars(made_up.costs), rel=0.15)


@pytest.mark.gpu
def test_a_card_gives_a_probe_for_each_config():
    kernel = ProbeKernel("pointwise", (1 << 16,), "float32", ())
    taken = list(timed_probes([kernel, kernel], torch.device("cuda", 0)))
    configs = [probe.kernels[0].configs for probe in taken]
    assert len(set(configs)) == len(configs) > 1
    assert all(probe.estimate_us(SM90) > 0 and probe.of == "fuser" for probe in taken)
