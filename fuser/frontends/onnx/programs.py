"""A `Program` for an ONNX file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, defs

from fuser.errors import FuserError
from fuser.frontends.limits import MALFORMED, TENSOR_LIMIT, is_within_tensor_limit
from fuser.frontends.onnx.definitions import Definitions, Opsets, opsets_of, subgraphs
from fuser.frontends.onnx.importer import Importer, Scope, argument_names, place_of
from fuser.frontends.onnx.loading import IN_PLACE, load_model
from fuser.frontends.onnx.tensors import (
    Storage,
    can_load,
    dtype_of,
    has_dtype,
    location_of,
    type_named,
)
from fuser.frontends.program import Argument, Program
from fuser.frontends.source import quoted
from fuser.frontends.trace import Trace
from fuser.frontends.weights import BinaryFile
from fuser.ir.nodes import Input, Node


def read_onnx(path: Path, weights: Path | None) -> Program:
    """`weights` is the folder of its external data, or the one file of it."""
    place, file = str(path), BinaryFile(path)
    with _refusing_damage(place):
        model = load_model(file)
        graph, opsets = model.graph, opsets_of(model.opset_import)
        if not graph.output or not opsets:
            raise ValueError("it has no results, or no opset")
        if opsets.get("", 0) > defs.onnx_opset_version():
            cause = f"opset {opsets['']} is newer than the installed onnx package"
            raise FuserError(cause, remedy="Run: pip install --upgrade onnx")
        inventory, storage = _Inventory(place, model), Storage(file, weights)
        inventory.graph(graph, opsets)
        locations = {location_of(tensor) or IN_PLACE for tensor in inventory.tensors} - {IN_PLACE}
        if weights and not weights.is_dir() and len(locations) != 1:
            raise FuserError(
                f"the model names {len(locations)} files of weights, but was given one",
                remedy="Give --weights the folder that holds them, or leave it out.",
            )
        files = list(map(storage.path, locations))
        declared = {each.name: each for each in graph.input}
        inputs = [declared[name] for name in argument_names(graph)]
        arguments = tuple(_argument(each, place) for each in inputs if inventory.is_tensor(each))
        for each in graph.output:
            if each.HasField("type"):
                inventory.is_tensor(each, needs_rank=False)
        result_names = tuple(str(each.name) for each in graph.output)

    def lower(trace: Trace, inputs: Sequence[Input]) -> list[Node]:
        with _refusing_damage(place):
            importer = Importer(place, inventory.definitions, storage, trace)
            results = importer.run_graph(graph, Scope(opsets), *inputs)
            for result, each in zip(results, graph.output, strict=True):
                if (type := each.type.tensor_type.elem_type) and result.dtype != dtype_of(type):
                    raise ValueError(f"the result {quoted(each.name)} is not of {type_named(type)}")
            return results

    return Program(
        path=path,
        entry="main",
        arguments=arguments,
        lower=lower,
        result_names=result_names,
        unsupported=inventory.unsupported,
        weight_files=lambda: files,
    )


class _Inventory:
    """The tensors and the unsupported features of a model, its subgraphs and its functions."""

    def __init__(self, file: str, model: ModelProto) -> None:
        self._file, self.definitions = file, Definitions(model)
        self.unsupported: dict[str, str] = {}
        self.tensors: list[TensorProto] = []
        self._called: set[int] = set()

    def graph(self, graph: GraphProto, opsets: Opsets) -> None:
        if graph.sparse_initializer:
            self.unsupported.setdefault("a sparse initializer", self._file)
        self._store(graph.initializer, self._file)
        self._nodes(graph.node, opsets)

    def is_tensor(self, value: ValueInfoProto, *, needs_rank: bool = True) -> bool:
        type = value.type.tensor_type
        if not value.type.HasField("tensor_type"):
            fault = "an input or a result that is not a tensor"
        elif not has_dtype(type.elem_type):
            fault = type_named(type.elem_type)
        elif needs_rank and not type.HasField("shape"):
            fault = "an input without a rank"
        else:
            return True
        self.unsupported.setdefault(fault, f"{self._file}, {quoted(value.name)}")
        return False

    def _nodes(self, nodes: Sequence[NodeProto], opsets: Opsets) -> None:
        for node in nodes:
            place = place_of(self._file, node)
            if (function := self.definitions.local_function(node)) is None:
                for fault in self.definitions.faults(node, opsets):
                    self.unsupported.setdefault(fault, place)
            elif id(function) not in self._called:
                self._called.add(id(function))
                self._nodes(function.node, {**opsets, **opsets_of(function.opset_import)})
            self._store([each.t for each in node.attribute if each.HasField("t")], place)
            for graph in subgraphs(node):
                self.graph(graph, opsets)

    def _store(self, tensors: Sequence[TensorProto], place: str) -> None:
        self.tensors += tensors
        for tensor in tensors:
            if not can_load(tensor.data_type):
                self.unsupported.setdefault(type_named(tensor.data_type), place)


def _argument(value: ValueInfoProto, place: str) -> Argument:
    type = value.type.tensor_type
    # Exporters also write an open size as -1.
    known = (dim.dim_value if dim.HasField("dim_value") else -1 for dim in type.shape.dim)
    sizes = tuple(size if size >= 0 else None for size in known)
    if not is_within_tensor_limit(sizes):
        raise FuserError(f"the input {quoted(value.name)} is past {TENSOR_LIMIT}")
    return Argument(str(value.name), sizes, dtype_of(type.elem_type), place)


@contextmanager
def _refusing_damage(place: str) -> Iterator[None]:
    try:
        yield
    except FuserError as error:
        raise FuserError(error.cause, place=error.place or place, remedy=error.remedy) from None
    except (DecodeError, *MALFORMED) as error:
        raise FuserError(
            f"this ONNX model is damaged or cut off: {error}",
            place=place,
            remedy="Copy it again, as a binary file, or export it again.",
        ) from None
