"""The CPU backend: it runs generated kernels in Triton's interpreter."""

import os
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from triton import JITFunction

from fuser.codegen.body import Window
from fuser.codegen.kernels import Kernel
from fuser.codegen.sizes import Number
from fuser.compat import triton
from fuser.ir.scalar import OPS
from fuser.runtime.backend import Action, Backend
from fuser.runtime.compiler import pointer_type
from fuser.runtime.jobs import load_function
from fuser.runtime.sanitiser import MemorySanitiser, poison
from fuser.targets import Target

_LIBDEVICE = {op: op for op in OPS} | {"nearbyint": "round", "fmod": "rem"}
# What the interpreter lacks. Launches run one after another, so there is nothing to wait for.
_INTRINSICS = {
    "libdevice": SimpleNamespace(
        **{name: triton.elementwise(OPS[op].function) for name, op in _LIBDEVICE.items()}
    ),
    "fast_exp2": triton.tl.exp2,
    "prefetch": lambda *_: None,
    "gdc_wait": lambda: None,
    "gdc_launch_dependents": lambda: None,
}
_loaded = lru_cache(maxsize=256)(load_function)


class Interpreter(Backend):
    """The backend for CPU tensors.

    With `FUSER_CHECK_MEMORY=1`, it checks every access and poisons memory between its uses.
    """

    def __init__(self, device: torch.device, target: Target) -> None:
        super().__init__(device, target)
        self._checks_memory = os.environ.get("FUSER_CHECK_MEMORY") == "1"

    def launch(self, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Action:
        function = _loaded(kernel.name, kernel.source)
        run = partial(interpret, function, kernel.programs, tensors, kernel.windows, kernel.numbers)
        return (lambda: run(MemorySanitiser(kernel, tensors))) if self._checks_memory else run

    def recycling(self, memories: Iterable[torch.Tensor]) -> list[Action]:
        return [partial(poison, memory) for memory in memories] if self._checks_memory else []

    def chain(self, launches: Sequence[Action]) -> Action:
        def run() -> None:
            for launch in launches:
                launch()

        return run


def interpret(
    function: JITFunction,
    programs: int,
    tensors: Sequence[torch.Tensor],
    windows: Sequence[Window | None],
    numbers: Sequence[Number] = (),
    sanitiser: MemorySanitiser | None = None,
) -> None:
    """Runs one launch of a generated kernel."""
    waiting = {"gdc_wait": sanitiser.wait} if sanitiser else {}
    run = triton.interpreted(function, _INTRINSICS | waiting)
    addresses = sanitiser.addresses if sanitiser else map(torch.Tensor.data_ptr, tensors)
    pointers = list(map(_argument, addresses, (tensor.dtype for tensor in tensors), windows))
    kinds = (parameter.annotation_type for parameter in function.params[len(pointers) :])
    scalars = list(map(triton.scalar, numbers, kinds))
    with (
        triton.launching(programs, sanitiser.resolved if sanitiser else None) as select,
        # As on a GPU, NaN is only a value.
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        np.errstate(all="ignore"),
    ):
        for program in range(programs):
            select(program)
            if sanitiser:
                sanitiser.start_program()
            run(*pointers, *scalars)


def _argument(address: int, dtype: torch.dtype, window: Window | None) -> Any:
    if window is None:
        return triton.scalar(address, pointer_type(dtype))
    base = triton.scalar(address + window.start * dtype.itemsize, pointer_type(dtype))
    return triton.descriptor(base, window.shape, window.strides, window.block)
