"""Lowers an ONNX graph's nodes in order. Functions and subgraphs are inlined."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from fuser.errors import FuserError
from fuser.frontends.limits import (
    DEEPEST_NESTING,
    MALFORMED,
    MOST_OPS,
    TENSOR_LIMIT,
    is_within_tensor_limit,
    too_many_ops,
)
from fuser.frontends.onnx.definitions import (
    Definitions,
    Opsets,
    op_name,
    opsets_of,
    standard_function,
)
from fuser.frontends.onnx.table import Site
from fuser.frontends.onnx.table.sequences import Tensors
from fuser.frontends.onnx.tensors import Storage, Widened, type_named
from fuser.frontends.oplib import Unsupported
from fuser.frontends.source import quoted
from fuser.frontends.trace import Trace
from fuser.ir.nodes import Node, Origin, originating
from fuser.ir.verify import verify_node

# None is an input that is left out. A string says why a result has no value.
Value = Node | Tensors | Widened | str | None


def place_of(file: str, node: NodeProto) -> str:
    return f"{file}, node {quoted(node.name or next(iter(node.output), ''))}"


@dataclass(frozen=True)
class Scope:
    """What the nodes of one graph or function can refer to."""

    opsets: Opsets
    values: MutableMapping[str, Value] = field(default_factory=dict)
    # The calling node's, inside a function.
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    # Makes the names of its weights unique, and the same at every size.
    prefix: str = ""
    depth: int = 0
    # The op that the source shows, inside ONNX's definition of it.
    origin: Origin | None = None

    def __getitem__(self, name: str) -> Value:
        if name and name not in self.values:
            raise FuserError(f"the value {quoted(name)} is not defined before it is used")
        return self.values[name] if name else None


class Importer:
    """One lowering of a model, for one set of input shapes."""

    def __init__(self, file: str, definitions: Definitions, storage: Storage, trace: Trace) -> None:
        self._file, self._definitions, self._storage = file, definitions, storage
        self._trace, self._ops_run = trace, 0

    def run_graph(self, graph: GraphProto, scope: Scope, *inputs: Node) -> list[Node]:
        scope = replace(scope, values=ChainMap({}, scope.values))
        for tensor in graph.initializer:
            with originating(Origin(place=self._file)):
                node = self._storage.node(self._trace, scope.prefix + tensor.name, tensor)
            scope.values[tensor.name] = node
        names = argument_names(graph)
        if len(names) != len(inputs):
            raise FuserError(f"a subgraph takes {len(names)} inputs, but is given {len(inputs)}")
        scope.values.update(zip(names, inputs, strict=True))
        self._run(graph.node, scope)
        return [_tensor(scope[output.name]) for output in graph.output]

    def _run(self, nodes: Sequence[NodeProto], scope: Scope) -> None:
        self._ops_run += len(nodes) + 1
        if self._ops_run > MOST_OPS:
            raise too_many_ops(self._file)
        if scope.depth > DEEPEST_NESTING:
            raise FuserError(f"functions nest deeper than the limit of {DEEPEST_NESTING}")
        for position, node in enumerate(nodes):
            origin = scope.origin or Origin(op_name(node), place_of(self._file, node))
            inner = replace(scope, prefix=f"{scope.prefix}<{position}>", depth=scope.depth + 1)
            try:
                with originating(origin):
                    results = self._lower(_resolved(node, scope), inner, origin)
            except (FuserError, Unsupported, *MALFORMED) as error:
                raise _placed(error, node, origin) from None
            for number, name in enumerate(node.output):
                lacking = f"result {number} of {op_name(node)} is not supported"
                scope.values[name] = results[number] if number < len(results) else lacking

    def _lower(self, node: NodeProto, scope: Scope, origin: Origin) -> Sequence[Value]:
        inputs = [scope[name] for name in node.input]
        if function := self._definitions.local_function(node):
            return self._call(function, node, inputs, scope)
        if faults := self._definitions.faults(node, scope.opsets):
            raise Unsupported(f"fuser does not have {', '.join(faults)}")
        if node.op_type == "Identity":
            return inputs
        if node.op_type == "DequantizeLinear":
            inputs = [x.node if isinstance(x, Widened) else x for x in inputs]
        operands = [x if isinstance(x, Tensors | None) else _tensor(x) for x in inputs]
        if lowering := self._definitions.lowering(node, scope.opsets):
            attributes = {each.name: self._attribute(each, scope) for each in node.attribute}
            site = Site(self._trace, scope.opsets.get("", 0), tuple(map(bool, node.output)))
            results = lowering(site, operands, attributes)
            if results is not None:
                return list(map(_checked, results))
        tensors = [None if x is None else _tensor(x) for x in operands]
        function = standard_function(node, scope.opsets, tensors)
        return self._call(function, node, operands, replace(scope, origin=origin))

    def _call(
        self, function: FunctionProto, node: NodeProto, inputs: Sequence[Value], scope: Scope
    ) -> list[Value]:
        scope = replace(
            scope,
            opsets={**scope.opsets, **opsets_of(function.opset_import)},
            values=dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)),
            attributes={each.name: each for each in (*function.attribute_proto, *node.attribute)},
        )
        self._run(function.node, scope)
        pairs = zip(function.output, node.output, strict=False)
        return [scope[name] if wanted else None for name, wanted in pairs]

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        value, prefix = helper.get_attribute_value(attribute), f"{scope.prefix}{attribute.name}"
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [each.decode() for each in value]
            case AttributeProto.TENSOR:
                return self._storage.node(self._trace, prefix, value)
            case AttributeProto.GRAPH:
                return lambda *inputs: self.run_graph(value, replace(scope, prefix=prefix), *inputs)
        return value


def argument_names(graph: GraphProto) -> list[str]:
    """An input that has an initializer is a weight."""
    stored = {tensor.name for tensor in graph.initializer}
    return [each.name for each in graph.input if each.name not in stored]


def _resolved(node: NodeProto, scope: Scope) -> NodeProto:
    """`node`, with the caller's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        overload=node.overload,
        input=node.input,
        output=node.output,
    )
    for attribute in node.attribute:
        name = attribute.ref_attr_name
        if value := scope.attributes.get(name) if name else attribute:
            resolved.attribute.append(value)
            resolved.attribute[-1].name = attribute.name
    return resolved


def _tensor(value: Value) -> Node:
    if isinstance(value, Widened):
        raise FuserError(f"{type_named(value.type)} is supported only for DequantizeLinear")
    if isinstance(value, Tensors):
        raise FuserError("a sequence is not supported here")
    if not isinstance(value, Node):
        raise FuserError(value or "a value that it needs is left out")
    return value


def _checked(result: Value) -> Value:
    if isinstance(result, Node):
        verify_node(result)
        if not is_within_tensor_limit(result.shape):
            raise FuserError(f"its result is past {TENSOR_LIMIT}")
    return result


def _placed(error: Exception, node: NodeProto, origin: Origin) -> FuserError:
    op = quoted(op_name(node))[1:-1]
    if isinstance(error, Unsupported):
        return FuserError(f"this {op} is not supported: {error}", place=origin.place)
    if not isinstance(error, FuserError):
        cause = f"{op} is malformed: its inputs or attributes do not fit ({error})"
        return FuserError(cause, place=origin.place)
    if error.place:
        return error
    return FuserError(f"{op}: {error.cause}", place=origin.place, remedy=error.remedy)
