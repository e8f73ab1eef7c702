"""CUDA graph capture through the runtime library, and the private allocator calls that it needs.

`torch.cuda.CUDAGraph` puts the process's default random generator into capture mode, so on
PyTorch 2.11 other threads cannot draw numbers meanwhile, nor any thread after a failed capture.
HIP has the same functions under another prefix.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Handle = ctypes.c_void_p
Pool = tuple[int, int]

_NON_BLOCKING, _RELAXED = 1, 2


class CudaError(RuntimeError):
    """An error status from the CUDA runtime."""


def current_stream_handle(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


@functools.cache
def _function(name: str) -> Any:
    """PyTorch has loaded the runtime with its symbols global."""
    return getattr(ctypes.CDLL(None), ("hip" if torch.version.hip else "cuda") + name)


def _call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        _function("GetLastError")()  # or PyTorch's next launch would report it
        raise CudaError(f"{_function(name).__name__} failed with error {status}")


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that nobody else has: PyTorch hands out its own from a pool of 32."""
    stream = Handle()
    with torch.cuda.device(device):
        _call("StreamCreateWithPriority", ctypes.byref(stream), _NON_BLOCKING, 0)
    assert stream.value
    return torch.cuda.ExternalStream(stream.value, device)


def capture(stream: torch.cuda.Stream, launch: Callable[[], None]) -> Handle:
    """An executable graph of what `launch` puts on the stream."""
    raw, graph, executable = Handle(stream.cuda_stream), Handle(), Handle()
    _call("StreamBeginCapture", raw, _RELAXED)
    try:
        try:
            launch()
        finally:
            _call("StreamEndCapture", raw, ctypes.byref(graph))
        _call("GraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_ulonglong(0))
    finally:
        if graph:
            _call("GraphDestroy", graph)
    return executable


def launch_graph(executable: Handle, device_index: int) -> None:
    """On that device's current stream."""
    _call("GraphLaunch", executable, Handle(current_stream_handle(device_index)))


def destroy_graph(executable: Handle) -> None:
    _call("GraphExecDestroy", executable)


@contextmanager
def allocating_in(pool: Pool, device: torch.device) -> Iterator[None]:
    """The current stream allocates from a private pool, which is held until `release_pool`.

    `torch.cuda.MemPool` would do, but that it aborts the process if it dies during any capture.
    """
    torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)


def release_pool(pool: Pool, device: torch.device) -> None:
    """Undoes one `allocating_in`. PyTorch may reclaim the pool's memory after the last."""
    torch._C._cuda_releasePool(device.index, pool)
