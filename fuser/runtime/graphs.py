"""Records launches as CUDA graphs, without disturbing the rest of the process."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from fuser.collector import collector_paused
from fuser.compat import cuda
from fuser.errors import FuserError
from fuser.runtime.backend import Action, LibraryCall
from fuser.runtime.failures import CaptureError, is_out_of_memory

_ATTEMPTS = 3


class _CaptureStream(NamedTuple):
    """A private stream, and the pool that holds its cuBLAS workspace.

    PyTorch keeps a workspace for each stream until someone clears them all, as `torch.compile`
    does. In a pool that is never released, that memory stays valid for our graphs even then.
    """

    stream: torch.cuda.Stream
    workspace_pool: cuda.Pool


_idle_streams: defaultdict[torch.device, list[_CaptureStream]] = defaultdict(list)


class Recorder:
    """Records graphs that share library workspaces, and so must never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        try:
            self._own = _idle_streams[device].pop()
        except IndexError:
            self._own = _CaptureStream(cuda.new_stream(device), torch.cuda.graph_pool_handle())
        weakref.finalize(self, _idle_streams[device].append, self._own)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, launches: Sequence[Action]) -> "Graph":
        """Any library call among the launches must have run before, on this thread.

        It tries again if the capture fails: another thread spoils one by waiting for the device.
        """
        for _ in range(_ATTEMPTS):
            try:
                return Graph(self._captured(launches), self, launches)
            except (RuntimeError, FuserError) as error:
                if is_out_of_memory(error):
                    raise
                cause = str(error.__context__ or error)
        raise CaptureError(f"the launches cannot be recorded in a CUDA graph: {cause}")

    def _captured(self, launches: Sequence[Action]) -> cuda.Handle:
        allocates = any(isinstance(launch, LibraryCall) for launch in launches)
        if allocates:
            self._allocate_workspace()
        memory = self._in_own_pool() if allocates else nullcontext()
        # Garbage may hold a graph or a module, and freeing those can spoil a capture.
        with collector_paused(), torch.cuda.stream(self._own.stream), memory:
            return cuda.capture(self._own.stream, lambda: _launch_all(launches))

    def _allocate_workspace(self) -> None:
        """Any product does. It waits its turn, as our graphs may be using that workspace."""
        (stream, pool), current = self._own, torch.cuda.current_stream(self.device)
        stream.wait_stream(current)
        with torch.cuda.stream(stream), cuda.allocating_in(pool, self.device):
            x = torch.zeros(16, 16, dtype=torch.float16, device=self.device)
            x[0].addmm(x, x)
        current.wait_stream(stream)

    @contextmanager
    def _in_own_pool(self) -> Iterator[None]:
        with cuda.allocating_in(self._pool, self.device):
            weakref.finalize(self, cuda.release_pool, self._pool, self.device).atexit = False
            yield


class Graph:
    """A recorded graph. It holds only addresses, so it keeps alive the `owners` of that memory."""

    def __init__(self, executable: cuda.Handle, recorder: Recorder, *owners: object) -> None:
        self._executable, self._index = executable, recorder.device.index
        self._owners = recorder, *owners
        weakref.finalize(self, cuda.destroy_graph, executable).atexit = False

    def __call__(self) -> None:
        cuda.launch_graph(self._executable, self._index)


class Replay:
    """Runs launches one by one at first, and as a graph once that has been recorded."""

    def __init__(self, launches: Sequence[Action], recorder: Recorder) -> None:
        self._launches, self._recorder, self._calls = launches, recorder, 0
        self._graph: Graph | None = None

    def __call__(self) -> None:
        in_callers_graph = torch.cuda.is_current_stream_capturing()
        if self._graph is not None and not in_callers_graph:
            self._graph()
            return
        _launch_all(self._launches)
        if not in_callers_graph:
            self._calls += 1
            if self._calls.bit_count() == 1:  # a capture that keeps failing is tried ever less
                self._record()

    def _record(self) -> None:
        try:
            self._graph = self._recorder.record(self._launches)
        except (FuserError, RuntimeError) as error:
            logging.getLogger("fuser").warning("launching kernels one by one for now: %s", error)


def _launch_all(launches: Sequence[Action]) -> None:
    for launch in launches:
        launch()
