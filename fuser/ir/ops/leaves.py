"""Nodes without operands."""

import math
from collections.abc import Sequence

import torch

from fuser.errors import FuserError
from fuser.ir.index import Index, axes, contiguous_strides
from fuser.ir.nodes import Constant, Fill, Input, Iota, Node, Weight
from fuser.ir.scalar import Scalar, as_element


def argument(name: str, shape: Sequence[int], dtype: torch.dtype) -> Input:
    return Input(name=name, shape=tuple(shape), dtype=dtype)


def weight(name: str, shape: Sequence[int], dtype: torch.dtype) -> Weight:
    """A contiguous weight."""
    return Weight(name=name, shape=tuple(shape), dtype=dtype, strides=contiguous_strides(shape))


def weight_like(name: str, tensor: torch.Tensor) -> Weight:
    """A weight with the layout of `tensor`, which may be on the `meta` device."""
    if tensor.is_neg():
        raise FuserError("it is a lazily negated view", place=name, remedy="Use resolve_neg().")
    return Weight(
        name=name,
        shape=tuple(tensor.shape),
        dtype=tensor.dtype,
        strides=tensor.stride(),
        aligned=tensor.data_ptr() % 16 == 0 and not tensor.is_conj(),
    )


def full(shape: Sequence[int], value: Scalar, dtype: torch.dtype) -> Node:
    return Fill(shape=tuple(shape), dtype=dtype, value=as_element(value, dtype))


def constant(data: torch.Tensor) -> Node:
    if data.numel() <= 1 and not data.is_complex():
        return full(data.shape, data.item() if data.numel() else 0, data.dtype)
    return Constant(
        shape=tuple(data.shape), dtype=data.dtype, data=data.detach().cpu().contiguous()
    )


def index_values(shape: Sequence[int], index: Index, dtype: torch.dtype = torch.int64) -> Node:
    """Integers given by `index`, an expression over `axes(shape)`."""
    if not index.terms or not math.prod(shape):
        return full(shape, index.constant, dtype)
    return Iota(shape=tuple(shape), dtype=dtype, index=index)


def iota(shape: Sequence[int], axis: int, dtype: torch.dtype = torch.int64) -> Node:
    """Integers that count along `axis`."""
    return index_values(shape, axes(tuple(shape))[axis], dtype)
