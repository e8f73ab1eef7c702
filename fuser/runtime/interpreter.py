"""Runs generated kernels on CPU tensors, in Triton's interpreter.

The interpreter works by patching `triton.language` for the whole process. Here the patches last
only while a chain of launches runs, and they mend its bf16 and fp8 and give it a libdevice.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from fuser.codegen.body import Window
from fuser.codegen.kernels import Kernel
from fuser.codegen.literals import Number
from fuser.ir.scalar import OPS, cast_tensor
from fuser.runtime.backend import Action, Backend
from fuser.runtime.compiler import pointer_type
from fuser.runtime.guards import Guards, poison
from fuser.runtime.jobs import load_function
from fuser.targets import Target

_BUILDER = interpreter.interpreter_builder
# NumPy lacks these, so the interpreter holds their bits. Its casts do not round as a GPU's do.
_HELD_AS_BITS = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    tl.float8e4b8: (torch.float8_e4m3fnuz, torch.uint8),
}
_patching = threading.RLock()
_loaded = lru_cache(maxsize=256)(load_function)


class Interpreter(Backend):
    """With `FUSER_CHECK_MEMORY=1`, it checks every access and poisons memory between its uses."""

    def __init__(self, device: torch.device, target: Target) -> None:
        super().__init__(device, target)
        self._checks_memory = os.environ.get("FUSER_CHECK_MEMORY") == "1"

    def launch(self, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Action:
        function = _loaded(kernel.name, kernel.source)
        run = partial(_run, function, kernel.programs, tensors, kernel.windows, kernel.numbers)
        return (lambda: run(Guards(kernel, tensors))) if self._checks_memory else run

    def recycling(self, memories: Iterable[torch.Tensor]) -> list[Action]:
        return [partial(poison, memory) for memory in memories] if self._checks_memory else []

    def chain(self, launches: Sequence[Action]) -> Action:
        def run() -> None:
            with _interpreting():
                for launch in launches:
                    launch()

        return run


def interpret(
    function: JITFunction,
    programs: int,
    tensors: Sequence[torch.Tensor],
    windows: Sequence[Window | None],
    numbers: Sequence[Number] = (),
) -> None:
    """One launch of a generated kernel that was imported from its file."""
    with _interpreting():
        _run(function, programs, tensors, windows, numbers)


def _run(
    function: JITFunction,
    programs: int,
    tensors: Sequence[torch.Tensor],
    windows: Sequence[Window | None],
    numbers: Sequence[Number],
    guards: Guards | None = None,
) -> None:
    function.fn.__globals__.update(_STAND_INS)
    addresses = guards.addresses if guards else map(torch.Tensor.data_ptr, tensors)
    pointers = list(map(_argument, addresses, (tensor.dtype for tensor in tensors), windows))
    kinds = (parameter.annotation_type for parameter in function.params[len(pointers) :])
    scalars = list(map(_scalar, numbers, kinds))
    _BUILDER.set_grid_dim(programs, 1, 1)
    with _guarded_by(guards, function) if guards else nullcontext():
        for program in range(programs):
            _BUILDER.set_grid_idx(program, 0, 0)
            if guards:
                guards.start_program()
            function.fn(*pointers, *scalars)


@contextmanager
def _interpreting() -> Iterator[None]:
    with _patching, ExitStack() as patches, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # as on a GPU, NaN is only a value
        namespace = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        patches.callback(interpreter._patch_lang(namespace).restore)
        for owner, name, value in (
            (JITFunction, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs)),
            (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
            (_BUILDER, "cast_impl", partial(_cast, _BUILDER.cast_impl)),
            (_BUILDER, "create_fp_to_fp", lambda source, to, _: _BUILDER.cast_impl(source, to)),
            (tl.float8e4b8, "to_ir", lambda _: tl.float8e4b8),  # Triton 3.6 leaves it out
            (_BUILDER, "create_dot", partial(_dot, _BUILDER.create_dot)),
            (_BUILDER, "create_splat", partial(_splat, _BUILDER.create_splat)),
        ):
            patches.enter_context(mock.patch.object(owner, name, value))
        yield


@contextmanager
def _guarded_by(guards: Guards, function: JITFunction) -> Iterator[None]:
    memory = interpreter._interpreter

    def load(addresses: np.ndarray, mask: np.ndarray, *rest: Any) -> Any:
        mask = np.asarray(mask)  # for a descriptor's load, Triton 3.6 gives a memoryview
        return memory.load(guards.resolved(addresses, mask, storing=False), mask, *rest)

    def store(addresses: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        memory.store(guards.resolved(addresses, mask, storing=True), values, mask)

    def atomic_rmw(op: Any, addresses: np.ndarray, values: Any, mask: Any, order: Any) -> Any:
        real = guards.resolved(addresses, mask, storing=True)
        return memory.atomic_rmw(op, real, values, mask, order)

    accesses = {"load": load, "store": store, "atomic_rmw": atomic_rmw}
    guarded = SimpleNamespace(**vars(memory) | accesses)
    with (
        mock.patch.object(interpreter, "_interpreter", guarded),
        mock.patch.dict(function.fn.__globals__, gdc_wait=guards.wait),
    ):
        yield


def _argument(address: int, dtype: torch.dtype, window: Window | None) -> Any:
    if window is None:
        return _scalar(address, pointer_type(dtype))
    *outer, innermost = window.strides
    return interpreter.interpreter_semantic.make_tensor_descriptor(
        _scalar(address + window.start * dtype.itemsize, pointer_type(dtype)),
        list(map(interpreter._implicit_cvt, window.shape)),
        [*map(interpreter._implicit_cvt, outer), tl.constexpr(innermost)],
        list(map(tl.constexpr, window.block)),
    )


def _scalar(value: Number, type_name: str) -> Any:
    kind = tl.str_to_ty(type_name, None)
    data = np.array([value], interpreter._get_np_dtype(kind))
    return tl.tensor(interpreter.TensorHandle(data, kind), kind)


def _cast(original: Callable[..., Any], source: Any, to: Any) -> Any:
    if source.dtype.scalar in _HELD_AS_BITS:
        dtype, _ = _HELD_AS_BITS[source.dtype.scalar]
        wide = torch.from_numpy(source.data.copy()).view(dtype).float().numpy()
        return _cast(original, interpreter.TensorHandle(wide, tl.float32), to)
    if to.scalar in _HELD_AS_BITS:
        dtype, bits = _HELD_AS_BITS[to.scalar]
        rounded = cast_tensor(torch.from_numpy(source.data.astype(np.float32)), dtype)
        return interpreter.TensorHandle(rounded.view(bits).numpy(), to.scalar)
    return original(source, to)


def _dot(original: Callable[..., Any], a: Any, b: Any, *rest: Any) -> Any:
    return original(_BUILDER.cast_impl(a, tl.float32), _BUILDER.cast_impl(b, tl.float32), *rest)


def _splat(original: Callable[..., Any], kind: Any, scalar: Any) -> Any:
    """The interpreter labels a comparison with its operands' type, and would spread it as that."""
    return original(kind, interpreter.TensorHandle(scalar.data, kind.scalar))


def _libdevice_function(op: str) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        result = OPS[op].function(*(torch.tensor(x.handle.data) for x in operands)).numpy()
        kind = operands[0].dtype
        blocks = any(x.type.is_block() for x in operands)
        shaped = tl.block_type(kind, list(result.shape)) if blocks else kind
        return tl.tensor(interpreter.TensorHandle(result, kind), shaped)

    return call


_LIBDEVICE = SimpleNamespace(
    **{op: _libdevice_function(op) for op in OPS},
    nearbyint=_libdevice_function("round"),
    fmod=_libdevice_function("rem"),
)
# Launches run one after another here, so there is nothing to wait for.
_STAND_INS = {
    "libdevice": _LIBDEVICE,
    "gdc_wait": lambda: None,
    "gdc_launch_dependents": lambda: None,
}
