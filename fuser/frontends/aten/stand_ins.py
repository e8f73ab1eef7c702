"""What a model is traced on in place of its own tensors, and the way back to those."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from fuser.errors import FuserError
from fuser.frontends.aten.memory import shares_storage
from fuser.frontends.aten.places import placed
from fuser.frontends.aten.scalar_indices import ScalarIndices
from fuser.frontends.aten.scales import Scales
from fuser.frontends.aten.state import ModelState

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_DROPOUTS = (
    *(torch.nn.functional.dropout, torch.dropout),
    *(torch.ops.aten.dropout, torch.ops.aten.dropout.default),
)


class StandIns(TorchFunctionMode):
    """Sees each tensor that the model uses, and puts one on `device` in place of one on `meta`.

    Traced on `meta` itself, a model would lose the values of its literals, and ignore autocast.
    """

    def __init__(self, device: torch.device, state: ModelState) -> None:
        super().__init__()
        self._device, self._fake_mode, self._paths = device, FakeTensorMode(), state.names
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self._used: dict[int, tuple[Tensor, Tensor]] = {}
        self._traced: dict[int, Tensor] = {}
        self.scalar_indices, self._scales = ScalarIndices(), Scales(state)
        # For export, which takes longer over a tensor that it first meets as a constant.
        self.buffers = {
            f"held{n}": self._buffer(t) for n, t in enumerate(state.tensors) if _is_real(t)
        }

    def adopt(self, traced: Mapping[str, Any]) -> None:
        """Takes what export has made of the `buffers`."""
        self._traced = {id(self.original(t)): traced[name] for name, t in self.buffers.items()}
        self._versions = [traced._version for traced in self._traced.values()]

    def fake(self, like: Tensor, strides: tuple[int, ...]) -> Tensor:
        with self._fake_mode:
            device = self._device if like.is_meta else like.device
            return torch.empty_strided(like.shape, strides, dtype=like.dtype, device=device)

    def original(self, stand_in: Tensor) -> Tensor:
        """The model's own tensor, for what export was given in its place."""
        if id(stand_in) in self._originals:
            return self._originals[id(stand_in)][1]
        # Export makes its own alias of a parameter that it meets first, as in `torch.Tensor(p)`.
        own = (tensor for _, tensor in self._originals.values() if _is_same(tensor, stand_in))
        return stand_in if id(stand_in) in self._paths else next(own, stand_in)

    def any_changed(self) -> bool:
        """Whether the model has changed one of its `buffers` in place."""
        with torch._C.DisableTorchFunction():
            return [traced._version for traced in self._traced.values()] != self._versions

    def used_as(self, tensor: Tensor) -> Tensor | None:
        """What the trace has for `tensor`, if the model has used it."""
        return self._used.get(id(tensor), (None, None))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Neither a literal nor what the tracer makes for itself is one of the model's tensors.
        if func is torch.ops.aten.lift_fresh.default or get_proxy_mode() is None:
            return func(*args, **(kwargs or {}))
        with placed(self._paths):
            return self._called(func, args, kwargs)

    def _called(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func == _GET_DATA:  # export loses track of `x.data`
            func = Tensor.detach
        if func == _SET_DATA:
            return _require_same_memory(*self.seen(args))
        if func in _DROPOUTS and _is_idle(*args, **(kwargs or {})):  # export would clone it
            return self.seen(args[0] if args else kwargs["input"])
        if getattr(func, "__name__", "") in ("__getitem__", "__setitem__"):
            return self.scalar_indices.call(func, *self.seen(args))
        if (scale := self._scales.tensor_for(func, args, kwargs)) is not None:
            x = self.seen(args[0])
            return (x.to(scale.dtype) * self.seen(scale)).to(x.dtype)
        return func(*self.seen(args), **self.seen(kwargs or {}))

    def seen(self, value: Any) -> Any:
        """What the trace has in place of `value`."""
        if isinstance(value, list):  # fx has lists and dicts of its own
            return list(map(self.seen, value))
        if isinstance(value, tuple) and not isinstance(value, torch.Size):
            return tuple(map(self.seen, value))
        if isinstance(value, slice):
            return slice(*self.seen((value.start, value.stop, value.step)))
        if isinstance(value, dict):
            return {key: self.seen(item) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._used:
            # The tensor is kept as well, so that no other takes its `id`.
            self._used[id(value)] = value, self._lifted(value) if _is_real(value) else value
        return self._used[id(value)][1]

    def _buffer(self, tensor: Tensor) -> Tensor:
        # Export cannot copy a tensor that was made in inference mode.
        is_faked = tensor.is_meta or tensor.is_inference()
        buffer = self.fake(tensor, tensor.stride()) if is_faked else tensor.detach()
        self._originals[id(buffer)] = buffer, tensor
        return buffer

    def _lifted(self, tensor: Tensor) -> Tensor:
        """Export makes a constant of a tensor that is not among the `buffers`."""
        if id(tensor) in self._traced:
            return self._traced[id(tensor)]
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            constant = tensor.detach()
            if tensor.is_meta:
                # Export refuses constants that are fake. These pages are never touched.
                shape, strides = tensor.shape, tensor.stride()
                constant = tensor.new_empty_strided(shape, strides, device=self._device)
            self._originals[id(constant)] = constant, tensor
        # Fake mode really computes on real tensors: it would alter them, or bake their values in.
        return torch.ops.aten.alias.default(constant)


def _is_same(a: Tensor, b: Tensor) -> bool:
    forms = ((t.shape, t.stride(), t.storage_offset(), t.dtype) for t in (a, b))
    return shares_storage(a, b) and operator.eq(*forms)


def _require_same_memory(old: Tensor, new: Tensor) -> None:
    """`x.data += y` assigns too, and changes nothing by that."""
    if not _is_same(old, new):
        raise FuserError(
            "the model gives a tensor other memory, by assigning to its `data`",
            remedy="Change it in place, with `x.data.copy_(new)`, or assign the attribute itself.",
        )


def _is_idle(input: Tensor, p: float, train: bool = True, training: bool = True, **_: Any) -> bool:
    """Whether a dropout returns its very input."""
    return 0 <= p <= 1 and not (p and train and training)


def _is_real(tensor: Tensor) -> bool:
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    plain = plain and not (tensor.is_quantized or tensor.is_nested)
    return plain and tensor.layout == torch.strided and torch._C._has_storage(tensor)
