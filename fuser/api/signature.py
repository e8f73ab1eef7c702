"""What of a call, and of PyTorch's modes, decides its plan."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fuser.api.description import Walk

_precision = torch._C._get_fp32_precision_getter
_STRIDED = torch.strided
_SIMPLE = {type(None), bool, int, str}
_FLAT = {Tensor, torch.nn.Parameter, float, *_SIMPLE}


def call_signature(args: tuple, kwargs: dict[str, Any]) -> tuple[Sequence[Tensor], Hashable]:
    """The call's tensors, and a key that is equal for calls that one plan serves.

    Strides are in it since they decide whether `reshape` copies, and the strides of the results.
    """
    leaves = (*args, *kwargs.values()) if kwargs else args
    kinds = set(map(type, leaves))
    structure: Hashable = tuple(kwargs)
    if kinds != {Tensor}:
        if not kinds <= _FLAT:  # pytrees cost several microseconds
            leaves, structure = pytree.tree_flatten((args, kwargs))  # type: ignore[assignment]
        structure = structure, *[None if isinstance(x, Tensor) else _value(x) for x in leaves]
        leaves = tuple([leaf for leaf in leaves if isinstance(leaf, Tensor)])
    autocast = torch._C._is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    )
    return leaves, (
        structure,
        autocast,
        _precision("cuda", "matmul"),
        _precision("cuda", "conv"),
        torch.get_default_dtype(),
        *[(t.shape, t.layout is _STRIDED and t.stride(), t.dtype, t.device) for t in leaves],
    )


def _value(value: Any) -> Any:
    if type(value) in _SIMPLE:
        return type(value), value
    if type(value) is float:
        return value.hex()
    # Tensors inside an object are read where they lie, so their addresses are part of the key.
    walk = Walk(value, by_any_name=True)
    return walk.description, tuple(map(Tensor.data_ptr, walk.tensors))
