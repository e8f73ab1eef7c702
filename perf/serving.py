"""The waits that a server meets after its first compile: a new size, and a saved build.

Each raises if an answer is wrong, since a time counts only with a right one.
"""

import copy
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fuser
from perf.accuracy import allowed_error, reference, relative_error
from perf.workloads import Workload, placed

CACHES = ("FUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# Short and long, round and odd. The first two are not timed: they show that the length varies.
LENGTHS = (128, 96, 57, 200, 31, 256, 77, 384, 143, 512, 19, 301, 64, 450)
_UNTIMED = 2
_BUILD, _CALL = "model.fuser", "call.pt"


def new_shape_times(workload: Workload, compiler: Callable, device: str) -> dict[str, Any]:
    """Of the first call at each length. One that adds to a cache on disk has compiled something."""
    assert workload.inputs_of_length
    module, _ = workload.build(device)
    untouched, compiled = copy.deepcopy(module), compiler(module)
    calls = [placed(workload.inputs_of_length(n), device, workload.dtype) for n in LENGTHS]
    seconds, compiles, results = [], [], []
    for inputs in calls:
        cached, start = _cached_files(), time.perf_counter()
        results.append(compiled(*inputs).cpu())
        seconds.append(time.perf_counter() - start)
        compiles.append(bool(_cached_files() - cached))
    for length, inputs, result in zip(LENGTHS, calls, results, strict=True):
        expected, eager_error = reference((copy.deepcopy(untouched), inputs))
        _require_close(result, expected.cpu(), allowed_error(eager_error), f"at length {length}")
    return {"new_shape_seconds": seconds[_UNTIMED:], "new_shape_compiles": sum(compiles[_UNTIMED:])}


def save_build(compiled: "fuser.Compiled", inputs: tuple[Tensor, ...], folder: Path) -> None:
    """With a call's inputs and result, so that `load_time` needs none of the model's code."""
    compiled.save(folder / _BUILD)
    torch.save((inputs, compiled(*inputs).cpu()), folder / _CALL)


def load_time(folder: Path) -> dict[str, Any]:
    """From the file to the first result, which must be the saved module's to the bit."""
    inputs, expected = torch.load(folder / _CALL)
    start = time.perf_counter()
    result = fuser.load(folder / _BUILD)(*inputs).cpu()
    seconds = time.perf_counter() - start
    _require_close(result, expected, 0, "after loading")
    return {"load_seconds": seconds}


def _cached_files() -> set[Path]:
    folders = (Path(os.environ[name]) for name in CACHES)
    return {path for folder in folders for path in folder.rglob("*") if path.is_file()}


def _require_close(result: Tensor, expected: Tensor, allowed: float, when: str) -> None:
    if (error := relative_error(result, expected)) > allowed:
        raise fuser.FuserError(f"the answer {when} has an error of {error:.1e}, over {allowed:g}")
