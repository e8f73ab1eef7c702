"""The private parts of PyTorch that tracing and guards use."""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_C: Any = torch._C
_FAKE_MODE = _C._TorchDispatchModeKey.FAKE
MODULE_CALL = nn.Module._call_impl.__code__
below_autograd, has_kernel = _C._AutoDispatchBelowAutograd, _C._dispatch_has_kernel_for_dispatch_key
with_function_modes, fp32_precision = _C._EnableTorchFunction, _C._get_fp32_precision_getter
is_any_autocast_enabled, shares_storage = _C._is_any_autocast_enabled, _C._is_alias_of
tensor_of_symbols = torch._refs.tensor
dict_version, TensorGuards = _C._dynamo.guards.dict_version, _C._dynamo.guards.TensorGuards
without_function_modes = _C.DisableTorchFunction
has_any_kernel, no_torch_function = _C._dispatch_has_kernel, _C._disabled_torch_function_impl
function_mode_count = _C._len_torch_function_stack
function_modes = torch.overrides._get_current_function_mode_stack
is_functorch_wrapper = _C._functorch.is_functorch_wrapped_tensor


def version_guard(tables: Sequence[dict[Any, Any]]) -> Callable[[], bool]:
    """A check, in C++, that none of the dicts has been written to since now."""
    from torch._dynamo.guards import GuardManagerType

    root, kind = _C._dynamo.guards.RootGuardManager(), GuardManagerType.GUARD_MANAGER
    # In groups, as adding a child to a manager takes time in the number that it has.
    groups = [list(tables[start : start + 64]) for start in range(0, len(tables), 64)]
    for number, group in enumerate(groups):
        manager = root.list_getitem_manager(number, "", group, kind)
        for n, table in enumerate(group):
            manager.list_getitem_manager(n, "", table, kind).add_dict_version_guard(table, [], None)
    return functools.partial(root.check, groups)


def is_faking() -> bool:
    return _C._get_dispatch_mode(_FAKE_MODE) is not None


def has_global_hooks() -> bool:
    return bool(
        nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    )


def process_groups() -> dict[str, Any]:
    """The table that changes when this process joins or leaves a group."""
    return vars(torch.distributed.distributed_c10d._world)


@contextmanager
def without_modes() -> Iterator[None]:
    with _disable_current_modes(), _C.DisableTorchFunction():
        yield


def is_op(value: object) -> bool:
    """Whether it is one overload of a registered op."""
    return isinstance(value, OpOverload)


def parameter_names(op: OpOverload) -> list[str]:
    return [parameter.name for parameter in op._schema.arguments]


def overrides_ops(kind: Any) -> bool:
    """Whether a tensor class takes part in the calls on its instances. `Parameter` does not."""
    is_silent = kind is Tensor or kind.__torch_function__ is no_torch_function
    return not is_silent or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def patched_in_this_thread(owner: Any, name: str, new: Any) -> AbstractContextManager[Any]:
    """Replaces a function or a method. Other threads go on calling the usual one."""
    usual, thread = getattr(owner, name), threading.get_ident()

    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (new if threading.get_ident() == thread else usual)(*args, **kwargs)

    return mock.patch.object(owner, name, chosen)


def _tracing_lock() -> AbstractContextManager[object]:
    """Patches must be undone in order, and Dynamo makes its own under this lock."""
    from torch._dynamo.convert_frame import compile_lock  # slow, and files need no tracing

    return compile_lock


@contextmanager
def compiling() -> Iterator[None]:
    """Tells libraries that they are being exported, so that they do not read tensors' values."""
    flags: dict[str, Any] = {"_is_compiling_flag": True, "_is_exporting_flag": True}
    with _tracing_lock(), mock.patch.multiple(torch.compiler, **flags):
        yield


@contextmanager
def fake_results_through(correct: Callable[..., Any]) -> Iterator[None]:
    """Passes each fake op's result to `correct`, and silences the log of one that fails."""
    usual, log = FakeTensorMode.dispatch, logging.getLogger("torch._subclasses.fake_tensor")

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return correct(usual(mode, op, types, args, kwargs), op, args, kwargs)

    with (
        _tracing_lock(),
        patched_in_this_thread(FakeTensorMode, "dispatch", dispatch),
        patched_in_this_thread(log, "handle", lambda _: None),
    ):
        yield


def new_fake_mode() -> FakeTensorMode:
    """A fake mode in which sizes and tensors' values may be symbols."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # with SymPy, which files need not

    symbols = ShapeEnv(allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True)
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=symbols)


def symbolic_layout(mode: FakeTensorMode, like: Tensor, axes: Collection[int]) -> tuple[Any, Any]:
    """The shape and strides of `like`, with a new symbol for the size of each of `axes`."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

    assert mode.shape_env
    kinds = [DimDynamic.DYNAMIC if a in axes else DimDynamic.STATIC for a in range(like.ndim)]
    return mode.shape_env.create_symbolic_sizes_strides_storage_offset(
        torch.empty_strided(like.shape, like.stride(), device="meta"),
        LocalSource(f"x{len(mode.shape_env.var_to_range)}"),
        symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds),
    )[:2]


def expression_of(number: Any) -> Any:
    """A symbolic number in its own symbols, which `expr` replaces by any that were found equal."""
    return number.node._expr


def fake_view(mode: FakeTensorMode, like: Tensor, storage: Any, *layout: Any) -> Tensor:
    """A fake tensor of the type of `like`, at an offset, shape and strides in a meta storage."""
    tensor = torch.empty(0, dtype=like.dtype, device="meta").set_(storage, *layout)
    _C._set_conj(tensor, like.is_conj())
    _C._set_neg(tensor, like.is_neg())
    return FakeTensor(mode, tensor, like.device)


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_data_dependent(error: BaseException) -> bool:
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    fakes = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
    return isinstance(error, (GuardOnDataDependentSymNode, *fakes))


def composite_of(op: OpOverload) -> Callable[..., Any] | None:
    """The op's definition in other ops, if that is how PyTorch runs it."""
    return op.decompose if op._can_decompose() else None


@contextmanager
def symbols_as_numbers(is_model_code: Callable[[FrameType], bool]) -> Iterator[None]:
    """To a model, a symbolic size passes for an `int`. Its text fixes it at its present value."""
    usual_repr = torch.SymInt.__repr__

    def attribute(size: Any, name: str) -> Any:
        is_asked = name == "__class__" and is_model_code(sys._getframe(1))
        return int if is_asked else object.__getattribute__(size, name)

    def text(size: Any) -> str:
        is_asked = size.node.has_hint() and is_model_code(sys._getframe(1))
        return repr(int(size)) if is_asked else usual_repr(size)

    with mock.patch.multiple(torch.SymInt, __getattribute__=attribute, __repr__=text):
        yield
