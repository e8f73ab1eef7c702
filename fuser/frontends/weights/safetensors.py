"""`.safetensors` files, and the index of a model that is sharded into several.

The library's own reader maps the file, so it would hold each weight twice while it is copied.
"""

import json
from pathlib import Path

import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.limits import MALFORMED
from fuser.frontends.weights.binary import BinaryFile, as_tensor, beside
from fuser.ir.nodes import Weight

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_LONGEST_HEADER = 100_000_000  # as the format has it


class Safetensors:
    """An open `.safetensors` file."""

    def __init__(self, file: BinaryFile) -> None:
        self.file = file
        try:
            (length,) = file.unpack("<Q", 0)
            if length > _LONGEST_HEADER:
                raise ValueError("it has no header")
            self.entries = dict(json.loads(file.span(8, length).tobytes()))
        except (FuserError, *MALFORMED) as error:
            cause = f"{file.path} is not a whole .safetensors or .irpa file: {error}"
            raise FuserError(cause) from None
        self._start = 8 + length

    def external_files(self) -> list[Path]:
        return []

    def read(self, weight: Weight) -> Tensor:
        entry = self.entries[weight.name]
        try:
            if entry["dtype"] not in _DTYPES:
                raise FuserError(f"it is stored as {entry['dtype']!r}, which is not supported")
            begin, end = entry["data_offsets"]
            data = self.file.span(self._start + begin, end - begin)
            return as_tensor(data, entry["shape"], _DTYPES[entry["dtype"]])
        except MALFORMED:
            raise FuserError(f"its description in {self.file.path} is damaged") from None


def is_index(file: BinaryFile) -> bool:
    """Whether the file is JSON. A header's length has zeros in it, and JSON has none."""
    head = file.head(64)
    return b"\0" not in head and head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")


def shards(index: BinaryFile) -> list[Path]:
    """The files that a `model.safetensors.index.json` names."""
    try:
        names = json.loads(index.head(_LONGEST_HEADER))["weight_map"].values()
        return [beside(index.path, name) for name in dict.fromkeys(names)]
    except MALFORMED:
        raise FuserError(f"{index.path} is not an index of shards, with a `weight_map`") from None
