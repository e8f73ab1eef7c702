import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.report.flow import Result, data_flow, stops
from perf.workloads import NARROW_UNETS, seeded


def flow_of(function, *shapes):
    schedule = fuser.explain(function, [torch.empty(shape) for shape in shapes]).schedule
    return schedule, data_flow(schedule)


def test_a_concatenation_written_in_place_comes_from_all_its_writers():
    def function(x, y, w):
        return torch.cat([x @ w, y.softmax(-1)], 1)

    schedule, flow = flow_of(function, *[(64, 64)] * 3)
    assert schedule.layout.aliases
    (result,) = (vertex for vertex in flow if isinstance(vertex, Result))
    assert list(flow.pred[result]) == list(schedule.steps)


def test_an_unused_input_and_a_result_that_is_only_a_view_are_both_shown():
    schedule, flow = flow_of(lambda x, unused: x[1:], (4,), (4,))
    x, unused = schedule.graph.inputs
    assert [type(reader) for reader in flow.succ[x]] == [Result] and not flow.succ[unused]


@pytest.mark.parametrize(
    ("function", "op", "reason"),
    [
        (lambda x, w: (x @ w).relu() @ w, "aten.matmul", "each tile of a product"),
        (lambda x, w: (x @ w).sort().values, "aten.sort", "it runs in PyTorch"),
        (lambda x, w: F.softmax(x @ w, 0), "aten.softmax", "elements that other tiles compute"),
        (lambda x, w: x.softmax(1) + x @ w, "aten.add", "fused into a later kernel"),
    ],
)
def test_the_first_step_says_why_it_stopped(function, op, reason):
    schedule, flow = flow_of(function, (2048, 2048), (2048, 2048))
    (stop,) = stops(flow, schedule.steps[0])
    assert stop.op == op and reason in stop.reason


def test_readers_that_stay_apart_for_one_reason_are_told_together():
    def function(x, w):
        shared = x @ w
        return shared @ (shared @ w)

    schedule, flow = flow_of(function, (2048, 2048), (2048, 2048))
    (stop,) = stops(flow, schedule.steps[0])
    assert stop.readers == schedule.steps[1:]


@pytest.mark.slow
def test_every_step_of_a_unet_stops_for_a_reason_or_writes_the_result():
    model, inputs = seeded(lambda: NARROW_UNETS["sd15_unet"](16, 16), "meta", torch.float16)
    schedule = fuser.explain(model, inputs).schedule
    flow = data_flow(schedule)
    order = {vertex: number for number, vertex in enumerate(flow)}
    assert all(order[writer] < order[reader] for writer, reader in flow.edges)
    assert [step for step in schedule.steps if not stops(flow, step)] == [schedule.steps[-1]]
