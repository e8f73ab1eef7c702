"""Pauses Python's cyclic collector, whose sweeps are a third of the time that planning takes."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
# For each pause under way, in any thread, whether it found the collector on.
_pauses: list[bool] = []


@contextmanager
def collector_paused() -> Iterator[None]:
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        _pauses.append(was_enabled)
    try:
        yield
    finally:
        with _lock:
            if _pauses.pop():
                gc.enable()
