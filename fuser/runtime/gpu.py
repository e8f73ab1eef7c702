"""Launches compiled kernels on a GPU, and replays each chain of them as one graph."""

import base64
import functools
import json
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from fuser.codegen.kernels import Kernel
from fuser.compat.triton_compiler import kernel_from_binary
from fuser.errors import FuserError
from fuser.runtime.backend import Action, Backend, Chainer, LibraryCall
from fuser.runtime.compiler import Compiler, job_for
from fuser.runtime.descriptors import described
from fuser.runtime.failures import ResourceError
from fuser.runtime.graphs import Recorder, Replay
from fuser.runtime.jobs import Binary
from fuser.targets import Target


class Gpu(Backend):
    """The backend for CUDA and ROCm devices."""

    def __init__(self, device: torch.device, target: Target) -> None:
        super().__init__(torch.empty(0, device=device).device, target)  # with its index
        self._binaries: dict[str, Binary] = {}
        self._loaded: dict[tuple[str, bool], CompiledKernel] = {}

    @contextmanager
    def building(self) -> Iterator[None]:
        with self.selected(), Compiler(self.target) as self._compiler:
            yield

    def prepare(self, kernels: Iterable[Kernel]) -> None:
        self._compiler.cancel_waiting()
        for kernel in kernels:
            if kernel.key not in self._binaries:
                self._compiler.submit(kernel)

    def load(self, kernels: Iterable[Kernel]) -> None:
        self.prepare(kernels := list(kernels))
        super().load(kernels)

    def selected(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def launch(self, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Action:
        if kernel.key not in self._binaries:
            self._binaries[kernel.key] = self._compiler.submit(kernel).result()
        return self._launch(kernel, tensors, overlapping=False)

    def overlapping(self, launch: Action) -> Action:
        assert isinstance(launch, _Launch)
        return self._launch(launch.kernel, launch.tensors, overlapping=self.target.can_overlap)

    def _launch(self, kernel: Kernel, tensors: Sequence[torch.Tensor], overlapping: bool) -> Action:
        key = kernel.key, overlapping
        loaded = self._loaded.get(key) or compiled_kernel(
            kernel, self._binaries[kernel.key], self.target, overlapping
        )
        try:
            runner = loaded[kernel.programs, 1, 1]
        except OutOfResources as error:
            raise FuserError(f"{kernel.name} ({kernel.config}) does not fit: {error}") from None
        except (OSError, subprocess.CalledProcessError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "C compiler" not in str(error):
                raise
            raise ResourceError(
                f"Triton cannot build its kernel launcher with the C compiler: {error}",
                remedy="Install gcc or clang, and Python's headers (python3-dev), or set CC.",
            ) from error
        self._loaded[key] = loaded
        return _Launch(kernel, tensors, runner)

    def warm_up(self, call: LibraryCall) -> None:
        """A library makes its handle and its plans at first use, which a capture forbids."""
        if not self.is_capturing():
            call()

    def chain(self, launches: Sequence[Action]) -> Action:
        return Replay(launches, self._recorder)

    def recorder(self) -> Chainer:
        return Recorder(self.device).record

    @functools.cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self.device)

    def host_flags(self, count: int) -> torch.Tensor:
        return super().host_flags(count).pin_memory()


@dataclass(frozen=True)
class _Launch:
    """A loaded kernel with its arguments."""

    kernel: Kernel
    tensors: Sequence[torch.Tensor]
    runner: Callable[..., None]

    def __call__(self) -> None:
        self.runner(*map(described, self.tensors, self.kernel.windows), *self.kernel.numbers)


def compiled_kernel(
    kernel: Kernel, binary: Binary, target: Target, overlapping: bool = False
) -> CompiledKernel:
    """Overlap is an attribute of the launch, so one binary serves with it and without."""
    metadata = json.loads(binary.metadata) | ({"launch_pdl": True} if overlapping else {})
    source, code = job_for(kernel, target).ast_source(), base64.b64decode(binary.code)
    return kernel_from_binary(source, metadata, binary.extension, code, kernel.key)
