"""Runs Python in a child process, within a time limit, and leaves nothing of it behind."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from perf.files import ROOT

# After an interrupt, for pytest to print the failures that it has seen so far.
GRACE_SECONDS = 10


@dataclass(frozen=True)
class Exit:
    """How a child process ended."""

    # None if it ran out of time.
    status: int | None
    seconds: float
    output: str


def run_python(
    arguments: Sequence[str], seconds: float, settings: Mapping[str, str] | None = None
) -> Exit:
    start = time.monotonic()
    # A pipe would stay open for as long as any of the child's own workers lived.
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(settings or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            status = _waited(child, seconds)
            if status is None:
                child.send_signal(signal.SIGINT)
                _waited(child, GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        return Exit(status, time.monotonic() - start, output.read().decode(errors="replace"))


def _waited(child: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
