"""Dynamo's private names, and a `torch.compile` with the guards that Dynamo leaves out."""

import contextlib
import functools
import gc
import logging
import operator
import os
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch._C._dynamo.guards import dict_version
from torch._dynamo import config, convert_frame, exc, symbolic_convert, trace_rules, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.types import ConvertFrameReturn
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.autograd import forward_ad
from torch.nn.modules import module

from fuser.compat.pytorch import FakeTensorMode, patched_in_this_thread

MODE_CHANGES = (torch._C._set_grad_enabled, _enter_autocast, _exit_autocast)
# Each thread numbers its autograd nodes in order.
next_autograd_node = torch._C._autograd._get_sequence_nr
number_of = operator.methodcaller("_sequence_nr")

# Ops that only call a subgraph, with the position of its first operand.
_REGIONS = {"tag_activation_checkpoint": 1, "wrap": 1, "invoke_subgraph": 2}
_log = logging.getLogger("fuser")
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


@contextlib.contextmanager
def fake_mode() -> Iterator[FakeTensorMode]:
    """A fake mode with the symbols of the frame being compiled. It adds to that frame's guards."""
    symbols: Any = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    with symbols.ignore_fresh_unbacked_symbols():
        yield FakeTensorMode(allow_non_fake_inputs=True, shape_env=symbols)


def is_static(node: fx.Node) -> bool:
    """Whether a graph's input is a parameter, a buffer or the like, which seldom moves."""
    is_marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    is_parameter = isinstance(node.meta.get("example_value"), nn.Parameter)
    return node.op == "get_attr" or (node.op == "placeholder" and (is_marked or is_parameter))


def use_plain_functions(node: Any) -> None:
    """Respells a call that fake tensors cannot run, or that only wraps a subgraph."""
    if node.target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
        node.target, node.args = getattr, (*node.args, "data")
    elif isinstance(node.target, HigherOrderOperator) and node.target.__name__ in _REGIONS:
        body = node.graph.owning_module.get_submodule(node.args[0].target)
        node.args, node.kwargs = node.args[_REGIONS[node.target.__name__] :], {}
        node.target = lambda *operands: body.forward(*operands)


def is_transforming() -> bool:
    """Whether forward-mode AD or a `torch.func` transform is active."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def compile_strictly(function: Any, backend: Any, admits: Callable[[CodeType, Any], bool]) -> Any:
    """`torch.compile`, but a frame runs in eager if it fails, or unless `admits(code, self)`."""

    class Callback(convert_frame.CatchErrorsWrapper):
        def __call__(self, frame: Any, *args: Any) -> ConvertFrameReturn:
            if admits(frame.f_code, frame.f_locals.get("self")):
                try:
                    return _convert_strictly(super().__call__, frame, *args)
                except Exception as error:
                    name, cause = frame.f_code.co_qualname, str(error).partition("\n")[0]
                    _log.warning("%s runs in eager, as Dynamo failed on it: %s", name, cause)
            return ConvertFrameReturn(apply_to_code=False)

    context: Any = torch._dynamo.optimize(backend)
    if usual := getattr(context, "callback", None):  # TORCHDYNAMO_DISABLE leaves none
        usual.__class__ = Callback
    return context(function)


class _CodeGuard:
    """A guard on the functions that a frame inlined, and on the tables that they were found in."""

    def __init__(self, functions: set[Any], classes: set[type]) -> None:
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


def _convert_strictly(convert: Callable[..., Any], frame: Any, *args: Any) -> Any:
    """Converts a frame with `_STRICT_CONFIG`, and with patches that add the missing guards."""
    functions: set[Any] = set()
    classes: set[type] = set()

    def inline(original: Any, tx: Any, function: Any, given: Any, *rest: Any, **more: Any) -> Any:
        functions.add(getattr(function, "fn", None))
        owner = vars(given[0].unwrap()).get("value") if given else None
        classes.add(owner if isinstance(owner, type) else type(owner))
        return original(tx, function, given, *rest, **more)

    # After a graph break, Dynamo would leave PyTorch's own layers in eager.
    is_layer = frame.f_globals.get("__package__") == "torch.nn.modules"
    forced = frame.f_code if is_layer and "forward" in frame.f_code.co_name else None
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        (trace_rules, "check", lambda usual, x, *a, **k: x is not forced and usual(x, *a, **k)),
        (symbolic_convert.InliningInstructionTranslator, "build_inline_tracer", inline),
        # Globals of the standard library get no guards, and `os.getenv` reads one.
        (symbolic_convert, "is_stdlib", lambda original, each: each is not os and original(each)),
        (variables.ConstDictVariable, "getitem_const_raise_exception_if_absent", _get_item),
        (variables.UserDefinedObjectVariable, "var_getattr", _get_attribute),
        (variables.RandomVariable, "is_supported_random_obj", lambda *_: False),
        (variables.builder, "is_lru_cache_wrapped_function", _is_library_cache),
    ]
    with convert_frame.compile_lock, config.patch(_STRICT_CONFIG), contextlib.ExitStack() as stack:
        for owner, name, patch in patches:
            wrapper = functools.partial(patch, getattr(owner, name))
            stack.enter_context(patched_in_this_thread(owner, name, wrapper))
        result = convert(frame, *args)
    if result.guarded_code:
        root = result.guarded_code.guard_manager.root
        root.add_lambda_guard(_CodeGuard(functions, classes), ["the code is unchanged"], None)
    return result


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
