"""The memory sanitiser: it checks that an interpreted kernel's accesses stay inside their tensors.

A kernel is given made-up addresses, each parameter's far from all the others, so an access that
strays cannot pass for one of a neighbour in the arena.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fuser.codegen.kernels import Kernel
from fuser.errors import FuserError
from fuser.runtime.binding import memory_of

_REGION_BITS = 48
_REGION_MASK = (1 << _REGION_BITS) - 1
# A tensor starts in the middle of its region, so that a negative offset stays inside the region.
_MIDDLE = 1 << (_REGION_BITS - 1)


def poison(memory: Tensor) -> None:
    """Fills a tensor of bytes with a pattern that reads as NaN in every float type."""
    memory.fill_(0xFF)


class MemorySanitiser:
    """The checks for one launch. `addresses` are the pointers to give its kernel."""

    def __init__(self, kernel: Kernel, tensors: Sequence[Tensor]) -> None:
        self._kernel, self._tensors = kernel, tensors
        self.addresses = [(number << _REGION_BITS) + _MIDDLE for number in range(len(tensors))]
        self._starts = np.array([tensor.data_ptr() for tensor in tensors], np.int64)
        self._sizes = np.array([memory_of(tensor).nbytes for tensor in tensors], np.int64)
        self._written: set[int] = set()
        self._overlaps = kernel.waits
        self._is_early = False
        for number, (_, pointer) in enumerate(kernel.pointers):
            if pointer.aligned and self._starts[number] % 16:
                raise self._fault(number, "wrongly assumes a 16-byte boundary at")

    def start_program(self) -> None:
        """Until it waits, a program may run beside the launch before it."""
        self._is_early = self._overlaps

    def wait(self) -> None:
        self._is_early = False

    def resolved(self, addresses: np.ndarray, mask: np.ndarray, *, storing: bool) -> np.ndarray:
        """The real addresses of one access, all of whose lanes belong to one parameter."""
        addresses = addresses.view(np.int64)
        offsets = (addresses & _REGION_MASK) - _MIDDLE
        live = np.broadcast_to(offsets, mask.shape)[mask]
        if not live.size:
            return addresses.view(np.uint64)
        number = int(addresses.flat[mask.argmax()]) >> _REGION_BITS
        verb = "stores" if storing else "loads"
        if self._is_early and (storing or not self._kernel.pointers[number][1].is_weight):
            raise self._fault(number, f"{verb} before its wait, at")
        for offset in (live.min(), live.max()):
            if not 0 <= offset < self._sizes[number]:
                raise self._fault(number, f"{verb} byte {offset} of the {self._sizes[number]} at")
        if storing and number not in self._written:
            self._require_unshared(number)
            self._written.add(number)
        return (offsets + self._starts[number]).view(np.uint64)

    def _require_unshared(self, number: int) -> None:
        """On a GPU programs run together, so none may write where another may read."""
        ends = self._starts + self._sizes
        overlapping = (self._starts < ends[number]) & (self._starts[number] < ends)
        overlapping[number] = False
        # The parts of a concatenation interleave, and share no element.
        for other in overlapping.nonzero()[0]:
            if np.isin(_bytes_of(self._tensors[number]), _bytes_of(self._tensors[other])).any():
                raise self._fault(number, "stores to memory that another parameter shares with")

    def _fault(self, number: int, what: str) -> FuserError:
        return FuserError(
            f"{self._kernel.name} ({self._kernel.config}) {what} "
            f"{self._kernel.pointers[number][1].name}",
            remedy="This is a fault in fuser: please report it, with the model.",
        )


def _bytes_of(tensor: Tensor) -> np.ndarray:
    addresses = np.arange(tensor.itemsize) + tensor.data_ptr()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        addresses = np.add.outer(np.arange(size) * stride * tensor.itemsize, addresses)
    return addresses
