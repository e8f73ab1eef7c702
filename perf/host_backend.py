"""What a call through `torch.compile` costs in Python, beside its copies and its replay.

It needs no GPU. Run it with `python -m perf.host_backend`.
"""

from functools import partial
from typing import Any
from unittest import mock

import torch
from rich.console import Console

from fuser.runtime.executable import Executable
from perf.host import least_us
from perf.tables import table_of
from perf.workloads import WORKLOADS

NAMES = ("tiny_classifier", "bert_base", "resnet50", "mobilebert")


def idle_backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Leaves only Dynamo's own work: its guards, and gathering the graph's inputs."""
    results = [torch.empty(0)] * len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    return lambda *_: results


def idle_run(executable: Executable, _: object) -> list[torch.Tensor]:
    return [torch.empty(node.shape, device="meta") for node in executable.schedule.graph.outputs]


@torch.no_grad()
def row(name: str) -> dict[str, object]:
    module, inputs = WORKLOADS[name].build("cpu")

    torch.compiler.reset()
    backends: list[Any] = [idle_backend, "fuser"]
    calls = [partial(torch.compile(module, backend=backend), *inputs) for backend in backends]
    with mock.patch.object(Executable, "__call__", idle_run):
        for call in calls:
            call()
        # In turns, so that both meet the same load on the machine.
        rounds = [list(map(least_us, calls)) for _ in range(3)]
    dynamo, both = map(min, zip(*rounds, strict=True))
    return {"workload": name, "Dynamo us": f"{dynamo:.0f}", "fuser us": f"{both - dynamo:.0f}"}


if __name__ == "__main__":
    Console().print(table_of(map(row, NAMES)))
