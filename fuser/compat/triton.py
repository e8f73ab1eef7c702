"""A private copy of Triton's interpreter, patched for generated kernels.

The interpreter works by patching `triton.language`, which breaks any compile that another thread
runs meanwhile. So Triton's Python modules are loaded a second time, outside `sys.modules`, and only
that copy is patched. The patches also correct its bf16 and fp8 arithmetic.
"""

import builtins
import importlib.util
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from triton.runtime.jit import JITFunction

# Not copied: native code, settings, Gluon, and what writes to `sys.modules`. None is patched.
_SHARED = tuple(
    f"triton.{name}" for name in ("_C", "backends", "knobs", "experimental", "language.extra")
)
_copies: dict[str, ModuleType] = {}


def _copy(name: str) -> ModuleType:
    if name.partition(".")[0] != "triton" or name.startswith(_SHARED):
        return importlib.import_module(name)
    parent, _, child = name.rpartition(".")
    package = _copy(parent) if parent else None
    if name not in _copies:
        spec = importlib.import_module(name).__spec__
        assert spec and spec.loader
        module = _copies[name] = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        spec.loader.exec_module(module)
        if package:
            setattr(package, child, module)
    return _copies[name]


def _import(name: str, scope: Any = None, _: Any = None, wanted: Any = (), level: int = 0) -> Any:
    """`__import__` for the copied modules, so that they import one another."""
    if level:
        name = importlib.util.resolve_name("." * level + name, scope["__package__"])
    if name.partition(".")[0] != "triton" or (wanted and name.startswith(_SHARED)):
        return __import__(name, fromlist=wanted)
    module = _copy(name)
    for child in wanted or ():
        if child != "*" and not hasattr(module, child):
            setattr(module, child, _copy(f"{name}.{child}"))
    return module if wanted else _copy("triton")


tl: Any = _copy("triton.language")
_interpreter: Any = _copy("triton.runtime.interpreter")
_builder, _memory = _interpreter.interpreter_builder, _interpreter._interpreter
TensorHandle = _interpreter.TensorHandle
# The builder holds the current program's number, so one launch runs at a time.
_running = threading.Lock()

# NumPy lacks these, so the interpreter holds their bits. Its casts do not round as a GPU's do.
_HELD_AS_BITS = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    tl.float8e4b8: (torch.float8_e4m3fnuz, torch.uint8),
}


def _cast(original: Callable[..., Any], source: Any, to: Any) -> Any:
    if source.dtype.scalar in _HELD_AS_BITS:
        dtype, _ = _HELD_AS_BITS[source.dtype.scalar]
        wide = torch.from_numpy(source.data.copy()).view(dtype).float().numpy()
        return _cast(original, TensorHandle(wide, tl.float32), to)
    if to.scalar in _HELD_AS_BITS:
        dtype, bits = _HELD_AS_BITS[to.scalar]
        values = torch.from_numpy(source.data.astype(np.float32))
        if dtype.itemsize == 1:  # a GPU's cast to fp8 saturates
            values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return TensorHandle(values.to(dtype).view(bits).numpy(), to.scalar)
    return original(source, to)


def _dot(original: Callable[..., Any], a: Any, b: Any, *rest: Any) -> Any:
    return original(_builder.cast_impl(a, tl.float32), _builder.cast_impl(b, tl.float32), *rest)


def _splat(original: Callable[..., Any], kind: Any, scalar: Any) -> Any:
    """The interpreter labels a comparison with its operands' type, and would spread it as that."""
    return original(kind, TensorHandle(scalar.data, kind.scalar))


def _fma(a: Any, b: Any, c: Any) -> Any:
    """The interpreter would round the product. In fp64, that of two fp32s is exact."""
    return TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype)


_interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
_copy("triton.runtime.jit").JITFunction.__call__ = lambda self, *a, **k: self.fn(*a, **k)
tl.tensor.__index__ = lambda self: int(self.handle.data.item())
tl.float8e4b8.to_ir = lambda _: tl.float8e4b8  # Triton 3.6 leaves it out
# Outside debug mode, its checks for overflow are computed and then dropped.
_builder.options = _interpreter.InterpreterOptions(sanitize_overflow=False)
_builder.cast_impl = partial(_cast, _builder.cast_impl)
_builder.create_fp_to_fp = lambda source, to, _: _builder.cast_impl(source, to)
_builder.create_dot = partial(_dot, _builder.create_dot)
_builder.create_fma = _fma
_builder.create_splat = partial(_splat, _builder.create_splat)


def interpreted(kernel: JITFunction, replaced: Mapping[str, Any]) -> Callable[..., None]:
    """A kernel as a plain function that uses this `tl`, with the globals in `replaced` changed."""
    scope = dict(kernel.fn.__globals__)

    def rebound(value: Any) -> Any:
        if not isinstance(value, JITFunction):
            return value
        function: Any = FunctionType(value.fn.__code__, scope, argdefs=value.fn.__defaults__)
        function.fn = function  # where `tl.reduce` looks for it
        return function

    scope |= {name: rebound(value) for name, value in scope.items()} | {"tl": tl, **replaced}
    return rebound(kernel)


@contextmanager
def launching(programs: int, translate: Callable[..., Any] | None) -> Iterator[Callable[..., None]]:
    """Holds the interpreter for one launch, and gives the function that selects a program.

    Each access goes to `translate(addresses, mask, storing=...)`, which gives the real addresses.
    """
    with _running:
        _interpreter._interpreter = _translated(translate) if translate else _memory
        _builder.set_grid_dim(programs, 1, 1)
        try:
            yield lambda program: _builder.set_grid_idx(program, 0, 0)
        finally:
            _interpreter._interpreter = _memory


def _translated(translate: Callable[..., Any]) -> SimpleNamespace:
    def load(addresses: np.ndarray, mask: np.ndarray, *rest: Any) -> Any:
        mask = np.asarray(mask)  # for a descriptor's load, Triton 3.6 gives a memoryview
        return _memory.load(translate(addresses, mask, storing=False), mask, *rest)

    def store(addresses: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        _memory.store(translate(addresses, mask, storing=True), values, mask)

    def atomic_rmw(op: Any, addresses: np.ndarray, values: Any, mask: Any, order: Any) -> Any:
        real = translate(addresses, mask, storing=True)
        return _memory.atomic_rmw(op, real, values, mask, order)

    accesses = {"load": load, "store": store, "atomic_rmw": atomic_rmw}
    return SimpleNamespace(**vars(_memory) | accesses)


def scalar(value: int | float, type_name: str) -> Any:
    """A kernel argument of the Triton type `type_name`. A pointer's value is its address."""
    kind = tl.str_to_ty(type_name, None)
    return tl.tensor(TensorHandle(np.array([value], _interpreter._get_np_dtype(kind)), kind), kind)


def descriptor(
    base: Any, shape: Sequence[int], strides: Sequence[int], block: Sequence[int]
) -> Any:
    """A kernel argument that is a tensor descriptor."""
    *outer, innermost = strides
    return _interpreter.interpreter_semantic.make_tensor_descriptor(
        base,
        list(map(_interpreter._implicit_cvt, shape)),
        [*map(_interpreter._implicit_cvt, outer), tl.constexpr(innermost)],
        list(map(tl.constexpr, block)),
    )


def elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """A PyTorch function as one that an interpreted kernel can call."""

    def call(*operands: Any) -> Any:
        result = function(*(torch.tensor(x.handle.data) for x in operands)).numpy()
        kind = operands[0].dtype
        blocks = any(x.type.is_block() for x in operands)
        shaped = tl.block_type(kind, list(result.shape)) if blocks else kind
        return tl.tensor(TensorHandle(result, kind), shaped)

    return call
