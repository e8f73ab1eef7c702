"""The function mode that gives a traced model fake tensors in place of its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fuser.compat import pytorch
from fuser.compat.pytorch import FakeTensor, FakeTensorMode
from fuser.errors import NotOnePlan
from fuser.frontends.aten.memory import Layout
from fuser.frontends.aten.recorder import fake_like
from fuser.frontends.aten.scalar_indices import ScalarIndices
from fuser.frontends.aten.scales import Scales
from fuser.frontends.fallbacks import leaves

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

# What a fake tensor would answer for itself, and not for the real one.
_NOT_FAKED = {
    **dict.fromkeys((Tensor.data_ptr, Tensor.set_, Tensor.untyped_storage), "memory"),
    Tensor.grad.__get__: "gradient",  # type: ignore[union-attr]
}


class Substitution(TorchFunctionMode):
    """A mode that swaps each real tensor for a fake one as it is used. The model is not touched.

    One on `meta` is faked on `device`: there a model would lose its literals, and ignore autocast.
    """

    def __init__(
        self,
        fake_mode: FakeTensorMode,
        device: torch.device,
        scales: Scales,
        on_new_fake: Callable[[Tensor, Tensor], None],
    ) -> None:
        super().__init__()
        self._fake_mode, self._device, self._scales = fake_mode, device, scales
        self.scalar_indices = ScalarIndices()
        # Each real tensor with its fake, by the id of the real one.
        self._fakes: dict[int, tuple[Tensor, Tensor]] = {}
        self._reals: dict[int, Tensor] = {}
        self._on_new_fake = on_new_fake

    def fake_of(self, real: Tensor) -> Tensor:
        if id(real) not in self._fakes:
            fake = self.new_fake(real)
            self._fakes[id(real)], self._reals[id(fake)] = (real, fake), real
            with pytorch.without_modes():
                self._on_new_fake(real, fake)
        return self._fakes[id(real)][1]

    def new_fake(self, real: Tensor, *layout: Any) -> Tensor:
        with pytorch.without_modes():
            _require_plain(real)
            device = self._device if real.is_meta else real.device
            fake = fake_like(self._fake_mode, real, *layout, device=device)
            return fake.requires_grad_(real.requires_grad)

    def require_same_layouts(self) -> None:
        """A plan can change a weight's values, but not its shape or its `requires_grad`."""
        for real, fake in self._fakes.values():
            with pytorch.without_modes():
                forms = [(t.shape, t.stride(), t.requires_grad) for t in (real, fake)]
            if forms[0] != forms[1]:
                raise NotOnePlan("the model changes a weight's shape, or whether it is trained")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        scale = self._scales.tensor_for(func, args, kwargs)
        args, kwargs = self.faked(args), self.faked(kwargs or {})
        if scale is not None:
            return (args[0].to(scale.dtype) * self.fake_of(scale)).to(args[0].dtype)
        if func is torch.tensor and any(isinstance(x, torch.SymInt) for x in leaves(args)):
            func = pytorch.tensor_of_symbols
        if func == _SET_DATA:
            return _require_same_memory(*args)
        if func in _NOT_FAKED:
            raise NotOnePlan(f"the model uses a tensor's {_NOT_FAKED[func]}")
        if getattr(func, "__name__", "") in ("__getitem__", "__setitem__"):
            return self.scalar_indices.call(func, *args)
        # `self.total += x` must assign the buffer itself, and not its fake.
        return self._reals.get(id(result := func(*args, **kwargs)), result)

    def faked(self, value: Any) -> Any:
        """The value with fakes in place of the real tensors in it."""
        if isinstance(value, Tensor):
            is_traced = isinstance(value, FakeTensor) or pytorch.is_functorch_wrapper(value)
            return value if is_traced else self.fake_of(value)
        if isinstance(value, list):
            return list(map(self.faked, value))
        if isinstance(value, tuple) and not isinstance(value, torch.Size):
            return tuple(map(self.faked, value))
        if isinstance(value, slice):
            return slice(*self.faked((value.start, value.stop, value.step)))
        if isinstance(value, dict):
            return {key: self.faked(item) for key, item in value.items()}
        return value


def _require_plain(tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise NotOnePlan("a weight is lazy, and has no shape yet", remedy="Call the model first.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NotOnePlan("a tensor is sparse, nested or quantised", remedy="Use dense tensors.")
    if pytorch.overrides_ops(type(tensor)):
        raise NotOnePlan(f"a tensor is of the subclass {type(tensor).__name__}")


def _require_same_memory(old: Tensor, new: Tensor) -> None:
    """`x.data += y` assigns too, and changes nothing by that."""
    if not (pytorch.shares_storage(old, new) and Layout.of(old) == Layout.of(new)):
        raise NotOnePlan(
            "the model gives a tensor other memory, by assigning to its `data`",
            remedy="Change it in place, with `x.data.copy_(new)`.",
        )
