"""What a new length costs BERT-base on the host, with an H100's plans. It needs no GPU.

Run it with `python -m perf.host_sizes`. Kernels are counted, and neither compiled nor launched.
"""

import random
import resource
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch
from rich.console import Console

import fuser
from fuser.api.compiled import prepare as prepare_call
from fuser.codegen.kernels import Kernel
from fuser.runtime.backend import Action, Backend
from fuser.specialise import devices
from fuser.targets import TARGETS
from perf.tables import table_of
from perf.workloads import WORKLOADS, Workload, placed


class Counting(Backend):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), TARGETS["sm90"])
        self.keys: set[str] = set()

    def launch(self, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Action:
        self.keys.add(kernel.key)
        return lambda: None

    def chain(self, launches: Sequence[Action]) -> Action:
        return lambda: None


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def rows(workload: Workload, batches: Iterable[Sequence[int]]) -> Iterator[dict[str, object]]:
    """One for each batch of lengths, which a compiled model meets in turn."""
    assert workload.inputs_of_length
    fast, backend, seen = fuser.compile(workload.build("cpu")[0], tune="off"), Counting(), 0
    with (
        mock.patch.object(devices, "target_of", lambda _: backend.target),
        mock.patch.object(devices, "Gpu", lambda *_: backend),
        mock.patch("torch.cuda.get_device_name", lambda _: "none"),
    ):
        for lengths in batches:
            known, seconds = len(backend.keys), []
            for length in lengths:
                inputs = placed(workload.inputs_of_length(length), "cpu", workload.dtype)
                start = time.process_time()
                prepare_call(fast, (inputs, {}))
                seconds.append(time.process_time() - start)
            yield {
                "lengths": f"{seen + 1} to {(seen := seen + len(lengths))}",
                "median s": f"{statistics.median(seconds):.2f}",
                "worst s": f"{max(seconds):.2f}",
                "new kernels": len(backend.keys) - known,
                "resident MB": resident_bytes() >> 20,
            }


if __name__ == "__main__":
    others = random.Random(0).sample(sorted(set(range(2, 513)) - {128, 96}), 238)
    batches = [128], [96], others[:38], others[38:138], others[138:]
    Console().print(table_of(rows(WORKLOADS["bert_base"], batches)))
