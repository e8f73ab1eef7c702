"""Views of a tensor's bytes as elements of another width. Memory is little-endian."""

import torch

from fuser.ir.nodes import Node
from fuser.ir.ops.elementwise import apply, bitcast, cast, mul
from fuser.ir.ops.leaves import iota
from fuser.ir.ops.views import select, unsqueeze

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def unpack(x: Node, itemsize: int) -> Node:
    """The bytes of each element as integers of `itemsize`, along a new last axis."""
    words = unsqueeze(_retyped(x, _INTEGERS[x.dtype.itemsize]), -1)
    if itemsize == x.dtype.itemsize:
        return words
    shifts = mul(iota((x.dtype.itemsize // itemsize,), 0), 8 * itemsize)
    return cast(apply("shr", words, cast(shifts, words.dtype)), _INTEGERS[itemsize])


def pack(parts: Node, dtype: torch.dtype) -> Node:
    """Undoes `unpack`: the last axis of `parts` holds the bytes of one element of `dtype`."""
    word, width = _INTEGERS[dtype.itemsize], 8 * parts.dtype.itemsize
    words = cast(select(parts, -1, 0), word)
    for n in range(1, parts.shape[-1]):
        lower = apply("and", words, (1 << n * width) - 1)
        words = apply("or", lower, apply("shl", cast(select(parts, -1, n), word), n * width))
    return _retyped(words, dtype)


def _retyped(x: Node, dtype: torch.dtype) -> Node:
    """As in PyTorch, a bool is stored as 0 or 1, and any byte but 0 is read as True."""
    return (cast if torch.bool in (x.dtype, dtype) else bitcast)(x, dtype)
