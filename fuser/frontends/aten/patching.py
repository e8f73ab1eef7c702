"""Patches that last while one thread traces, and that other threads do not see."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def patched_in_this_thread(owner: Any, name: str, new: Any) -> AbstractContextManager[Any]:
    """`new` takes the place of a function, a method or an object."""
    usual, thread = getattr(owner, name), threading.get_ident()

    def chosen() -> Any:
        return new if threading.get_ident() == thread else usual

    def function(*args: Any, **kwargs: Any) -> Any:
        return chosen()(*args, **kwargs)

    return mock.patch.object(owner, name, function if callable(usual) else _Forwarding(chosen))


class _Forwarding:
    def __init__(self, target: Callable[[], Any]) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)
