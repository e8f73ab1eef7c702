"""One measurement, in a process of its own.

    python -m perf.measuring WORKLOAD CONTENDER DEVICE whole|warm|load|lengths REPLY.json

It rewrites the reply after each stage, so a crash or a time limit loses only the later stages.
`warm` leaves a saved build beside the reply, for `load`.
"""

import gc
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fuser.report.plan import Plan
from fuser.report.timing import KernelTime, burst_times_ms, kernel_times
from perf.accuracy import reference, relative_error
from perf.contenders import CONTENDERS, Entry
from perf.files import write_json
from perf.provenance import is_simulator
from perf.roofs import measure_roofs
from perf.serving import load_time, new_shape_times
from perf.workloads import WORKLOADS, Case, tf32

# By the third call, every contender has compiled, tuned and recorded its graph.
_CALLS_TO_START = 3


def stages(name: str, contender: str, device: str) -> Iterator[dict[str, Any]]:
    """Fields of a `Measurement`, as they become known. Run it without gradients, with TF32."""
    workload = WORKLOADS[name]
    case = workload.build(device)
    _new_peak(device)
    entry, seconds = _started(name, contender, case)
    yield {"start_seconds": seconds, "start_peak_bytes": _new_peak(device)}

    bursts = burst_times_ms(entry.call, torch.device(device))
    peak = _new_peak(device)
    # The answer is that of a call like the timed ones, and the reference has weights of its own.
    result = entry.call().clone()
    expected, eager_error = reference(workload.build(device))
    yield {
        "ms": statistics.median(bursts),
        "bursts_ms": bursts,
        "peak_bytes": peak,
        "error": relative_error(result, expected),
        "eager_error": eager_error,
        "fp16_error": _error_against_fp16(result, case) if contender == "fuser_fp8" else None,
    }
    if plan := entry.plan:
        yield {
            "planned_launches": plan.launches,
            "flops": plan.flops,
            "moved_bytes": plan.moved_bytes,
        }
    if device == "cuda" and not is_simulator(torch.cuda.get_device_name()):
        # After the call is timed, since launches stay slower once the profiler has been attached.
        yield launch_fields(kernel_times(entry.call), plan)
        if plan:
            yield measure_roofs(device, workload.dtype)


def later_stages(
    name: str, contender: str, device: str, extent: str, folder: Path
) -> Iterator[dict[str, Any]]:
    """What is timed in a new process, with the caches that `stages` filled."""
    match extent, CONTENDERS[contender].for_any_size:
        case "warm", _:
            entry, seconds = _started(name, contender, WORKLOADS[name].build(device))
            yield {"warm_start_seconds": seconds}
            if entry.save:
                entry.save(folder)
        case "load", _:
            yield load_time(folder)
        case "lengths", compiler if compiler:
            yield new_shape_times(WORKLOADS[name], compiler, device)


def _started(name: str, contender: str, case: Case) -> tuple[Entry, float]:
    start = time.perf_counter()
    entry = CONTENDERS[contender].enter(WORKLOADS[name], case)
    for _ in range(_CALLS_TO_START):
        entry.call().cpu()
    return entry, time.perf_counter() - start


def _error_against_fp16(result: torch.Tensor, case: Case) -> float:
    module, inputs = case
    return relative_error(result, module(*inputs))


def launch_fields(kernels: list[KernelTime], plan: Plan | None) -> dict[str, Any]:
    return {
        "kernels": [asdict(kernel) for kernel in kernels],
        "launches": sum(kernel.launches for kernel in kernels),
        "generated_launches": generated_launches(kernels, plan) if plan else None,
    }


def generated_launches(kernels: Iterable[KernelTime], plan: Plan) -> int:
    """How many of the profiler's launches are of the plan's kernels. The rest are copies."""
    names = {kernel.name for kernel in plan.schedule.kernels}
    return sum(kernel.launches for kernel in kernels if kernel.name in names)


def _new_peak(device: str) -> int | None:
    """Returns the peak that it ends. Reserved memory is counted, as it takes in graphs' pools."""
    if device != "cuda":
        return None
    peak = torch.cuda.max_memory_reserved()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def main(name: str, contender: str, device: str, extent: str, reply: str) -> None:
    fields: dict[str, Any] = {}
    if extent == "whole":
        chosen = stages(name, contender, device)
    else:
        chosen = later_stages(name, contender, device, extent, Path(reply).parent)
    with torch.no_grad(), tf32(True):
        for stage in chosen:
            fields |= stage
            write_json(Path(reply), fields)


if __name__ == "__main__":
    main(*sys.argv[1:])
