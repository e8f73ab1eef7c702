"""ONNX's element types, and the tensors that a model stores, in its file or beside it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.limits import MALFORMED, TENSOR_LIMIT, is_within_tensor_limit
from fuser.frontends.onnx.loading import IN_PLACE
from fuser.frontends.source import quoted
from fuser.frontends.trace import Trace
from fuser.frontends.weights import BinaryFile, Missing, as_tensor, beside, inside
from fuser.ir.nodes import Node

_NAMES = {number: name for name, number in TensorProto.DataType.items()}
_DTYPES = {
    "BOOL": torch.bool,
    "FLOAT16": torch.float16,
    "BFLOAT16": torch.bfloat16,
    "FLOAT": torch.float32,
    "DOUBLE": torch.float64,
    **{f"INT{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# Types that only a weight for DequantizeLinear may have, and the types that hold their values.
_WIDENED = {
    **dict.fromkeys(("INT2", "INT4", "UINT2", "UINT4"), torch.int8),
    **{
        name: torch.float16 for name in _NAMES.values() if name.startswith(("FLOAT8E4", "FLOAT8E5"))
    },
    "FLOAT4E2M1": torch.float16,
}


def type_named(number: int) -> str:
    return f"the type {_NAMES.get(number, number)}"


def has_dtype(number: int) -> bool:
    return _NAMES.get(number) in _DTYPES


def can_load(number: int) -> bool:
    return has_dtype(number) or _NAMES.get(number) in _WIDENED


def dtype_of(number: int) -> torch.dtype:
    if not has_dtype(number):
        raise FuserError(f"{type_named(number)} is not supported")
    return _DTYPES[_NAMES[number]]


def number_of(dtype: torch.dtype) -> int:
    return next(number for number, name in _NAMES.items() if _DTYPES.get(name) == dtype)


@dataclass(frozen=True)
class Widened:
    """A stored tensor of a type that kernels lack, such as INT4, held in a wider one."""

    node: Node
    type: int


class Storage:
    """The files that hold a model's tensors. `given` is `--weights`: a folder, or the one file."""

    def __init__(self, file: BinaryFile, given: Path | None) -> None:
        self._model, self._given, self._opened = file.path, given, {IN_PLACE: file}

    def path(self, location: str) -> Path:
        if location == IN_PLACE:
            return self._model
        if self._given is None:
            return beside(self._model, location)
        return inside(self._given, location) if self._given.is_dir() else self._given

    def node(self, trace: Trace, name: str, tensor: TensorProto) -> Node | Widened:
        """A literal if `tensor` was parsed with its values, and otherwise a weight."""
        shape, type = tuple(tensor.dims), tensor.data_type
        if min(shape, default=0) < 0 or not is_within_tensor_limit(shape):
            raise FuserError(f"the shape of {quoted(name)} is negative, or past {TENSOR_LIMIT}")
        dtype = _WIDENED.get(_NAMES.get(type, "")) or dtype_of(type)
        if location_of(tensor) is None:
            node = trace.literal(name, _decoded(tensor, dtype))
        else:
            node = trace.weight(name, shape, dtype, lambda _: self._read(tensor, dtype))
        return node if has_dtype(type) else Widened(node, type)

    def _read(self, tensor: TensorProto, dtype: torch.dtype) -> Tensor:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        if (location := fields["location"]) not in self._opened:
            if not (path := self.path(location)).exists():
                raise Missing(f"there is no file {path}")
            self._opened[location] = BinaryFile(path)
        try:
            file, start = self._opened[location], int(fields.get("offset") or 0)
            data = file.span(start, int(fields.get("length") or file.size - start))
        except ValueError:
            raise FuserError("the offset or length of its data is not a number") from None
        if has_dtype(tensor.data_type):
            return as_tensor(data, tensor.dims, dtype)
        packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
        return _decoded(packed, dtype)


def location_of(tensor: TensorProto) -> str | None:
    """The file that holds its values, or None if they were parsed with it."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    return {entry.key: entry.value for entry in tensor.external_data}["location"]


def _decoded(tensor: TensorProto, dtype: torch.dtype) -> Tensor:
    try:
        values = numpy_helper.to_array(tensor)
    except MALFORMED as error:
        raise FuserError(f"the values of {quoted(tensor.name)} are damaged: {error}") from None
    is_numpy_type = has_dtype(tensor.data_type) and dtype != torch.bfloat16
    return torch.from_numpy(np.array(values, None if is_numpy_type else np.float32)).to(dtype)
