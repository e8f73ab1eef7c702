"""A call's signature: what of its arguments, and of PyTorch's modes, decides its plan."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.compat.pytorch import fp32_precision, function_mode_count, is_any_autocast_enabled
from fuser.compat.pytorch import function_modes as active_function_modes
from fuser.guards.structure import Flattened, unflatten

Call = tuple[tuple, dict[str, Any]]

_STRIDED = torch.strided
_TENSOR = {Tensor}
_FLAT = {Tensor, type(None), bool, int, str}


def call_signature(
    args: tuple,
    kwargs: dict[str, Any],
    device: Any = None,
    getters: Sequence[Callable[[], Hashable]] = (),
) -> tuple[Sequence[Tensor], Hashable]:
    """The call's tensors, and a key that is equal for calls that one plan serves.

    Strides are in it since they decide whether `reshape` copies, and the strides of the results.
    `getters` give those of PyTorch's other modes that the model reads.
    """
    tensors: Any = (*args, *kwargs.values()) if kwargs else args
    kinds = set(map(type, tensors))
    if kinds == _TENSOR:
        structure: Any = tuple(kwargs)
    elif kinds <= _FLAT:  # flattening costs several microseconds
        structure = tuple(kwargs), *[type(x) is Tensor or (type(x), x) for x in tensors]
        tensors = [x for x in tensors if type(x) is Tensor]
    else:
        tensors = Flattened((args, kwargs))
        structure = tensors.spec, *map(type, tensors)
    return tensors, (
        structure,
        len(tensors) > 1 and len(set(map(id, tensors))) < len(tensors) and _repeats(tensors),
        device,
        modes(),
        tuple([get() for get in getters]) if getters else (),
        *[
            (t.shape, t.layout is _STRIDED and t.stride(), t.dtype, t.device, t.requires_grad)
            for t in tensors
        ],
    )


def modes() -> Hashable:
    """The switches of PyTorch that bear on every op."""
    return (
        is_any_autocast_enabled()
        and tuple(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
        ),
        function_mode_count()
        and tuple((type(m), getattr(m, "device", None)) for m in active_function_modes()),
        fp32_precision("cuda", "matmul"),
        fp32_precision("cuda", "conv"),
        torch.get_default_dtype(),
    )


def with_tensors(call: Call, tensors: Sequence[Tensor]) -> Call:
    """A copy of the call around other tensors. One that was passed twice still is."""
    flat = Flattened(call)
    return unflatten(flat.spec, [tensors[first] for first in _repeats(flat)])


def _repeats(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """For each tensor, the position at which it first comes."""
    firsts: dict[int, int] = {}
    return tuple(firsts.setdefault(id(tensor), n) for n, tensor in enumerate(tensors))
