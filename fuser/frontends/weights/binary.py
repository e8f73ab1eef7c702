"""Reads ranges of a weight file into memory, and turns bytes into tensors."""

import math
import os
import struct
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.ir.scalar import type_name


class BinaryFile:
    """An open file whose ranges are read as copies.

    Nothing is memory-mapped: a map would follow later writes, and crash if the file were truncated.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise FuserError(f"{path} cannot be read: it is not an ordinary file")
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise FuserError(f"{path} cannot be read: {error.strerror}") from None
        weakref.finalize(self, os.close, self.descriptor)
        self.size, self._modified = self._version()

    def span(self, start: int, length: int) -> np.ndarray:
        if min(start, length) < 0 or start + length > self.size:
            raise FuserError(
                f"{self.path} is short: it has {self.size} bytes, and needs {start + length}"
            )
        data = torch.empty(length, dtype=torch.uint8, device="cpu").numpy()  # aligned, for kernels
        done = 0
        while count := os.preadv(self.descriptor, [data[done:].data], start + done):
            done += count
        if done < length or self._version() != (self.size, self._modified):
            raise FuserError(f"{self.path} was overwritten while in use: read the program again")
        return data

    def head(self, length: int) -> bytes:
        """The first `length` bytes, or all of a shorter file."""
        return self.span(0, min(length, self.size)).tobytes()

    def unpack(self, layout: str, start: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.span(start, struct.calcsize(layout)).tobytes())

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


def as_tensor(data: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Little-endian bytes as a tensor that shares them."""
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        raise FuserError(
            f"its data has {len(data)} bytes, but {type_name(dtype)}{list(shape)} takes {needed}"
        )
    if not needed:
        return torch.empty(tuple(shape), dtype=dtype)
    return torch.from_numpy(data).view(dtype).reshape(tuple(shape))


def inside(folder: Path, relative: str) -> Path:
    """The file that a program or an archive in `folder` names. Links may not lead out either."""
    path = _followed(folder, relative)
    if not path.is_relative_to(folder.resolve()):
        raise FuserError(
            f"the weight path {relative!r} leads out of {folder.resolve()}",
            remedy="Put the weights in that folder, or name their file with --weights.",
        )
    return path


def beside(file: Path, relative: str) -> Path:
    """`inside` the folder of `file`. Both may link into one folder, as Hugging Face's do."""
    path = _followed(file.parent, relative)
    return path if path.parent == file.resolve().parent else inside(file.parent, relative)


def _followed(folder: Path, relative: str) -> Path:
    try:
        return (folder / relative).resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise FuserError(f"the weight path {relative!r} cannot be followed: {error}") from None
