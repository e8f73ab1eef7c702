"""The recorder: a dispatch mode that lists the ATen calls that Python makes on fake tensors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import enable_reentrant_dispatch

from fuser.compat import pytorch
from fuser.compat.pytorch import FakeTensor, FakeTensorMode, OpOverload, TorchDispatchMode
from fuser.frontends.aten.table import lowering_of
from fuser.frontends.aten.table.metadata import as_in_eager
from fuser.frontends.fallbacks import ambient_autocast, autocasting, leaves

_aten = torch.ops.aten
_LITERALS = (_aten.lift_fresh.default, _aten.lift_fresh_copy.default)
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


@dataclass(eq=False)
class Slot:
    """A tensor of a trace. `example` is a fake one like it, and `literal` a constant's data."""

    example: Tensor
    literal: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Op:
    """One ATen call, with a `Slot` for each tensor. `place` is the path of its module."""

    target: OpOverload
    args: Any
    kwargs: Any
    # The leaves of its result.
    results: list[Any]
    place: str

    @property
    def operands(self) -> list[Slot]:
        return [x for x in leaves([self.args, [*self.kwargs.values()]]) if isinstance(x, Slot)]


class Recorder(TorchDispatchMode):
    """A recorder of `ops`. Other threads see nothing of it.

    It runs below autograd, so `linear` or `scaled_dot_product_attention` arrives whole, and below
    autocast, whose casts arrive as ops. `lift` gives the fake tensor for a real one.
    """

    def __init__(
        self,
        fake_mode: FakeTensorMode,
        place: Callable[[], str] = str,
        lift: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.fake_mode, self._place, self._lift = fake_mode, place, lift or self._literal
        self.ops: list[Op] = []
        # Each tensor is held, so that no other takes its id.
        self._slots: dict[int, tuple[Tensor, Slot]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with eager_metadata(), self.fake_mode, pytorch.below_autograd(), self:
            yield

    def slot(self, fake: Tensor) -> Slot:
        """The tensor's present slot. One that no op has made is an input."""
        return self._slots[id(fake)][1] if id(fake) in self._slots else self._new_slot(fake)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].fake_device if isinstance(args[0], FakeTensor) else args[0].device
        if op in _LITERALS and not isinstance(args[0], FakeTensor):
            return self._literal(args[0])
        args, kwargs = _map_tensors((args, kwargs or {}), self._faked)
        if op is _aten.detach_.default or _is_idle_dropout(op, args):
            return args[0]
        if autocast := self._inner_autocast(op, args, kwargs):
            with autocasting(autocast), self:
                return op.decompose(*args, **kwargs)
        slots, named = _map_tensors((args, kwargs), self.slot)
        if torch.Tag.inplace_view in op.tags or any(p.is_out for p in op._schema.arguments):
            for slot in Op(op, slots, named, [], "").operands:  # whose shapes it may change
                slot.example = slot.example.detach()
        with pytorch.enable_python_dispatcher() if self.fake_mode.shape_env else nullcontext():
            result = op(*args, **kwargs)
        if op._schema.is_mutable or not (args and result is args[0]):
            results = leaves(_map_tensors(result, self._new_slot)) if op._schema.returns else []
            self.ops.append(Op(op, slots, named, results, self._place()))
        return result

    def _new_slot(self, fake: Tensor) -> Slot:
        if id(fake) in self._slots and (old := self.slot(fake)).example is fake:
            old.example = fake.detach()  # a later op may change its shape in place
        self._slots[id(fake)] = fake, (slot := Slot(fake))
        return slot

    def _faked(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self._lift(tensor)

    def _literal(self, data: Tensor) -> Tensor:
        fake = _aten.lift_fresh.default(data)
        self._new_slot(fake).literal = data
        return fake

    def _inner_autocast(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The autocast state, if it has left this op alone but acts on the ops inside it."""
        if op._schema.is_mutable or op.is_view or not pytorch.composite_of(op):
            return None
        with enable_reentrant_dispatch():
            state = pytorch.is_any_autocast_enabled() and ambient_autocast()
        if not state or any(pytorch.has_kernel(op.name(), _AUTOCAST_KEYS[d]) for d in state):
            return None
        with autocasting(state):
            tensors = leaves([args, op.decompose(*args, **kwargs)])
        floats = {x.dtype for x in tensors if isinstance(x, Tensor) and x.is_floating_point()}
        return None if lowering_of(op) and len(floats) <= 1 else state


def eager_metadata() -> AbstractContextManager[None]:
    """Gives fake results eager's types and strides, where PyTorch's own rules do not."""
    return pytorch.fake_results_through(as_in_eager)


def fake_like(mode: FakeTensorMode, like: Tensor, *layout: Any, device: Any = None) -> Tensor:
    """A fake tensor with memory of its own. `layout` is another shape and other strides."""
    with mode:
        shape, strides = layout or (like.shape, like.stride())
        return torch.empty_strided(shape, strides, dtype=like.dtype, device=device or like.device)


def _map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    return map_aggregate(value, lambda x: function(x) if isinstance(x, Tensor) else x)


def _is_idle_dropout(op: OpOverload, args: Any) -> bool:
    """Eager then returns the very input, and a fake op a copy."""
    return op is _aten.dropout.default and 0 <= args[1] <= 1 and not (args[1] and args[2])
