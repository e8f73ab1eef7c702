"""IREE's parameter archives: a chain of headers, each with a table of named runs of bytes."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.weights.binary import BinaryFile, as_tensor, beside
from fuser.ir.nodes import Weight
from fuser.ir.scalar import type_name

MAGIC = b"IRPA"

# Magic, major version, offset of the next header, entry count, then the offsets of the entry
# table, the metadata and the storage. Offsets count from the header.
_HEADER = "<4sH2x8xQ8xQQ8xQ8xQ8x"
# Size, kind, then the offset and length of the name and of the metadata.
_ENTRY, _ENTRY_SIZE, _ENTRY_ALIGNMENT = "<QI8xQQQQ8x", 60, 16
_SPLAT, _DATA, _EXTERNAL = 1, 2, 3
_TORCH_METADATA = b"PYTORCH:"


@dataclass(frozen=True)
class _Entry:
    """One named run of bytes."""

    metadata: bytes
    # Given the number of bytes wanted, so that a splat never grows past it.
    read: Callable[[int], np.ndarray]


class ParameterArchive:
    """An open `.irpa` file."""

    def __init__(self, file: BinaryFile) -> None:
        self.file, self._external = file, set[str]()
        self.entries = dict(self._entries())

    def external_files(self) -> list[Path]:
        return [self.file.path.parent / relative for relative in self._external]

    def read(self, weight: Weight) -> Tensor:
        entry = self.entries[weight.name]
        _check_description(entry.metadata, weight)
        return as_tensor(entry.read(weight.nbytes), weight.shape, weight.dtype)

    def _entries(self) -> Iterator[tuple[str, _Entry]]:
        base = 0
        while True:
            magic, version, following, count, table, texts, storage = self.file.unpack(
                _HEADER, base
            )
            if (magic, version) != (MAGIC, 0):
                raise FuserError(f"{self.file.path} has no version 0 IRPA header at byte {base}")
            yield from self._table(base + table, count, base + texts, base + storage)
            if not following:
                return
            base += following

    def _table(self, at: int, count: int, texts: int, storage: int) -> Iterator[tuple[str, _Entry]]:
        for _ in range(count):
            size, kind, *spans = self.file.unpack(_ENTRY, at)
            if size < _ENTRY_SIZE:
                raise FuserError(f"{self.file.path} has a damaged entry at byte {at}")
            if kind in (_SPLAT, _DATA, _EXTERNAL):
                name, metadata = self._text(texts, *spans[:2]), self._text(texts, *spans[2:])
                read = self._reader(kind, at + _ENTRY_SIZE, texts, storage)
                yield name.decode(errors="replace"), _Entry(metadata, read)
            at += size + -size % _ENTRY_ALIGNMENT

    def _text(self, texts: int, offset: int, length: int) -> bytes:
        return self.file.span(texts + offset, length).tobytes()

    def _reader(self, kind: int, at: int, texts: int, storage: int) -> Callable[[int], np.ndarray]:
        if kind == _EXTERNAL:
            relative = self._text(texts, *self.file.unpack("<QQ", at)).decode(errors="replace")
            self._external.add(relative)

        def read(wanted: int) -> np.ndarray:
            if kind == _DATA:
                offset, length = self.file.unpack("<QQ", at)
                return self.file.span(storage + offset, length)
            if kind == _EXTERNAL:
                offset, length = self.file.unpack("<16xQQ", at)
                return BinaryFile(beside(self.file.path, relative)).span(offset, length)
            length, pattern, period = self.file.unpack("<Q16sB", at)
            if length != wanted or not period:
                raise FuserError(f"it is a splat of {length} bytes, but {wanted} are needed")
            return np.tile(np.frombuffer(pattern[:period], np.uint8), length // period)

        return read


def _check_description(metadata: bytes, weight: Weight) -> None:
    """Archives hold bare bytes, but those written from PyTorch say what they are."""
    if not metadata.startswith(_TORCH_METADATA):
        return
    try:
        description = json.loads(metadata.removeprefix(_TORCH_METADATA))
        stored = f"{description['dtype']}{description['shape']}"
    except (ValueError, KeyError, TypeError, RecursionError):
        raise FuserError("its description in the archive is damaged") from None
    wanted = f"{type_name(weight.dtype)}{list(weight.shape)}"
    if stored != wanted:
        raise FuserError(f"it is stored as {stored}, but the program needs {wanted}")
