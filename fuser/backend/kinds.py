"""Decides where a step runs, from the ATen ops that it dispatches and the tensors that it gives."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tag, Tensor, nn
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from fuser.backend.steps import Kind, Step, storage_of
from fuser.frontends.aten.calls import may_write, overwritten
from fuser.frontends.aten.strided import STRIDED
from fuser.frontends.aten.structure import tensors_in
from fuser.frontends.aten.table import named_arguments

READS_VALUES = "it turns a tensor's values into a shape or a Python number"

_log = logging.getLogger(__package__)
_functorch = torch._C._functorch

_DEVICES = ("cpu", "cuda")
_SIZES = ("size", "stride", "numel", "len", "getattr", "sym_size", "sym_stride", "sym_numel")
_LATE = ("_check", "_check_is_size", "_assert", "_assert_scalar", "_log_api_usage_once")
_AUTOGRAD = ("grad", "backward", "requires_grad_", "retain_grad", "detach_", "register_hook")


class Observer(TorchDispatchMode):
    """Notes the tensors that a step's ops overwrite, and any reason to leave it to PyTorch."""

    supports_higher_order_operators = True

    def __init__(self, operands: Sequence[Tensor]) -> None:
        super().__init__()
        self.operands = operands
        self.written: list[Tensor] = []
        self.reason = ""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, OpOverload) and may_write(op):
            self.written += tensors_in(overwritten(op, named_arguments(op, args, kwargs)))
        self.reason = self.reason or self._objection(op, args, kwargs)
        return op(*args, **kwargs)

    def _objection(self, op: Any, args: Any, kwargs: Any) -> str:
        if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prim", "prims"):
            return f"fuser cannot look inside {op}"
        if Tag.data_dependent_output in op.tags:
            return READS_VALUES
        if Tag.inplace_view in op.tags and _is_among(args[0], self.operands):
            return "it changes a tensor's shape in place"
        if str(op.overloadpacket) in STRIDED and _is_among(args[0], self.operands):
            return "it depends on where a tensor lies in memory"
        if op is torch.ops.aten.record_stream.default:
            return "it acts on a tensor's own memory"
        # Outside the plans, random ops keep eager's order, and `backward()` need not repeat them.
        if Tag.nondeterministic_seeded in op.tags and _draws(named_arguments(op, args, kwargs)):
            return "it draws random numbers"
        return ""


def kind_of(step: Step, seen: Observer, *, grows: bool) -> Kind:
    operands, results = seen.operands, tensors_in(step.example)
    name, module = step.name.partition(".")[0], getattr(step.function, "__module__", None)
    if not operands and not results:
        if module in ("_operator", "builtins", "math") or name == "Size" or "sym_" in name:
            return Kind.FREE
        return Kind.LATE if name in _LATE or module == "torch.nn.attention" else Kind.EAGER
    if reason := seen.reason or _why_eager(step, operands, results):
        return _eager(step, reason)
    known = set(map(storage_of, operands))
    # What an op that works in place returns is neither new nor a view.
    given = [storage_of(t) for t in results if not (step.writes and _is_among(t, operands))]
    if (given or step.writes) and len(set(given) - known) == len(given):
        return _eager(step, "it works on state that grows at each call") if grows else Kind.FUSED
    is_view = given and known.issuperset(given) and not step.writes
    if (is_view and name != "autograd_function_apply") or (not given and name in _SIZES):
        return Kind.FREE
    return _eager(step, "its results share memory" if given else "it gives no tensor")


def _eager(step: Step, reason: str) -> Kind:
    _log.info("%s runs in PyTorch: %s", f"{step.place} {step.name}".strip(), reason)
    return Kind.EAGER


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is FakeTensor and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized)


def _why_eager(step: Step, operands: Sequence[Tensor], results: Sequence[Tensor]) -> str:
    tensors = [*operands, *results]
    if _functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0:
        return "it is inside a torch.func transform"
    if not all(map(_is_plain, tensors)):
        return "it has a tensor that is sparse, nested or of a subclass"
    devices = devices_of(operands) | {tensor.device for tensor in results}
    if len(devices) > 1 or any(device.type not in _DEVICES for device in devices):
        return "it is not on a single CPU or GPU"
    new_leaves = (t for t in results if t.requires_grad and t.is_leaf and not t._is_view())
    if step.name in _AUTOGRAD or any(not _is_among(t, operands) for t in new_leaves):
        return "it acts on autograd's graph"
    if isinstance(step.function, nn.Module):
        return "Dynamo did not trace this module"
    parts = step.example if isinstance(step.example, list | tuple) else ()
    if results and not all(part is None or isinstance(part, Tensor) for part in parts):
        return "it gives more than tensors"
    return ""


def devices_of(tensors: Sequence[Tensor]) -> set[torch.device]:
    """As in PyTorch, a scalar on the CPU goes with any device."""
    return {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}


def _draws(arguments: Mapping[str, Any]) -> bool:
    """Dropout, attention and recurrent layers are tagged as random even where they are not."""
    switches = ["train", "training", "dropout", "dropout_p", *["p"] * ("train" in arguments)]
    return all(arguments.get(name) != 0 for name in switches)


def _is_among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in others)
