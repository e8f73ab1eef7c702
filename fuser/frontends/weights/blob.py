"""Core ML's `weight.bin`, whose tensors are found by the offset of a record that describes each."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.weights.binary import BinaryFile, as_tensor

_VERSION, _SENTINEL = 2, 0xDEADBEEF
# MIL's name for each type code.
_ELEMENTS = dict(
    enumerate(
        (
            *("fp16", "fp32", "uint8", "int8", "bf16", "int16", "uint16", "int4"),
            *("uint1", "uint2", "uint4", "uint3", "uint6", "int32", "uint32"),
        ),
        start=1,
    )
)
# The types narrower than a byte, which are held in int8 or uint8 once unpacked.
PACKED_BITS = {"int4": 4, **{f"uint{bits}": bits for bits in (1, 2, 3, 4, 6)}}


class BlobFile:
    """An open `weight.bin`."""

    def __init__(self, path: Path) -> None:
        self.file = BinaryFile(path)
        _, version = self.file.unpack("<II", 0)
        if version != _VERSION:
            raise FuserError(f"{path} is not a Core ML weight file of version {_VERSION}")

    def read(self, offset: int, element: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The tensor of MIL type `element` whose record is at `offset`, held as `dtype`."""
        sentinel, code, length, start = self.file.unpack("<IIQQ", offset)
        if sentinel != _SENTINEL:
            raise FuserError(f"{self.file.path} has no tensor at offset {offset}")
        if _ELEMENTS.get(code) != element:
            stored = _ELEMENTS.get(code, f"type code {code}")
            raise FuserError(f"it is stored as {stored}, but the program needs {element}")
        data = self.file.span(start, length)
        if element in PACKED_BITS:
            return unpack_bits(torch.from_numpy(data), PACKED_BITS[element], shape, dtype)
        return as_tensor(data, shape, dtype)


def unpack_bits(data: Tensor, bits: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Integers of `bits` bits, packed lowest bit first with no gaps, as int8 or uint8."""
    count = math.prod(shape)
    needed = -(-count * bits // 8)
    if data.numel() != needed:
        raise FuserError(
            f"its data has {data.numel()} bytes, but {list(shape)} of {bits} bits takes {needed}"
        )
    digits = np.unpackbits(data.numpy(), count=count * bits, bitorder="little").reshape(-1, bits)
    values = torch.from_numpy(np.packbits(digits, axis=1, bitorder="little")).view(dtype)
    # Shifting up and back extends the sign of a signed type.
    return (values << 8 - bits >> 8 - bits).reshape(tuple(shape))
