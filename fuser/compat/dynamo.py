"""Dynamo's private names, and a `torch.compile` with the guards that Dynamo leaves out."""

import contextlib
import functools
import gc
import operator
import os
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.guards import dict_version
from torch._dynamo import config, convert_frame, exc, symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.types import ConvertFrameReturn
from torch.nn.modules import module

# Each thread numbers its autograd nodes in order.
next_autograd_node = torch._C._autograd._get_sequence_nr
number_of = operator.methodcaller("_sequence_nr")

_STRICT_CONFIG = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "trace_numpy": False,  # it would draw from PyTorch's generator, and promote types differently
    "allow_unspec_int_on_nn_module": True,  # or a counter needs a compile at each call
    # Dynamo counts for all models that share a function, so the caller does the counting.
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
}
_CODE_OF = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


def compile_strictly(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    admits: Callable[[CodeType, int], bool],
    on_failure: Callable[[CodeType, Exception], None],
) -> Callable[..., Any]:
    """`torch.compile`, but a frame runs in eager if it fails, or `admits(code, limit)` is false."""

    class Convert(convert_frame.ConvertFrame):
        def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> ConvertFrameReturn:
            if admits(frame.f_code, config.recompile_limit):
                try:
                    return _convert_strictly(super().__call__, frame, *args, **kwargs)
                except Exception as error:
                    on_failure(frame.f_code, error)
            return ConvertFrameReturn(apply_to_code=False)

    context: Any = torch._dynamo.optimize(backend)
    if callback := getattr(context, "callback", None):  # TORCHDYNAMO_DISABLE leaves none
        callback._torchdynamo_orig_backend = Convert(backend, callback.hooks)
    return context(function)


class _CodeGuard:
    """A guard on the functions that a frame inlined, and on the tables that they were found in."""

    def __init__(self, functions: set[FunctionType], classes: set[type]) -> None:
        bases = {base for cls in (*classes, torch.Tensor) for base in cls.__mro__}
        self._tables = [gc.get_referents(vars(base))[0] for base in bases]
        self._tables += vars(torch), vars(torch.nn.functional)
        self._tables += module._global_forward_hooks, module._global_forward_pre_hooks
        self._versions, self._members = list(map(dict_version, self._tables)), self._callables()
        # Dynamo guards the other functions, whose closures may hold a model.
        members = {id(getattr(member, "__func__", member)) for _, member in self._members}
        self._methods = [function for function in functions if id(function) in members]
        self._code = list(map(_CODE_OF, self._methods))

    def __call__(self, _: object) -> bool:
        if (versions := list(map(dict_version, self._tables))) != self._versions:
            if self._callables() != self._members:
                return False
            self._versions = versions
        return list(map(_CODE_OF, self._methods)) == self._code

    def _callables(self) -> list[tuple[Any, Any]]:
        items = (item for table in self._tables for item in list(table.items()))
        return [(k, v) for k, v in items if callable(v) or hasattr(type(v), "__get__")]


def _convert_strictly(convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo holds its compile lock here, so the patches reach no other compile."""
    functions: set[FunctionType] = set()
    classes: set[type] = set()

    def inline(original: Any, tx: Any, function: Any, given: Any, *rest: Any, **more: Any) -> Any:
        functions.add(getattr(function, "fn", None))
        owner = vars(given[0].unwrap()).get("value") if given else None
        classes.add(owner if isinstance(owner, type) else type(owner))
        return original(tx, function, given, *rest, **more)

    patches = [
        (symbolic_convert.InliningInstructionTranslator, "build_inline_tracer", inline),
        # Globals of the standard library get no guards, and `os.getenv` reads one.
        (symbolic_convert, "is_stdlib", lambda original, each: each is not os and original(each)),
        (variables.ConstDictVariable, "getitem_const_raise_exception_if_absent", _get_item),
        (variables.UserDefinedObjectVariable, "var_getattr", _get_attribute),
        (variables.RandomVariable, "is_supported_random_obj", lambda *_: False),
        (variables.builder, "is_lru_cache_wrapped_function", _is_library_cache),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(_STRICT_CONFIG))
        for owner, name, patch in patches:
            wrapper = _around(getattr(owner, name), patch)
            stack.enter_context(mock.patch.object(owner, name, wrapper))
        result = convert(*args, **kwargs)
    if result.guarded_code:
        root = result.guarded_code.guard_manager.root
        root.add_lambda_guard(_CodeGuard(functions, classes), ["the code is unchanged"], None)
    return result


def _around(original: Any, patch: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: patch(original, *args, **kwargs)


def _get_item(original: Any, table: Any, tx: Any, key: Any) -> Any:
    """Guards that a missing key stays missing, as `os.environ.get` needs."""
    if key not in table:
        table.install_dict_contains_guard(tx, [key])
    return original(table, tx, key)


def _get_attribute(original: Any, owner: Any, tx: Any, name: str) -> Any:
    """Guards that a missing attribute stays missing."""
    try:
        return original(owner, tx, name)
    except exc.ObservedAttributeError:
        if owner.source and name not in getattr(owner.value, "__dict__", [name]):
            missing = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
            install_guard(owner.source.make_guard(missing))
        raise


def _is_library_cache(original: Any, value: Any) -> bool:
    """Dynamo ignores `lru_cache`, which is right only for pure functions, as libraries' are."""
    return original(value) and "-packages" in str(getattr(value.__wrapped__, "__code__", ""))
