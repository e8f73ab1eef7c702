"""The memory in which all of a model's plans on one device take turns."""

import threading
import weakref
from typing import Protocol

import torch

# Sizes that keep growing should seldom move the arena, since every plan is then recorded again.
_HEADROOM = 1.5
# It shrinks once the plans that needed most of it have gone.
_MOST_SLACK = 4


class Tenant(Protocol):
    nbytes: int

    def vacate(self) -> None:
        """Lets go of all that points into the arena."""


class Workspace:
    """Hold `lock` to use `arena`, or to call a method."""

    def __init__(self, device: torch.device) -> None:
        self.lock, self.arena = threading.RLock(), _block(0, device)
        # Where the latest work in the arena was queued.
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        # Callers' own graphs read these plans' weights and constants, for as long as they last.
        self.captured: set[Tenant] = set()
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()

    def admit(self, tenant: Tenant) -> None:
        others, size, device = list(self._tenants), self.arena.nbytes, self.arena.device
        self._tenants.add(tenant)
        needed = max(each.nbytes for each in (tenant, *others))
        if needed <= size <= needed * (_MOST_SLACK if others else 1):
            return
        self.finish()
        for other in others:
            other.vacate()
        self.arena = _block(0, device)  # one arena at a time
        roomy = int(size * _HEADROOM) if others and needed > size else 0
        self.arena = _block(max(needed, roomy), device)

    def is_current(self) -> bool:
        """Whether work can be queued at once. `current_stream()` costs several microseconds."""
        if self.stream is None:
            return True
        index = self.stream.device_index
        return (
            torch.cuda.current_device() == index
            and torch._C._cuda_getCurrentRawStream(index) == self.stream.cuda_stream
        )

    def follow(self) -> None:
        """Makes the device's current stream wait for the work before it."""
        if self.stream and (current := torch.cuda.current_stream(self.arena.device)) != self.stream:
            current.wait_stream(self.stream)
            self.arena.record_stream(current)
            self.stream = current

    def finish(self) -> None:
        if self.stream:
            self.stream.synchronize()


def _block(nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)
