"""Plans share an arena and derived weights, and old ones go."""

import gc
import weakref

import pytest
import torch
from torch import nn

import fuser
from fuser.api.compiled import prepare as prepare_call
from fuser.runtime.interpreter import Interpreter
from fuser.runtime.schedule import Schedule
from fuser.specialise import cache, table
from tests.api.models import assert_agrees, network


def plans(fast):
    return list(fast._caller.cache._entries.values())


def arenas(fast):
    placements = filter(None, (bound.executable._placement for bound in plans(fast)))
    return {placement._arena for placement in placements}


def test_plans_take_turns_in_one_arena_which_grows_and_shrinks(monkeypatch, device):
    monkeypatch.setattr(cache, "MOST_BOUND", 3)
    model = network().to(device)
    fast = fuser.compile(model, tune="off")
    for rows in (4, 40, 4, 4000, 40, 4, 4000):
        assert_agrees(fast, model, torch.randn(rows, 8, device=device))
        (arena,) = arenas(fast)
    largest = arena.nbytes
    assert largest <= 1.5 * fast.plan.to_dict()["arena_bytes"]
    for rows in (5, 6, 7, 8, 7):
        assert_agrees(fast, model, torch.randn(rows, 8, device=device))
    assert arenas(fast).pop().nbytes < largest / 10


def test_many_lengths_leave_no_more_behind_than_a_few(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BOUND", 4)
    monkeypatch.setattr(table, "MOST_RESIZED", 4)
    fast = fuser.compile(network())

    def left_after(lengths):
        for rows in lengths:
            prepare_call(fast, ((torch.empty(rows, 8),), {}))
        gc.collect()
        kinds = list(map(type, gc.get_objects()))
        return kinds.count(Schedule), kinds.count(torch.Tensor)

    assert left_after(range(2, 42)) == left_after(range(42, 72))


def test_sizes_that_come_round_again_are_kept_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BOUND", 3)
    monkeypatch.setattr(table, "MOST_RESIZED", 2)
    monkeypatch.setattr(table, "MOST_RECURRING", 10)
    fast = fuser.compile(torch.neg)

    def executables(sizes):
        return [fast._caller.cache.prepare(((torch.empty(n),), {}), None).executable for n in sizes]

    rounds = [executables(range(2, 12)) for _ in range(4)]
    assert rounds[0] != rounds[1] and rounds[2] == rounds[3]
    for _ in range(2):
        executables(range(20, 40))
    assert len(plans(fast)) == 3 + 10


def test_frozen_plans_share_what_freezing_derived_until_a_refresh():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)).eval()
    fast = fuser.compile(model, freeze=True)
    inputs = [torch.randn(2, 16, side, side) for side in (5, 6, 7)]
    for change in (0, 1):
        model[0].weight.data += change
        fast.refresh()
        for x in inputs:
            assert_agrees(fast, model, x)
        held = [{t.data_ptr() for t in b.executable._persistent.values()} for b in plans(fast)]
        assert fast.plan.schedule.derived and held == held[:1] * 3


def test_a_trace_for_many_sizes_reads_new_weights_and_holds_no_old_ones(captures):
    model = network()
    fast = fuser.compile(model)
    for rows in (3, 4):
        fast(argument := torch.randn(rows, 8))
    old = [weakref.ref(t.untyped_storage()) for t in (model[3].weight, argument)]
    model.load_state_dict(network().state_dict(), assign=True)
    del argument
    assert_agrees(fast, model, torch.randn(5, 8))
    gc.collect()
    assert [each() for each in old] == [None, None] and len(captures) == 2


def test_a_call_in_a_callers_graph_has_an_arena_of_its_own_and_its_plan_is_kept(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BOUND", 1)
    model, x = network(), torch.randn(4, 8)
    fast = fuser.compile(model, (x,))
    (shared,), executable = arenas(fast), weakref.ref(plans(fast)[0].executable)
    shared.zero_()
    with monkeypatch.context() as patch:
        patch.setattr(Interpreter, "is_capturing", lambda _: True)
        assert_agrees(fast, model, x)
        with pytest.raises(fuser.FuserError, match="before the capture"):
            fast(torch.randn(5, 8))
    assert not shared.any()
    fast(torch.randn(5, 8))
    gc.collect()
    assert executable() is not None


@pytest.mark.gpu
def test_callers_graphs_outlive_the_arena_and_can_replay_at_once(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BOUND", 3)
    model = network().cuda().requires_grad_(False)
    fast = fuser.compile(model, tune="off")
    inputs = [torch.randn(rows, 8, device="cuda") for rows in (4, 64, 900)]
    graphs, results = [torch.cuda.CUDAGraph() for _ in inputs], []
    for x in inputs:
        fast(x)
    for graph, x in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            results.append(fast(x))
    for rows in range(5000, 5005):
        fast(torch.randn(rows, 8, device="cuda"))
    inputs = [x.normal_() for x in inputs]
    torch.cuda.synchronize()
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    torch.testing.assert_close(results, list(map(model, inputs)), rtol=1e-4, atol=1e-4)
