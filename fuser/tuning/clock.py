"""Times launches on a GPU as they will run: inside a graph, with nothing left in the cache."""

import statistics
from collections.abc import Callable, Sequence

import torch

from fuser.runtime.backend import Action
from fuser.runtime.gpu import record_graph
from fuser.runtime.schedule import Generated

# Microseconds for one of a candidate's repetitions.
Clock = Callable[[Generated, Sequence[Sequence[Action]]], float]

_REPLAYS = 7
# As much as the largest last cache, AMD's Infinity Cache.
_FLUSH_BYTES = 256 << 20


def gpu_clock(candidate: Generated, repetitions: Sequence[Sequence[Action]]) -> float:
    graph = record_graph([launch for launches in repetitions for launch in launches])
    return device_time_us(graph.replay) / len(repetitions)


def device_time_us(run: Callable[[], object]) -> float:
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
    for start, end in events:
        flush.zero_()  # it also keeps the GPU busy while the host queues the run
        start.record()
        run()
        end.record()
    events[-1][1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3
