"""Wraps every failure in a `FuserError`."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fuser.errors import FuserError, NotOnePlan


def wrap_error(error: Exception) -> FuserError:
    """For an error that nothing nearer to it has explained."""
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return FuserError(summary, remedy="Use a smaller batch. `fuser.explain` shows the arena.")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return FuserError(
        summary,
        place=f"{frame.filename}:{frame.lineno}",
        remedy="If PyTorch runs the same call, this is a fault in fuser: please report it.",
    )


@contextmanager
def wrapping_errors() -> Iterator[None]:
    try:
        yield
    except FuserError:
        raise
    except Exception as error:
        raise wrap_error(error) from error


@contextmanager
def needing_one_plan(what: str) -> Iterator[None]:
    try:
        yield
    except NotOnePlan as error:
        cause = f"{what} needs a call that is one plan, but {error.cause}"
        raise FuserError(cause, place=error.place, remedy=error.remedy) from error
