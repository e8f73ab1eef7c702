"""What is known of Python's, PyTorch's and NumPy's own code, which is not observed line by line."""

import functools
import re
import sys
import types
from typing import Any

import torch

# Standard modules that only compute on what they are given.
_PURE = {
    *("abc", "array", "bisect", "builtins", "cmath", "collections", "contextlib", "copy"),
    *("copyreg", "dataclasses", "enum", "fractions", "functools", "heapq", "inspect", "itertools"),
    *("json", "math", "numbers", "operator", "re", "string", "textwrap", "thread", "threading"),
    *("types", "typing", "weakref", "weakrefset", "collections_abc"),
}
# What these do is no part of a call's result, nor is anything that they call.
_IGNORED = {"importlib", "frozen_importlib", "logging", "warnings", "traceback", "tqdm", "sympy"}
_IMPURE_BUILTINS = {"print", "input", "open", "eval", "exec", "globals", "breakpoint"}
# The parts of PyTorch that are model code.
_MODEL_CODE = re.compile(r"torch\.(nn(?!\.attention)|functional|distributions|backends|ao)\b")
_IMPURE_MODULES = re.compile(r"(torch|numpy|torch\.cuda)\.random|torch\.serialization|numpy.*npyio")
# PyTorch's getters whose answers may differ from one thread, or one call, to the next.
_MODE_GETTERS = re.compile(
    r"is_(grad|inference_mode|anomaly)_enabled|are_deterministic_algorithms_enabled"
    r"|get_(num_threads|float32_matmul_precision)|_get_\w+_(enabled|benchmark|deterministic)"
)
_HEAP_TYPE = 1 << 9


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0].lstrip("_")


def is_ignored(module: str | None) -> bool:
    return package_of(module) in _IGNORED


@functools.cache
def is_trusted(module: str | None) -> bool:
    """Whether the module's code is taken as fixed, and its own variables as no model's state."""
    is_known = package_of(module) in (*_PURE, *_IGNORED, "torch", "numpy", "fuser")
    return is_known and not (_MODEL_CODE.match(str(module)) or is_impure(module))


def is_standard(module: str | None) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


def is_impure(module: str | None) -> bool:
    return bool(_IMPURE_MODULES.match(str(module)))


@functools.cache
def is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return "-packages/" in file or is_trusted(module) or is_standard(module)


def is_mode_getter(value: Any) -> bool:
    is_function = isinstance(value, types.FunctionType | types.BuiltinFunctionType)
    is_torch = is_function and package_of(value.__module__) == "torch"
    return is_torch and bool(_MODE_GETTERS.fullmatch(value.__name__))


@functools.lru_cache(maxsize=4096)
def has_hidden_state(kind: type) -> bool:
    """Whether instances keep state in C, where no guard can see it, as a clock or a file does."""
    if hasattr(kind, "__next__") or kind.__name__ == "_local":
        return True
    if package_of(kind.__module__) == "torch":
        return issubclass(kind, torch.jit.ScriptModule)
    return any(_is_written_in_c(base) and not is_trusted(base.__module__) for base in kind.__mro__)


def is_unguardable(value: Any) -> bool:
    """Whether using the value may read or change what no guard can see."""
    if not isinstance(value, types.BuiltinFunctionType):
        is_compiled = "cython_function" in type(value).__name__
        if is_compiled and not is_trusted(value.__module__):
            return True
        kind = value if isinstance(value, type) else type(value)
        is_builtin = value is kind and is_trusted(kind.__module__) and kind.__name__ != "_local"
        return not (is_compiled or is_builtin) and has_hidden_state(kind)
    if value.__module__ is None:
        return is_unguardable(value.__self__)
    is_builtin = value.__module__ in ("builtins", "io", "_io")
    return value.__name__ in _IMPURE_BUILTINS if is_builtin else not is_trusted(value.__module__)


def _is_written_in_c(kind: type) -> bool:
    has_own_new = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return has_own_new or not kind.__flags__ & _HEAP_TYPE
