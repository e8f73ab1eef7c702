"""The failures that are the machine's fault, and say nothing about a kernel."""

import torch

from fuser.errors import FuserError

# As CUDA, Triton, cuBLAS and cuDNN put it.
_OUT_OF_MEMORY = "out of memory", "STATUS_ALLOC_FAILED", "ALLOCATION_FAILED"


class ResourceError(FuserError):
    """The machine lacks something that every kernel needs, such as memory or a C compiler."""


class CaptureError(FuserError):
    """Launches could not be recorded in a graph."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, is a failed allocation."""
    if error is None:
        return False
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    says_so = isinstance(error, RuntimeError) and any(each in str(error) for each in _OUT_OF_MEMORY)
    return says_so or is_out_of_memory(error.__cause__)
