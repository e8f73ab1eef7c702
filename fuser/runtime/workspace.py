"""The memory in which all of a model's plans on one device take turns."""

import threading
import weakref
from typing import Protocol

import torch

from fuser.compat.cuda import current_stream_handle

# Sizes that keep growing should seldom move the arena, since every plan is then recorded again.
_HEADROOM = 1.5
# It shrinks once the plans that needed most of it have gone.
_MOST_SLACK = 4


class ArenaUser(Protocol):
    """An executable, as its workspace sees it."""

    nbytes: int

    def release_arena(self) -> None:
        """Drops all that points into the arena."""


class Workspace:
    """The arena of one model on one device. Hold `lock` to use `arena`, or to call a method."""

    def __init__(self, device: torch.device) -> None:
        self.lock, self.arena = threading.RLock(), _block(0, device)
        # Where the latest work in the arena was queued.
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        # Callers' own graphs read these plans' weights and constants, for as long as they last.
        self.captured: set[ArenaUser] = set()
        self._users: weakref.WeakSet[ArenaUser] = weakref.WeakSet()

    def admit(self, user: ArenaUser) -> None:
        others, size, device = list(self._users), self.arena.nbytes, self.arena.device
        self._users.add(user)
        needed = max(each.nbytes for each in (user, *others))
        if needed <= size <= needed * (_MOST_SLACK if others else 1):
            return
        self.finish()
        for other in others:
            other.release_arena()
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
            and current_stream_handle(index) == self.stream.cuda_stream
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
