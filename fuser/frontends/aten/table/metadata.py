"""Corrections to PyTorch's fake tensors, for the ops whose types or strides they get wrong.

Strides decide whether a later `reshape` is a view, and so what an in-place op changes. The right
answer depends on the device and the release, so it is found by running the op on dummy data.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuser.compat.pytorch import OpOverload, pytree
from fuser.frontends.aten.table import named_arguments

# The fakes are right for contiguous operands of one type. tests/frontends/aten/test_metadata.py
# looks for other such ops.
_UNRELIABLE = {
    *("roll", "channel_shuffle", "max_unpool2d", "max_unpool3d", "isin", "normal"),
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (2, 3)),
    *("copysign", "floor_divide", "div.Tensor_mode", "div.Scalar_mode", "xlogy", "special_xlog1py"),
    *("heaviside", "logaddexp", "logaddexp2"),
    *("log_sigmoid_forward", "rrelu_with_noise", "native_dropout_backward"),
    *("huber_loss", "soft_margin_loss", "binary_cross_entropy", "nll_loss2d_forward"),
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "_batch_norm_with_update"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
}


class _Metadata(NamedTuple):
    """A tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def as_in_eager(result: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The fake `result` of a call, with the types and the order of axes that eager gives it."""
    name = op.name().removeprefix("aten::")
    if name not in _UNRELIABLE and name.partition(".")[0] not in _UNRELIABLE:
        return result
    arguments = tuple((k, _concrete(v)) for k, v in named_arguments(op, args, kwargs or {}).items())
    tensors = [value for _, value in arguments if isinstance(value, _Metadata)]
    types = {each.dtype for each in tensors if each.dtype.is_floating_point}
    if len(types) < 2 and all(_order(each) == sorted(_order(each)) for each in tensors):
        return result
    # An op that eager refuses here is left for the real call to refuse.
    with contextlib.suppress(RuntimeError, IndexError, TypeError):
        real = iter(_real_results(op, arguments))
        return pytree.tree_map_only(Tensor, lambda fake: _corrected(fake, next(real)), result)
    return result


def _concrete(value: Any) -> Any:
    """Hashable, with the values at which symbols are being traced. It adds no guard."""
    if isinstance(value, Tensor):
        shape, strides = _concrete([value.shape, value.stride()])
        return _Metadata(shape, strides, value.dtype, value.device)
    if isinstance(value, list | tuple):
        return tuple(map(_concrete, value))
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value


def _order(tensor: _Metadata) -> list[int]:
    """The axes that are longer than 1, outermost first."""
    return sorted(
        (a for a, n in enumerate(tensor.shape) if n != 1), key=lambda a: -tensor.strides[a]
    )


@lru_cache(maxsize=256)
def _real_results(op: OpOverload, arguments: tuple[tuple[str, Any], ...]) -> list[_Metadata]:
    def run() -> list[_Metadata]:
        given = dict(arguments)
        for name, value in arguments:
            if isinstance(value, _Metadata):
                shape, strides, dtype, device = value
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                given[name] = tensor.fill_(name not in ("indices", "target"))  # always in range
        if "generator" in given:
            given["generator"] = torch.Generator(device)
        return [_concrete(x) for x in pytree.tree_leaves(op(**given)) if isinstance(x, Tensor)]

    # A new thread is outside every mode of the trace.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _corrected(fake: Any, real: _Metadata) -> Tensor:
    traced, order = _concrete(fake), _order(real)
    if traced.shape != real.shape or (traced.dtype, _order(traced)) == (real.dtype, order):
        return fake
    layout = sorted(range(fake.ndim), key=lambda axis: (-real.strides[axis], axis not in order))
    with fake.fake_mode:
        return torch.empty_permuted(fake.shape, layout, dtype=real.dtype, device=fake.device)
