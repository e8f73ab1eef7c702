"""Compiles kernels in parallel, in worker processes, through the disk cache. It needs no GPU."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import triton

from fuser.codegen.body import Pointer
from fuser.codegen.kernels import Kernel
from fuser.compat.triton_compiler import compiler_settings
from fuser.errors import FuserError
from fuser.runtime.cache import Cache
from fuser.runtime.descriptors import descriptor_type
from fuser.runtime.failures import ResourceError
from fuser.runtime.jobs import Binary, Job
from fuser.targets import Target

_MOST_WORKERS = 32
# Seconds to wait for another process's binary: that process may have been suspended.
_LOCK_TIMEOUT = 120
# How a worker ends when a kernel crashes the compiler. Any other end is the machine's doing.
_CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE
_ELEMENT_TYPES = {
    **{torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"},
    **{torch.float8_e4m3fn: "fp8e4nv", torch.float8_e4m3fnuz: "fp8e4b8"},
    **{torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"},
    **{torch.uint8: "u8", torch.uint16: "u16", torch.uint32: "u32", torch.uint64: "u64"},
    torch.bool: "i8",
    torch.complex64: "i64",  # it is only ever loaded, and taken apart
}


def pointer_type(dtype: torch.dtype) -> str:
    return "*" + _ELEMENT_TYPES[dtype]


def _parameter(pointer: Pointer) -> tuple[str, bool]:
    if pointer.window:
        return descriptor_type(_ELEMENT_TYPES[pointer.dtype], pointer.dtype, pointer.window), False
    return pointer_type(pointer.dtype), pointer.aligned


def job_for(kernel: Kernel, target: Target) -> Job:
    config = kernel.config
    # Kernels spell out their fused multiply-adds: see `passes/fma.py`.
    options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": False}
    if is_amd := target.backend == "hip":
        options.update(
            waves_per_eu=config.waves, matrix_instr_nonkdim=config.mfma, kpack=config.kpack
        )
    else:
        options["enable_reflect_ftz"] = False  # or libdevice flushes denormals
    pointers = [_parameter(pointer) for _, pointer in kernel.pointers]
    machine = target.backend, target.architecture, target.warp_size
    return Job(kernel.name, kernel.source, pointers, machine, options, is_amd and kernel.near)


class _Worker(NamedTuple):
    """A worker process, and the file that has its standard error."""

    process: subprocess.Popen[str]
    log: Path


class Compiler:
    """A pool of compile workers. They start on a cache miss, and end with the `with` block."""

    def __init__(self, target: Target) -> None:
        self.target, self._cache = target, Cache()
        self._futures: dict[str, Future[Binary]] = {}
        self._threads = ThreadPoolExecutor(min(_MOST_WORKERS, len(os.sched_getaffinity(0))))
        self._workers: dict[int, _Worker] = {}
        self._resources = ExitStack()
        self._starting = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self._closed = True
            for worker in self._workers.values():
                worker.process.kill()
        self._threads.shutdown(cancel_futures=True)
        with suppress(BrokenPipeError):
            self._resources.close()
        if self._workers:
            self._cache.trim()

    def submit(self, kernel: Kernel) -> Future[Binary]:
        """Its result raises a `FuserError` if the kernel does not compile, or does not fit."""
        if kernel.key not in self._futures or self._futures[kernel.key].cancelled():
            self._futures[kernel.key] = self._threads.submit(self._binary, kernel)
        return self._futures[kernel.key]

    def cancel_waiting(self) -> None:
        for future in self._futures.values():
            future.cancel()

    def _binary(self, kernel: Kernel) -> Binary:
        job = asdict(job_for(kernel, self.target))
        key = "binary", job, triton.__version__, compiler_settings()
        reply = self._cache.get(key) or self._built(key, job)
        if isinstance(reply, str):
            raise self._failure(kernel, f"does not compile: {reply}")
        binary = Binary(**reply)
        if binary.shared_bytes > self.target.shared_bytes:
            limit = self.target.shared_bytes
            raise self._failure(
                kernel, f"needs {binary.shared_bytes} bytes of shared memory, of {limit}"
            )
        return binary

    def _built(self, key: Any, job: dict[str, Any]) -> Any:
        """Compiles the job, or waits for another process that is compiling it."""
        for seconds_left in reversed(range(_LOCK_TIMEOUT)):
            with self._cache.locked(key, timeout=1) as granted:
                if granted or not seconds_left:
                    if reply := self._cache.get(key):
                        return reply
                    if not isinstance(reply := self._ask(job), str):
                        self._cache.put(key, reply)
                    return reply
            if self._closed:
                break
        return "it was cancelled"

    def _failure(self, kernel: Kernel, what: str) -> FuserError:
        return FuserError(
            f"{kernel.name} ({kernel.config}) for {self.target.name} {what}",
            remedy="This is a fault in fuser or in Triton: please report it, with the model.",
        )

    def _ask(self, job: dict[str, Any]) -> Any:
        """The worker's reply: a binary's fields, or the text of an error."""
        worker, log = self._worker()
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=worker.stdin, flush=True)
        line = worker.stdout.readline()
        if line.endswith("\n"):
            return json.loads(line)
        status, last_words = worker.wait(), log.read_text(errors="replace").strip().split("\n")[-1]
        if -status in _CRASHES:
            return f"the compiler crashed with {signal.Signals(-status).name}: {last_words}"
        killed = "was killed, as happens when the machine runs out of memory"
        raise ResourceError(
            f"a compile worker {killed if status == -signal.SIGKILL else f'failed: {last_words}'}",
            remedy="Check the free memory and disk space. Fewer cores (taskset) need less memory.",
        )

    def _worker(self) -> _Worker:
        """This thread's worker: not forked, which CUDA forbids, and not importing `__main__`."""
        thread = threading.get_ident()
        with self._starting:
            if not self._closed and (
                thread not in self._workers or self._workers[thread].process.poll() is not None
            ):
                folder = self._resources.enter_context(
                    tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                )
                settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
                log = Path(folder, "stderr")
                worker = subprocess.Popen(
                    [sys.executable, "-P", "-m", "fuser.runtime.worker"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._resources.enter_context(log.open("w")),
                    text=True,
                    env=os.environ | settings | {"TRITON_CACHE_DIR": folder, "TMPDIR": folder},
                )
                self._workers[thread] = _Worker(self._resources.enter_context(worker), log)
            return self._workers[thread]
