"""The simulator's CUDA runtime: what it reports as a fault, and its rules for graphs."""

import json
import signal
import subprocess
import sys

import pytest
import torch

from tests.simulator import faulty_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.simulator]


@pytest.mark.parametrize("fault", faulty_kernels.FAULTS)
def test_a_fault_ends_the_process_and_is_named(fault):
    done = subprocess.run(
        [sys.executable, faulty_kernels.__file__, fault], capture_output=True, text=True
    )
    assert done.returncode == -signal.SIGABRT and fault in done.stderr, done.stderr


def test_fresh_memory_reads_as_nan():
    with torch.cuda.stream(torch.cuda.Stream(priority=-3)):  # the allocator has nothing for it yet
        assert torch.empty(1000, device="cuda").isnan().all()


def test_a_launch_is_logged_with_its_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATOR_LOG", str(tmp_path / "log"))
    faulty_kernels.store_at[(3,)](torch.empty(1024, device="cuda"), 0)
    launch = json.loads((tmp_path / "log").read_text())
    assert (launch["kernel"], launch["programs"]) == ("store_at", 3)
    assert launch["bytes"] == 32 * launch["sectors"] == 3 * 4096


def test_a_capture_runs_nothing_until_it_is_replayed():
    x, graph = torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    faulty_kernels.store_at[(1,)](torch.empty_like(x), 0)
    with torch.cuda.graph(graph):
        faulty_kernels.store_at[(1,)](x, 0)
        x += 1
        total = x.sum()
    assert not x.any()
    graph.replay()
    assert total == 2048


def test_a_capture_forbids_waiting():
    """In a process of its own, as a failed capture leaves PyTorch's generator unusable."""
    code = (
        "import torch; x = torch.zeros(1).cuda()\n"
        "with torch.cuda.graph(torch.cuda.CUDAGraph()): x.item()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and "not permitted when stream is capturing" in done.stderr


def test_tensors_on_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
