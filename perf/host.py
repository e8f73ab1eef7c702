"""What a call costs in Python, beside its copies and its replay. It needs no GPU.

Run it with `python -m perf.host`.
"""

import time
import timeit
from collections.abc import Callable
from unittest import mock

import torch
from rich.console import Console

import fuser
from fuser.runtime.executable import Executable
from fuser.specialise.source import Model
from perf.tables import table_of
from perf.workloads import WORKLOADS, Workload


def least_us(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, timer=time.process_time, number=50, repeat=40)) / 50 * 1e6


def dispatch_us(inputs: tuple[torch.Tensor, ...]) -> float:
    """From the call of the module to its executable, and back, for a model with no state."""
    arguments = tuple(torch.empty_like(x, device="cpu") for x in inputs)
    fast = fuser.compile(lambda *tensors: -tensors[0], tuple(arguments))
    with mock.patch.object(Executable, "__call__", lambda *_: arguments[:1]), torch.no_grad():
        return least_us(lambda: fast(*arguments))


def row(name: str, workload: Workload) -> dict[str, object]:
    module, inputs = workload.build("meta")
    with torch.no_grad():
        _, guards = Model(module).captured((inputs, {}))
    return {
        "workload": name,
        "tensors": len(guards.tensors),
        "dispatch us": f"{dispatch_us(inputs):.1f}",
        "weight check us": f"{least_us(guards.check):.1f}",
        "target call us": f"{workload.target_ms * 1e3:.0f}" if workload.target_ms else "",
    }


if __name__ == "__main__":
    Console().print(table_of(row(*each) for each in WORKLOADS.items()))
