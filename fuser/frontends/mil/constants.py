"""Literals, the weight files that they point into, and the weights that are decoded from them."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.fallbacks import leaves
from fuser.frontends.limits import MALFORMED, require_small_constant
from fuser.frontends.mil.syntax import Blob, Function, Literal, Type
from fuser.frontends.trace import Trace
from fuser.frontends.weights import Finder, Missing, inside
from fuser.frontends.weights.blob import PACKED_BITS, BlobFile
from fuser.ir.index import Shape
from fuser.ir.nodes import Node, Weight
from fuser.ir.scalar import FLOATS

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "bool": torch.bool,
    **{f"int{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32)},
    **{name: torch.uint8 if name.startswith("u") else torch.int8 for name in PACKED_BITS},
}
_MODEL_FOLDER = "@model_path/"


def dtype_named(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise FuserError(f"the type {name} is not supported")
    return DTYPES[name]


def constant_type(type: Type) -> tuple[Shape, torch.dtype]:
    if type.kind != "tensor" or None in type.sizes:
        raise FuserError(f"a constant of type {type} is not supported")
    shape, dtype = tuple(size or 0 for size in type.sizes), dtype_named(type.element)
    require_small_constant(type, shape, dtype)
    return shape, dtype


class WeightFiles:
    """Finds the files that a program in `folder` names.

    `given` is a folder to look in instead, or the file to use where the program names only one.
    """

    def __init__(self, folder: Path, given: Path | None) -> None:
        self._folder = given if given and given.is_dir() else folder
        self._only = given if given and not given.is_dir() else None
        self._paths: dict[str, Path] = {}
        self._opened: dict[Path, BlobFile] = {}

    def path(self, named: str) -> Path:
        if named not in self._paths:
            if self._only and self._paths:
                raise FuserError(
                    "the program names several weight files, but was given one",
                    remedy="Give --weights the folder that holds `weights/`.",
                )
            relative = named.removeprefix(_MODEL_FOLDER)
            self._paths[named] = self._only or inside(self._folder, relative)
        return self._paths[named]

    def open(self, path: Path) -> BlobFile:
        if path not in self._opened:
            if not path.exists():
                raise Missing(f"there is no file {path}")
            self._opened[path] = BlobFile(path)
        return self._opened[path]

    def named_by(self, function: Function) -> set[Path]:
        """The files that the function's constants point into."""
        written = leaves([list(each.arguments.values()) for each in function.statements])
        blobs = (x.value for x in written if isinstance(x, Literal) and isinstance(x.value, Blob))
        return {self.path(_string(blob.fields["path"])) for blob in blobs if "path" in blob.fields}


class Constants:
    """Makes the nodes for a function's literals and decoded weights."""

    def __init__(self, trace: Trace, files: WeightFiles) -> None:
        self.trace, self.files = trace, files

    def literal(self, name: str, literal: Literal) -> Node | str:
        if literal.type == Type("tensor", "string"):
            return _string(literal)
        shape, dtype = constant_type(literal.type)
        if not isinstance(literal.value, Blob):
            return self.trace.literal(name, _inline(literal, shape, dtype))
        fields = literal.value.fields
        if sorted(fields) != ["offset", "path"]:
            raise FuserError("a BLOBFILE has a `path` and an `offset`, and nothing else")
        path, offset = self.files.path(_string(fields["path"])), int(fields["offset"].value)
        if offset < 0:
            raise FuserError("a BLOBFILE's offset is negative")

        def find(_: Weight) -> Tensor:
            return self.files.open(path).read(offset, literal.type.element, shape, dtype)

        return self.trace.weight(name, shape, dtype, find)

    def decoded(
        self, decode: Callable[..., Any], arguments: dict[str, Any], results: list[tuple[str, Type]]
    ) -> list[Node]:
        """Weights that `decode` computes from constants, when a run first needs them."""
        for value in arguments.values():
            if isinstance(value, Weight):  # only the decoded values are kept
                self.trace.stored.pop(value.name, None)

        @cache
        def values() -> list[Tensor]:
            loaded = {key: self._load(value) for key, value in arguments.items()}
            try:
                decoded = decode(**loaded)
            except MALFORMED as error:
                raise FuserError(f"the data that it is decoded from do not fit ({error})") from None
            return list(decoded) if isinstance(decoded, tuple) else [decoded]

        def finder(position: int) -> Finder:
            def find(_: Weight) -> Tensor:
                decoded = values()
                if len(decoded) != len(results):
                    raise FuserError(f"its op has {len(decoded)} results, not {len(results)}")
                return decoded[position].contiguous()

            return find

        return [
            self.trace.weight(name, *constant_type(type), finder(position))
            for position, (name, type) in enumerate(results)
        ]

    def _load(self, value: Any) -> Any:
        if isinstance(value, Weight):
            return self.trace.find(value)
        loaded = self.trace.value_of(value) if isinstance(value, Node) else value
        if loaded is None:
            raise FuserError("it is decoded from something that is not a constant")
        return loaded


def _string(literal: Literal) -> str:
    if not (isinstance(literal.value, str) and literal.value.startswith('"')):
        raise FuserError("a string is not in quotes")
    return literal.value[1:-1]


def _inline(literal: Literal, shape: Shape, dtype: torch.dtype) -> Tensor:
    words = list(_words(literal.value))
    if len(words) != math.prod(shape):
        raise FuserError(f"a constant of type {literal.type} has {len(words)} values")
    try:
        if dtype == torch.bool:
            values: list[Any] = [{"true": True, "false": False}[word] for word in words]
        elif dtype in FLOATS:
            values = [float.fromhex(word) if "x" in word else float(word) for word in words]
        else:
            values = list(map(int, words))
            limits = torch.iinfo(dtype)
            if values and not limits.min <= min(values) <= max(values) <= limits.max:
                raise ValueError
        return torch.tensor(values, dtype=dtype).reshape(shape)
    except (KeyError, OverflowError, TypeError, ValueError):
        raise FuserError(f"a constant holds something that is no {literal.type.element}") from None


def _words(value: Any) -> Iterator[Any]:
    if not isinstance(value, list | tuple):
        yield value
    elif value and isinstance(value[0], list):
        for row in value:
            yield from _words(row)
    else:
        yield from value
