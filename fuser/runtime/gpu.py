"""Launches compiled kernels on a GPU, and replays each chain of them as one graph."""

import base64
import functools
import json
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from fuser.codegen.kernels import Kernel
from fuser.collector import collector_paused
from fuser.errors import FuserError
from fuser.runtime.backend import Action, Backend, LibraryCall
from fuser.runtime.compiler import Compiler, job_for
from fuser.runtime.descriptors import described
from fuser.runtime.jobs import Binary
from fuser.targets import Target

# PyTorch allows a process one capture at a time.
_recording = threading.Lock()


class Gpu(Backend):
    def __init__(self, device: torch.device, target: Target) -> None:
        super().__init__(device, target)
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
        self._loaded[key] = loaded
        return _Launch(kernel, tensors, runner)

    def warm_up(self, call: LibraryCall) -> None:
        """A library makes its handle and its plans at first use, which a capture forbids."""
        if not self.is_capturing():
            call()

    def chain(self, launches: Sequence[Action]) -> Action:
        return _Replay(launches)

    def host_flags(self, count: int) -> torch.Tensor:
        return super().host_flags(count).pin_memory()


@dataclass(frozen=True)
class _Launch:
    kernel: Kernel
    tensors: Sequence[torch.Tensor]
    runner: Callable[..., None]

    def __call__(self) -> None:
        self.runner(*map(described, self.tensors, self.kernel.windows), *self.kernel.numbers)


def compiled_kernel(
    kernel: Kernel, binary: Binary, target: Target, overlapping: bool = False
) -> CompiledKernel:
    """Triton's handle on a binary. It reads its files at once, so they need not stay."""
    # Overlap is an attribute of the launch, so one binary serves with it and without.
    metadata = json.loads(binary.metadata) | ({"launch_pdl": True} if overlapping else {})
    contents = {
        "json": json.dumps(metadata).encode(),
        binary.extension: base64.b64decode(binary.code),
    }
    with tempfile.TemporaryDirectory() as folder:
        files = {f"kernel.{kind}": str(Path(folder, f"kernel.{kind}")) for kind in contents}
        for path, data in zip(files.values(), contents.values(), strict=True):
            Path(path).write_bytes(data)
        return CompiledKernel(job_for(kernel, target).ast_source(), files, kernel.key)


def record_graph(launches: Sequence[Action]) -> torch.cuda.CUDAGraph:
    """Kernels allocate nothing, so this skips `torch.cuda.graph`'s wait and emptied cache.

    Any library call among the launches must have run before, on this thread.
    """
    allocates = any(isinstance(launch, LibraryCall) for launch in launches)
    graph = torch.cuda.CUDAGraph()
    stream = _recording_stream(torch.cuda.current_device())
    memory = _own_workspaces() if allocates else nullcontext()
    # Freeing an old graph or module in the middle of a capture would invalidate the capture.
    with _recording, collector_paused(), memory, torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for launch in launches:
                launch()
        finally:
            graph.capture_end()
    return graph


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Makes a graph take cuBLAS's workspace from its own pool, and share it with no other graph.

    PyTorch keeps one for each stream, and frees it with any graph that was recorded there.
    """
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()  # a capture cannot reclaim the pools of graphs that are gone
    try:
        yield
    except RuntimeError as error:
        raise FuserError(
            f"a library call cannot be recorded in a graph: {error}",
            remedy="Compile with libraries=False to use generated kernels alone.",
        ) from error
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@functools.cache
def _recording_stream(device: int) -> torch.cuda.Stream:
    """Streams come round from a small pool, so a new one each time would soon be a caller's."""
    return torch.cuda.Stream(device)


class _Replay:
    def __init__(self, launches: Sequence[Action]) -> None:
        self._launches = launches
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        in_callers_graph = torch.cuda.is_current_stream_capturing()
        if self._graph is not None and not in_callers_graph:
            self._graph.replay()
            return
        for launch in self._launches:
            launch()
        if not in_callers_graph:
            self._graph = record_graph(self._launches)
