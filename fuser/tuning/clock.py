"""Times launches on a GPU as they will run: inside a graph, with their weights out of the cache."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

from fuser.runtime.backend import Action
from fuser.runtime.schedule import Generated


class Benchmark(NamedTuple):
    """A graph that runs a candidate several times, and the bytes of the tensors that it uses."""

    replay: Action
    repetitions: int
    nbytes: int


# Microseconds for one of a candidate's repetitions.
Clock = Callable[[Generated, Benchmark], float]

_REPLAYS = 7
# Between two replays this much passes through the cache, of which the graph's own tensors are part.
_FLUSH_BYTES = 128 << 20
# The flush also keeps the GPU busy while the host queues the replay.
_LEAST_FLUSH_BYTES = 16 << 20


def gpu_clock(candidate: Generated, benchmark: Benchmark) -> float:
    return device_time_us(benchmark.replay, benchmark.nbytes) / benchmark.repetitions


def device_time_us(run: Callable[[], object], nbytes: int = 0) -> float:
    """The median time of a run that itself passes over `nbytes`."""
    size = max(_FLUSH_BYTES - nbytes, _LEAST_FLUSH_BYTES)
    flush = torch.empty(size, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
    for start, end in events:
        flush.zero_()
        start.record()
        run()
        end.record()
    events[-1][1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3
