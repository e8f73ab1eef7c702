"""The values of `dense<...>` and of resources, decoded in bulk."""

import math
import re

import numpy as np
import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.mlir.records import Type
from fuser.ir.index import Shape
from fuser.ir.scalar import FLOATS, type_name

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMMENT = re.compile(r"//[^\n]*")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))
_PUNCTUATION_TO_SPACE = bytes.maketrans(b"[],", b"   ")
_TRUTH = {b"true": b"1", b"false": b"0"}


def from_hex(digits: str) -> Tensor:
    """The bytes of `0x...`."""
    try:
        if not digits.startswith("0x"):
            raise ValueError
        return torch.from_numpy(np.frombuffer(bytearray.fromhex(digits[2:]), np.uint8))
    except ValueError:
        raise FuserError("a constant's data is not `0x` and pairs of hexadecimal digits") from None


def from_bytes(raw: Tensor, type: Type, *, may_repeat: bool = False) -> Tensor:
    """With `may_repeat`, the bytes of one element stand for all."""
    shape, dtype = type.shape, type.dtype
    count = math.prod(shape)
    if dtype == torch.bool and count > 1 and len(raw) == -(-count // 8):
        raw = torch.from_numpy(np.unpackbits(raw.numpy(), count=count, bitorder="little"))
    if len(raw) != count * dtype.itemsize and not (may_repeat and len(raw) == dtype.itemsize):
        raise FuserError(f"{type} needs {count * dtype.itemsize} bytes, but has {len(raw)}")
    if not len(raw):
        return torch.empty(shape, dtype=dtype)
    values = raw != 0 if dtype == torch.bool else raw.view(dtype)
    return _shaped(values, shape)


def from_text(text: str, type: Type) -> Tensor:
    """One number that stands for all, or nested lists of them."""
    shape, dtype = type.shape, type.dtype
    body = _COMMENT.sub("", text).encode()
    words = body.translate(_PUNCTUATION_TO_SPACE).split()
    punctuation = body.translate(None, _NOT_PUNCTUATION)
    if not words and not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    if punctuation:
        fits = len(words) == math.prod(shape) and punctuation == _punctuation(shape)
    else:
        fits = len(words) == 1
    if not fits:
        raise FuserError(f"a constant's {len(words)} values are not laid out as {type} says")
    try:
        values = _floats(words, dtype, b"x" in body) if dtype in FLOATS else _whole(words, dtype)
    except (ValueError, OverflowError):
        raise FuserError(f"a constant holds something that is no {type_name(dtype)}") from None
    return _shaped(values, shape)


def float_from_bits(bits: int, dtype: torch.dtype) -> float:
    if not 0 <= bits < 1 << 8 * dtype.itemsize:
        raise FuserError(f"{bits:#x} is not the bits of a {type_name(dtype)}")
    raw = bytearray(bits.to_bytes(dtype.itemsize, "little"))
    return torch.frombuffer(raw, dtype=dtype).item()


def _shaped(values: Tensor, shape: Shape) -> Tensor:
    return values.view(()).expand(shape) if len(values) == 1 else values.view(shape)


def _punctuation(shape: Shape) -> bytes:
    text = b""
    for size in reversed(shape):
        text = b"[" + b",".join([text] * size) + b"]"
    return text


def _floats(words: list[bytes], dtype: torch.dtype, has_bits: bool) -> Tensor:
    if has_bits:
        values = [float_from_bits(int(w, 16), dtype) if b"x" in w else float(w) for w in words]
    else:
        values = list(map(float, words))
    return torch.from_numpy(np.array(values, np.float64)).to(dtype)


def _whole(words: list[bytes], dtype: torch.dtype) -> Tensor:
    values = [int(_TRUTH.get(word, word), 16 if b"x" in word else 10) for word in words]
    bits = 1 if dtype == torch.bool else 8 * dtype.itemsize
    # A signless integer may be written signed or unsigned.
    if min(values) < -(1 << bits - 1) or max(values) >= 1 << bits:
        raise OverflowError
    if max(values) >= 1 << 63:
        values = [value - (value >> 63 << 64) if value > 0 else value for value in values]
    wide = torch.from_numpy(np.array(values, np.int64))
    return wide != 0 if dtype == torch.bool else wide.to(_SIGNED[dtype.itemsize]).view(dtype)
