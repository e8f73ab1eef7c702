"""Parses an ONNX file, but leaves its large weights on disk.

Protobuf would copy them twice. So the three messages that lead to them are walked here, and each
such weight is described as external data that lies in the model's own file.
"""

from collections.abc import Callable
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto

from fuser.frontends.weights import BinaryFile

# The `location` of data that is in the model's own file.
IN_PLACE = ""

_LARGEST_PARSED = 1024
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_LONGEST_VARINT = 10


def load_model(file: BinaryFile) -> ModelProto:
    model = ModelProto()

    def graph(start: int, end: int) -> None:
        _merge(model.graph, file, start, end, GraphProto.INITIALIZER_FIELD_NUMBER, initializer)

    def initializer(start: int, end: int) -> None:
        tensor = model.graph.initializer.add()
        spans: list[tuple[int, int]] = []
        number = TensorProto.RAW_DATA_FIELD_NUMBER
        _merge(tensor, file, start, end, number, lambda *span: spans.append(span))
        if spans and tensor.data_location != TensorProto.EXTERNAL:
            (start, end), tensor.data_location = spans[-1], TensorProto.EXTERNAL
            for key, value in (("location", IN_PLACE), ("offset", start), ("length", end - start)):
                tensor.external_data.add(key=key, value=str(value))

    _merge(model, file, 0, file.size, ModelProto.GRAPH_FIELD_NUMBER, graph)
    return model


def _merge(
    message: Any, file: BinaryFile, at: int, end: int, number: int, take: Callable[[int, int], None]
) -> None:
    """Parses a range into `message`, but gives each long field with that `number` to `take`."""
    parsed = at
    while at < end:
        head = file.span(at, min(2 * _LONGEST_VARINT, end - at)).tobytes()
        tag, used = _varint(head, 0)
        kind, length = tag & 7, 0
        if kind in (_VARINT, _LENGTH_DELIMITED):
            value, used = _varint(head, used)
            length = value if kind == _LENGTH_DELIMITED else 0
        elif kind in _FIXED_BYTES:
            used += _FIXED_BYTES[kind]
        else:
            raise ValueError(f"byte {at} starts no field")
        following = at + used + length
        if following > end:
            raise ValueError(f"the field at byte {at} runs past the end")
        if tag >> 3 == number and length > _LARGEST_PARSED:
            message.MergeFromString(file.span(parsed, at - parsed).tobytes())
            take(at + used, following)
            parsed = following
        at = following
    message.MergeFromString(file.span(parsed, end - parsed).tobytes())


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise ValueError("a number does not end")
