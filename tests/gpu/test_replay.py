"""A plan's first call launches its kernels one by one, and later calls replay a graph."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuser
from fuser.runtime.graphs import Graph, Recorder
from perf.accuracy import relative_error
from tests.simulator.detection import repeats

pytestmark = pytest.mark.gpu

# Some tens of milliseconds: work queued behind it is still waiting when the host goes on.
DELAY_CYCLES = 50_000_000


@pytest.fixture
def model():
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.LayerNorm(64)
    return nn.Sequential(*layers).to("cuda").requires_grad_(False)


@pytest.fixture
def inputs():
    return list(torch.randn(6, 40, 64, device="cuda"))


# Only a tuned plan may overlap its launches.
@pytest.fixture(params=["off", "quick"])
def fast(request, model, inputs):
    return fuser.compile(model, (inputs[0],), tune=request.param)


def assert_right(results, model, inputs):
    for result, x in zip(results, inputs, strict=True):
        assert relative_error(result, model(x)) < 1e-5


def test_a_later_call_does_not_overwrite_a_result(fast, model, inputs):
    assert_right([fast(x) for x in inputs], model, inputs)


def test_every_call_gives_the_same_bits(fast, inputs):
    first = fast(inputs[0])
    assert all(torch.equal(fast(inputs[0]), first) for _ in range(repeats(50)))


def test_a_later_call_is_one_replay(fast, inputs, monkeypatch):
    fast(inputs[0])
    replays = []
    monkeypatch.setattr(Graph, "__call__", lambda graph: replays.append(graph))
    fast(inputs[0])
    assert len(replays) == 1


def test_a_replay_sees_a_weight_that_changed_just_before_it(fast, model, inputs):
    for x in inputs:
        model[0].weight.data += torch.randn_like(model[0].weight) / 10
        assert_right([fast(x)], model, [x])


def test_a_call_runs_on_the_current_stream(fast, model, inputs):
    fast(inputs[0])
    late = torch.zeros_like(inputs[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        late.copy_(inputs[1])
        result = fast(late)
    torch.cuda.synchronize()
    assert_right([result], model, [inputs[1]])


def test_calls_on_several_streams_take_turns_in_the_arena(fast, model, inputs):
    torch.cuda.synchronize()
    results = []
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(DELAY_CYCLES)
            results.append(fast(x))
    torch.cuda.synchronize()
    assert_right(results, model, inputs)


@pytest.mark.parametrize("called_before", [False, True])
def test_a_call_can_be_captured_in_the_callers_own_graph(fast, model, inputs, called_before):
    static, graph = inputs[0].clone(), torch.cuda.CUDAGraph()
    if called_before:
        fast(static)
    with torch.cuda.graph(graph):
        result = fast(static)
    for x in inputs:
        static.copy_(x)
        graph.replay()
        assert_right([result, fast(x)], model, [x, x])


def test_threads_can_share_a_plan_on_streams_of_their_own(fast, model, inputs):
    def calls(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [fast(x) for _ in range(repeats(25))]

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(inputs)) as threads:
        results = list(threads.map(calls, inputs))
    torch.cuda.synchronize()
    for each, x in zip(results, inputs, strict=True):
        assert_right(each, model, [x] * len(each))


def test_threads_can_record_their_graphs_at_once(model, inputs):
    def second_call(fast, x):
        fast(x)
        return fast(x)

    compiled = [fuser.compile(model, (x,), tune="off") for x in inputs]
    with ThreadPoolExecutor(len(inputs)) as threads:
        assert_right(list(threads.map(second_call, compiled, inputs)), model, inputs)


def test_garbage_that_holds_a_graph_does_not_spoil_a_recording():
    count = torch.zeros(1, device="cuda").add_(0)
    record = Recorder(count.device).record
    old = [record([lambda: count.add_(100)])]

    def litter():
        cycle = [old.pop()]
        cycle.append(cycle)
        del cycle
        return [[] for _ in range(100 * gc.get_threshold()[0])]

    record([litter, lambda: count.add_(1)])()
    assert count.item() == 1
    assert gc.isenabled()


def test_graphs_can_be_recorded_in_and_out_of_inference_mode(model, inputs):
    compiled = [fuser.compile(model, tune="off") for _ in range(2)]
    with torch.inference_mode():
        results = [compiled[0](x) for x in inputs[:2]]
    results += [fast(x) for fast in compiled for x in inputs[:2]]
    assert_right(results, model, inputs[:2] * 3)


def test_the_default_device_may_be_the_gpu(model, inputs):
    with torch.device("cuda"):
        fast = fuser.compile(model, tune="off")
        assert_right([fast(x) for x in inputs], model, inputs)


def test_a_fallback_runs_between_two_graphs(inputs):
    def spectrum(x):
        return torch.fft.rfft(x.tanh()).abs().log1p().sum(-1)

    fast = fuser.compile(spectrum)
    assert_right([fast(x) for x in inputs], spectrum, inputs)
    templates = [group["template"] for group in fast.plan.to_dict()["groups"]]
    assert "fallback" in templates[1:-1]
    assert "fallback" not in (templates[0], templates[-1])


@pytest.mark.parametrize("stray", [10, -1, 1 << 40])
def test_an_index_out_of_range_gives_nan_and_then_an_error(stray):
    table = torch.randn(10, 16, device="cuda")
    good, bad = torch.tensor([[1, 9, 0], [1, stray, 0]], device="cuda")
    fast = fuser.compile(F.embedding, tune="off")
    fast(good, table)
    result = fast(bad, table)
    assert result.isnan().all(-1).tolist() == [False, True, False]
    with pytest.raises(fuser.FuserError, match="out of range"):
        fast(good, table)
    assert torch.equal(fast(good, table), table[good])


def test_arguments_on_mixed_devices_are_refused(model, inputs):
    with pytest.raises(fuser.FuserError, match="mixed devices"):
        fuser.compile(model)(inputs[0].cpu())
