"""Patches that last while one thread traces, and that other threads do not see."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def in_this_thread(new: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `new` to the present thread, and `usual` to all others."""
    thread = threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return (new if threading.get_ident() == thread else usual)(*args, **kwargs)

    return either


def patched_in_this_thread(
    owner: Any, name: str, new: Callable[..., Any]
) -> AbstractContextManager[Any]:
    return mock.patch.object(owner, name, in_this_thread(new, getattr(owner, name)))
