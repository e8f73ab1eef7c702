"""Recording a graph leaves the rest of the process alone."""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

from fuser.runtime.backend import LibraryCall
from fuser.runtime.failures import CaptureError
from fuser.runtime.graphs import Recorder, Replay

pytestmark = pytest.mark.gpu


@pytest.fixture
def count():
    return torch.zeros(1, device="cuda")


def in_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def spoiler(times):
    """A launch during whose first few captures another thread waits for the whole device."""
    left = [None] * times

    def launch():
        if torch.cuda.is_current_stream_capturing() and left:
            left.pop()
            with suppress(RuntimeError):
                in_another_thread(torch.cuda.synchronize)

    return launch


def test_another_thread_can_draw_random_numbers_meanwhile(count):
    def draw():
        return torch.randn(8, device="cuda").cpu()

    torch.manual_seed(1)
    expected, drawn = [draw(), draw()], []
    torch.manual_seed(1)
    launches = [lambda: count.add_(1), lambda: drawn.append(in_another_thread(draw))]
    Recorder(count.device).record(launches)()
    torch.testing.assert_close([*drawn, draw()], expected)
    assert count.item() == 1


@pytest.mark.parametrize("kind", [LibraryCall, lambda launch: launch], ids=["library", "kernel"])
def test_a_spoilt_capture_costs_a_retry(count, kind):
    Recorder(count.device).record([spoiler(2), kind(lambda: count.add_(1))])()
    assert count.item() == 1
    assert torch.randn(8, device="cuda").isfinite().all()


def test_a_capture_that_is_always_spoilt_says_why(count):
    with pytest.raises(CaptureError, match="cannot be recorded"):
        Recorder(count.device).record([spoiler(100), lambda: count.add_(1)])


def test_calls_go_on_while_captures_fail_and_become_replays_afterwards(count, caplog):
    launched = []
    replay = Replay([spoiler(4), lambda: launched.append(count.add_(1))], Recorder(count.device))
    with caplog.at_level(logging.WARNING, "fuser"):
        replay()
        replay()
    launched.clear()
    replay()
    assert (count.item(), launched, len(caplog.records)) == (3, [], 1)


def test_recording_a_library_call_frees_nothing_of_the_callers(monkeypatch):
    a, b = torch.randn(2, 64, 4096, device="cuda").half()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = a @ b.T  # so the graph uses a cuBLAS workspace from outside its own pool
    with torch.cuda.graph(graph, stream=stream):
        result = a @ b.T
    torch.empty(64 << 20, dtype=torch.uint8, device="cuda")  # it stays in PyTorch's cache
    out = a @ b.T
    before = {segment["address"] for segment in torch.cuda.memory_snapshot()}
    monkeypatch.delattr(torch._C, "_cuda_clearCublasWorkspaces")

    Recorder(a.device).record([LibraryCall(lambda: torch.mm(a, b.T, out=out))])()
    gc.collect()
    assert before <= {segment["address"] for segment in torch.cuda.memory_snapshot()}
    graph.replay()
    torch.testing.assert_close([result, out], [expected] * 2)


def test_a_librarys_temporaries_last_as_long_as_its_graph(count):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def recorded():
        call = LibraryCall(lambda: count.add_(torch.ones(8 << 20, device="cuda")[:1]))
        return Recorder(count.device).record([call])

    recorded()  # its stream, with that stream's workspace, is kept for the next recorder
    before, graph = reserved(), recorded()
    assert reserved() >= before + (32 << 20)
    graph()
    assert count.item() == 1
    del graph
    assert reserved() == before
