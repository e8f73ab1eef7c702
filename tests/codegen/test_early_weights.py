"""On sm90, a kernel asks for its weights while the launch before it runs."""

import json
import re

import pytest
import torch
from torch import nn

import fuser
from fuser.ir.matching import Element
from fuser.ir.nodes import Weight
from fuser.targets.config import Config
from perf.planning import Exported
from perf.workloads import WORKLOADS
from tests.running import FLOORS, Planned, relative_error

LOOPED = Config("matmul", 16, 32, 32, stages=3)


class Applied(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape, dtype=torch.half) for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.weights)


def around_the_wait(model, *inputs):
    planned = Planned(model, inputs)
    return planned.under(LOOPED).kernels[0].source.rpartition("\ndef ")[2].split("gdc_wait()")


def prefetched(model, x):
    """The first element and the bytes of each request."""
    before, _ = around_the_wait(model, x)
    requests = re.findall(r"prefetch\(w\d_ptr(?: \+ (\d+))?, (\d+),", before)
    return [(int(start or 0), int(nbytes)) for start, nbytes in requests]


def test_only_what_is_read_is_prefetched_in_whole_runs_of_16_bytes():
    x = torch.randn(16, 100, dtype=torch.half)
    assert prefetched(Applied(lambda x, w: x @ w.T, (33, 100)), x) == [(0, 6592)]
    assert prefetched(Applied(lambda x, w: x @ w[7:39].T, (99, 100)), x) == [(696, 6400)]


def test_a_gathered_table_and_a_huge_weight_are_not_prefetched():
    looked_up = Applied(lambda at, table, w: table[at] @ w.T, (500, 96), (32, 96))
    assert prefetched(looked_up, torch.arange(16)) == [(0, 6144)]
    huge = nn.Linear(4096, 4096, bias=False, dtype=torch.half, device="meta")
    plan = fuser.explain(huge, (torch.empty(64, 4096, dtype=torch.half, device="meta"),))
    assert not any("prefetch" in source for source in plan.sources().values())


def test_a_small_tile_loads_its_residual_before_its_loop():
    x, w, skip = (torch.randn(s, dtype=torch.half) for s in [(16, 96), (96, 32), (16, 32)])
    _, after = around_the_wait(lambda x, w, skip: x @ w + skip, x, w, skip)
    assert [part.count("tl.load(") for part in after.split("for step")] == [1, 2]


@pytest.mark.gpu
@pytest.mark.simulator
@pytest.mark.parametrize("rows", [16, 1000])
def test_each_byte_is_asked_for_once_before_the_wait(rows, tmp_path, monkeypatch):
    """With fewer programs than processors, and with more."""
    model = nn.Linear(200, 160, bias=False, dtype=torch.half, device="cuda")
    planned = Planned(model, [x := torch.randn(rows, 200, dtype=torch.half, device="cuda")])
    monkeypatch.setenv("SIMULATOR_LOG", str(tmp_path / "log"))
    (result,) = planned.run(planned.under(LOOPED))
    launches = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert {launch["early_bytes"] for launch in launches} == {model.weight.nbytes}
    assert relative_error(result, x.double() @ model.weight.double().T) < FLOORS[torch.half]


def weights_by_earliness(step):
    """Each weight of its products, and whether it is loaded or prefetched above the wait."""
    (kernel, *_), early = step.kernels, set()
    for before in re.findall(r"def .*\n((?:    .*\n)*?)    gdc_wait", kernel.source):
        early |= set(re.findall(r"(?:load|prefetch)\((w\d+_ptr)", before))
    names = {step.bundle[n].tensors[p.slot]: p.name for n, p in kernel.pointers if p.is_weight}
    for group in step.bundle:
        products = [*group.contractions, *filter(None, [group.addend])]
        for node, _ in group.reads(*(Element.of(each.operands[1]) for each in products)):
            if isinstance(node, Weight):
                yield node, names[node] in early


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert_base", "mobilebert", "resnet50"])
def test_most_weights_of_a_frozen_plan_are_asked_for_early(name):
    schedule = Exported(WORKLOADS[name].build("meta")).plan("sm90", freeze=True).schedule
    weights = dict(pair for step in schedule.generated for pair in weights_by_earliness(step))
    early = sum(node.nbytes for node, is_early in weights.items() if is_early)
    assert early >= 0.8 * sum(node.nbytes for node in weights) > 0
