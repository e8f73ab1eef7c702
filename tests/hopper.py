"""A model of Hopper's barriers, copies and warp groups, on which Gluon source can be interpreted.

Partitions are threads that run one at a time, in a random order. A copy overwrites its slot as
soon as it is issued and a product reads its slots as late as it may, so a slot that is released
early gives a wrong value. It knows nothing of layouts, fences or registers.
"""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

from fuser.compat.triton import TensorHandle, tl
from fuser.runtime import interpreter


class Barrier:
    def __init__(self, count):
        self.count = self.awaited = count
        self.phase = self.bytes = 0

    def change(self, arrivals=0, nbytes=0):
        self.awaited, self.bytes = self.awaited - arrivals, self.bytes + nbytes
        assert self.awaited >= 0 and self.bytes >= 0
        if not self.awaited and not self.bytes:
            self.awaited, self.phase = self.count, self.phase + 1


class Slot:
    """`read` gives what it holds at the time of the call."""

    def __init__(self, shape, read=None):
        self.shape, self.value = shape, None
        self.read = read or (lambda: self.value)

    def slice(self, start, length):
        def read():
            whole = self.read()
            data = whole.handle.data[start : start + length]
            kind = tl.block_type(whole.dtype, list(data.shape))
            return tl.tensor(TensorHandle(data, whole.dtype), kind)

        return Slot(None, read)

    def permute(self, order):
        return Slot(None, lambda: tl.permute(self.read(), order))


class Processor:
    def __init__(self):
        self._random, self._changed = random.Random(0), threading.Condition()
        self._own = threading.local()

    def specialise(self, partitions, warps, registers):
        self._ready, self._running = {n: lambda: True for n in range(len(partitions))}, 0
        with ThreadPoolExecutor(len(partitions)) as threads:
            futures = [threads.submit(self._run, n, *each) for n, each in enumerate(partitions)]
        errors = [error for future in futures if (error := future.exception())]
        if errors:  # one partition's fault leaves the others waiting
            raise min(errors, key=lambda error: isinstance(error, TimeoutError))

    def _run(self, number, function, arguments):
        self._own.number, self._own.products = number, []
        with self._changed:
            try:
                self._await_turn()
                function(*arguments)
            finally:
                del self._ready[number]
                self._pass_on()

    def _pass_on(self):
        able = [number for number, is_ready in self._ready.items() if is_ready()]
        self._running = self._random.choice(able) if able else None
        self._changed.notify_all()

    def _await_turn(self):
        self._changed.wait_for(lambda: self._running in (self._own.number, None))
        if self._running is None:
            raise TimeoutError("every partition waits for another")

    def _pause(self, until=lambda: True):
        self._ready[self._own.number] = until
        self._pass_on()
        self._await_turn()

    def wait(self, barrier, parity):
        self._pause(lambda: barrier.value.phase % 2 != parity)

    def arrive(self, barrier, count, pred=True):
        if pred:
            barrier.value.change(count)
            self._pause()

    def copy(self, descriptor, corner, barrier, slot):
        block = descriptor.load(corner)
        assert math.prod(map(int, block.shape)) == math.prod(slot.shape)
        slot.value = tl.reshape(block, slot.shape)
        self._pause()
        barrier.value.change(nbytes=-block.handle.data.nbytes)

    def multiply(self, a, b, acc, is_async):
        self._own.products.append((a, b, acc))
        return acc

    def finish(self, pending, deps):
        while len(self._own.products) > pending:
            a, b, acc = self._own.products.pop(0)
            acc.handle = tl.dot(a.read(), b.read(), acc).handle
        return deps if len(deps) > 1 else deps[0]


def _ring(dtype, shape, layout):
    return SimpleNamespace(index=[Slot(shape[1:]) for _ in range(shape[0])].__getitem__)


def _first(value, *layouts):
    return value


def _make(function, count, *arguments):
    """Drops the layout."""
    return getattr(tl, function)(*arguments[:count])


def install(monkeypatch):
    processor = Processor()
    layouts = ("BlockedLayout", "SliceLayout", "NVMMADistributedLayout")
    intrinsics = {
        "gl": SimpleNamespace(
            **dict.fromkeys(layouts, _first),
            **{f: partial(_make, f, n) for f, n in [("arange", 2), ("zeros", 2), ("full", 3)]},
            float32=tl.float32,
            int64=tl.int64,
            static_range=range,
            convert_layout=_first,
            allocate_shared_memory=_ring,
            warp_specialize=processor.specialise,
        ),
        "mbarrier": SimpleNamespace(
            MBarrierLayout=lambda: None,
            init=lambda barrier, count: setattr(barrier, "value", Barrier(count)),
            expect=lambda barrier, nbytes: barrier.value.change(1, nbytes),
            wait=processor.wait,
            arrive=processor.arrive,
        ),
        "hopper": SimpleNamespace(
            warpgroup_mma_init=_first,
            warpgroup_mma=processor.multiply,
            warpgroup_mma_wait=processor.finish,
        ),
        "async_load": processor.copy,
        "shaped_for": lambda descriptor, slot: slot,
    }
    monkeypatch.setattr(interpreter, "_INTRINSICS", interpreter._INTRINSICS | intrinsics)
    monkeypatch.setattr(tl.tensor_descriptor, "layout", None, raising=False)
