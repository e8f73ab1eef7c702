"""Finds what defines each node: a lowering, one of the model's functions, or one of ONNX's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, defs, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from fuser.errors import FuserError
from fuser.frontends.onnx.table import LOWERINGS, Lowering
from fuser.frontends.onnx.tensors import number_of
from fuser.frontends.source import quoted
from fuser.ir.nodes import Node

# The lowerings follow each op's definitions from the first of these opsets to the second.
OLDEST_OPSET, NEWEST_OPSET = 11, 29

Opsets = Mapping[str, int]


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> Opsets:
    return {_domain(each.domain): each.version for each in imports}


def op_name(node: NodeProto) -> str:
    return ".".join(filter(None, [_domain(node.domain), node.op_type]))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class Definitions:
    """The ops that one model can use."""

    def __init__(self, model: ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def local_function(self, node: NodeProto) -> FunctionProto | None:
        """The model's own definition, unless it is of a standard op."""
        if not _domain(node.domain) and defs.has(node.op_type):
            return None
        return self._functions.get((node.domain, node.op_type, node.overload))

    def lowering(self, node: NodeProto, opsets: Opsets) -> Lowering | None:
        return None if self._lowering_faults(node, opsets) else LOWERINGS[op_name(node)]

    def faults(self, node: NodeProto, opsets: Opsets) -> list[str]:
        """What fuser does not support of a node that calls none of the model's functions."""
        schema = _schema(node.op_type, _domain(node.domain), opsets.get(_domain(node.domain), 0))
        if schema and (schema.has_function or schema.has_context_dependent_function):
            unknown = (each.name for each in node.attribute if each.name not in schema.attributes)
            return [f"the attribute {quoted(name)} of {node.op_type}" for name in unknown]
        return self._lowering_faults(node, opsets)

    def _lowering_faults(self, node: NodeProto, opsets: Opsets) -> list[str]:
        name, domain = op_name(node), _domain(node.domain)
        if name not in LOWERINGS:
            return [quoted(name)[1:-1]]
        schema = _schema(node.op_type, domain, opsets.get(domain, 0))
        oldest = _schema(node.op_type, domain, OLDEST_OPSET)
        version, least = (each.since_version if each else 0 for each in (schema, oldest))
        if not least <= version <= NEWEST_OPSET:
            return [f"{name} as opset {opsets.get(domain)} defines it"]
        lowering = LOWERINGS[name]
        unknown = (each.name for each in node.attribute if not lowering.takes(each.name))
        extra = (at for at, used in enumerate(node.input) if used and not lowering.takes_input(at))
        return [
            *(f"the attribute {quoted(attribute)} of {name}" for attribute in unknown),
            *(f"input {position} of {name}" for position in extra),
        ]


def standard_function(
    node: NodeProto, opsets: Opsets, inputs: Sequence[Node | None]
) -> FunctionProto:
    """ONNX's own definition of `node` in simpler ops, with its attributes' defaults."""
    version = opsets.get(_domain(node.domain), 0)
    schema = _schema(node.op_type, _domain(node.domain), version)
    if schema is None:
        raise FuserError(f"opset {version} does not have it")
    # ONNX's builders are native code, and count on a node that fits its schema.
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, declared in schema.attributes.items():
        if (
            given.get(name, None if declared.required else declared.type.value)
            != declared.type.value
        ):
            raise FuserError(f"its attribute `{name}` is absent, or of the wrong kind")
    if (
        not schema.min_input <= len(inputs) <= schema.max_input
        or None in inputs[: schema.min_input]
    ):
        raise FuserError(f"it does not take these {len(inputs)} inputs")
    if schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, version)
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), list(map(_serialised_type, inputs))
            )
        except (InferenceError, ValidationError, defs.SchemaError) as error:
            raise FuserError(str(error)) from None
    else:
        version = _nearest(schema.function_opset_versions, version)
        text = schema.get_function_with_opset_version(version)
    if not (function := FunctionProto.FromString(text)).node:
        raise FuserError("ONNX does not define it for these inputs and attributes")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


@cache
def _schema(op: str, domain: str, version: int) -> Any:
    """Its `OpSchema`, or None. The package's stubs lack most of that class."""
    return defs.get_schema(op, version, domain) if defs.has(op, version, domain) else None


def _nearest(versions: Sequence[int], version: int) -> int:
    return max((each for each in versions if each <= version), default=min(versions))


def _serialised_type(x: Node | None) -> bytes:
    if x is None:
        return b""
    return helper.make_tensor_type_proto(number_of(x.dtype), x.shape).SerializeToString()
