"""Keeps a trace from the rest of the process, whose other threads may be running the same model."""

import io
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import _symbolic_trace

from fuser.errors import FuserError
from fuser.frontends.aten.patching import patched_in_this_thread
from fuser.frontends.aten.table.metadata import as_in_eager


def _tracing_lock() -> AbstractContextManager[object]:
    """PyTorch's tracers keep their state in globals, and Dynamo's are among them."""
    from torch._dynamo.convert_frame import compile_lock  # slow, and files need no tracing

    return compile_lock


@contextmanager
def isolated() -> Iterator[None]:
    """For `torch.export` or `make_fx`, which would otherwise trace every thread's modules."""
    usual = FakeTensorMode.dispatch

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return as_in_eager(usual(mode, op, types, args, kwargs), op, args, kwargs)

    with (
        _tracing_lock(),
        patched_in_this_thread(FakeTensorMode, "dispatch", dispatch),
        # Without it, a `torch.compile`d function in any thread refuses to run during `make_fx`.
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        patched_in_this_thread(_symbolic_trace._Patcher, "patch_method", _ignore),
        # Export clears the TF32 switches, which choose other threads' plans.
        patched_in_this_thread(torch._C, "_set_fp32_precision_setter", _ignore),
        # It also saves this older switch, which raises once the newer ones have been set.
        patched_in_this_thread(torch._C, "_get_cudnn_allow_tf32", _ignore),
    ):
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """On a failure, export logs and prints the whole graph so far."""
    threads = {threading.get_ident()}
    pattern = SimpleNamespace(match=lambda _: threading.get_ident() in threads)
    filters, rule = warnings.filters, ("ignore", pattern, Warning, None, 0)
    with (
        _tracing_lock(),
        patched_in_this_thread(logging.Logger, "handle", _ignore),
        patched_in_this_thread(sys, "stderr", io.StringIO()),
    ):
        filters.insert(0, rule)  # type: ignore[attr-defined]
        try:
            yield
        finally:
            threads.clear()  # another thread may have copied the filters
            with suppress(ValueError):
                filters.remove(rule)  # type: ignore[attr-defined]


@contextmanager
def unseeded() -> Iterator[None]:
    """Refuses a model that seeds the generator, from which other threads go on drawing."""
    usual, is_alone = torch.default_generator, threading.active_count() == 1
    state = usual.get_state()
    guard = SimpleNamespace(
        **dict.fromkeys(("manual_seed", "seed"), _refuse_seeding),
        **{name: getattr(usual, name) for name in ("get_state", "set_state", "initial_seed")},
    )
    with patched_in_this_thread(torch.random, "default_generator", guard):
        yield
    if is_alone and not torch.equal(usual.get_state(), state):
        usual.set_state(state)
        _refuse_seeding()


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _refuse_seeding(*_: Any) -> NoReturn:
    raise FuserError(
        "the model seeds the random generator, which a compiled call would not repeat",
        remedy="Seed it before each call instead.",
    )
