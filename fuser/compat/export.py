"""PyTorch's deserialiser of exported programs, without the archive reader around it."""

from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram


def deserialise(
    program: dict[str, Any], state: dict[str, Any], constants: dict[str, Any]
) -> ExportedProgram:
    """`program` is a .pt2's JSON. PyTorch evaluates parts of it, so it must have been checked."""
    parsed = serialize._dict_to_dataclass(schema.ExportedProgram, program)
    return serialize.ExportedProgramDeserializer().deserialize(parsed, state, constants)


def stored_dtype(number: int) -> torch.dtype:
    return serialize.deserialize_scalar_type(schema.ScalarType(number))
