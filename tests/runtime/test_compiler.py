import base64
import subprocess
from dataclasses import replace

import pytest
import torch

import fuser
from fuser.runtime.cache import Cache
from fuser.runtime.compiler import Compiler
from fuser.runtime.failures import ResourceError
from fuser.runtime.gpu import compiled_kernel
from fuser.targets import TARGETS

SM90 = TARGETS["sm90"]


@pytest.fixture
def kernel():
    x = torch.empty(64, 64, dtype=torch.float16, device="meta")
    return fuser.explain(torch.matmul, (x, x)).schedule.kernels[0]


@pytest.fixture
def workers(monkeypatch, tmp_path):
    """Every worker that is started, over an empty cache."""
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    started, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    return started


def built(kernel, target=SM90):
    with Compiler(target) as compiler:
        return compiler.submit(kernel).result()


def test_the_cache_spares_a_second_build_until_it_is_damaged(kernel, workers):
    first = built(kernel)
    assert base64.b64decode(first.code).startswith(b"\x7fELF") and first.tensor_cores
    assert (built(kernel), len(workers)) == (first, 1)
    (entry,) = Cache().entries()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert (built(kernel).registers, len(workers)) == (first.registers, 2)
    assert all(worker.poll() is not None for worker in workers)


@pytest.mark.slow
def test_the_key_holds_the_options_the_alignment_and_the_target(kernel, workers):
    unaligned = tuple((n, replace(p, aligned=False)) for n, p in kernel.pointers)
    variants = [
        kernel,
        replace(kernel, config=replace(kernel.config, warps=1)),
        replace(kernel, pointers=unaligned),
    ]
    with Compiler(SM90) as compiler:
        codes = {compiler.submit(each).result().code for each in variants}
    codes.add(built(kernel, TARGETS["sm100"]).code)
    assert len(codes) == len(Cache().entries()) == 4


def test_a_worker_that_dies_or_refuses_fails_one_kernel_only(kernel, workers):
    fatal = replace(kernel, source="import os\nos.abort()\n")
    faulty = replace(kernel, source=kernel.source.replace("tl.dot", "tl.dote"))
    with Compiler(SM90) as compiler:
        with pytest.raises(
            fuser.FuserError, match="does not compile: the compiler crashed with SIGABRT"
        ):
            compiler.submit(fatal).result()
        with pytest.raises(fuser.FuserError, match="does not compile"):
            compiler.submit(faulty).result()
        assert compiler.submit(kernel).result().tensor_cores


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import os\nos.kill(os.getpid(), 9)\n", "killed, as happens when the machine runs out of"),
        ("raise OSError(28, 'No space left on device')\n", "No space left on device"),
    ],
    ids=["memory", "disk"],
)
def test_a_worker_that_lacks_resources_says_so_and_blames_no_kernel(kernel, source, cause):
    with pytest.raises(ResourceError, match=cause):
        built(replace(kernel, source=source))


def test_a_kernel_that_overflows_shared_memory_is_refused(kernel):
    with pytest.raises(fuser.FuserError, match="bytes of shared memory, of 100"):
        built(kernel, replace(SM90, shared_bytes=100))


def test_an_interrupt_leaves_no_worker_and_keeps_what_was_finished(kernel, workers):
    endless = replace(kernel, source="import time\ntime.sleep(3600)\n")
    with pytest.raises(KeyboardInterrupt), Compiler(SM90) as compiler:
        compiler.submit(kernel).result()
        compiler.submit(endless)
        raise KeyboardInterrupt
    assert all(worker.poll() is not None for worker in workers)
    assert len(Cache().entries()) == 1


@pytest.mark.parametrize("overlapping", [False, True])
def test_triton_takes_a_binary_back(kernel, overlapping):
    binary = built(kernel)
    handle = compiled_kernel(kernel, binary, SM90, overlapping)
    assert (handle.name, handle.kernel) == (kernel.name, base64.b64decode(binary.code))
    assert handle.metadata.launch_pdl == overlapping
