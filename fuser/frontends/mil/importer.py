"""Lowers a function's statements in order."""

from collections.abc import Sequence
from typing import Any, get_args, get_origin

import torch

from fuser.errors import FuserError
from fuser.frontends.limits import MALFORMED
from fuser.frontends.mil.constants import Constants, dtype_named
from fuser.frontends.mil.decoders import DECODERS
from fuser.frontends.mil.syntax import Function, Literal, Statement, Type, is_shape_of
from fuser.frontends.mil.table import LOWERINGS, Parameter, parameters_of
from fuser.frontends.oplib import Unsupported
from fuser.frontends.source import Source
from fuser.frontends.trace import Trace
from fuser.ir.nodes import Input, Node, Origin, originating
from fuser.ir.printer import format_type


def faults(statement: Statement) -> list[str]:
    """What fuser does not support of an op."""
    function = LOWERINGS.get(statement.op) or DECODERS.get(statement.op)
    if function is None:
        return [statement.op]
    known = parameters_of(function)
    return [
        f"the parameter `{key}` of {statement.op}"
        for key in statement.arguments
        if key not in known or known[key].supplied
    ]


class Importer:
    """The values of one function, by name, as its statements are lowered."""

    def __init__(self, source: Source, constants: Constants) -> None:
        self.source, self.constants, self.trace = source, constants, constants.trace
        self.values: dict[str, Any] = {}
        self.used: set[str] = set()

    def run(self, function: Function, inputs: Sequence[Input]) -> None:
        self.values |= {node.name: node for node in inputs}
        for statement in function.statements:
            origin = Origin(statement.op, self.source.place(statement.offset))
            try:
                with originating(origin):
                    self._define(statement.results, self._lower(statement))
            except FuserError as error:
                cause = f"{statement.op}: {error.cause}"
                raise FuserError(cause, place=origin.place, remedy=error.remedy) from None
            except Unsupported as reason:
                cause = f"this {statement.op} is not supported: {reason}"
                raise FuserError(cause, place=origin.place) from None
            except MALFORMED as error:
                cause = f"{statement.op} is malformed: its arguments do not fit ({error})"
                raise FuserError(cause, place=origin.place) from error

    def _lower(self, statement: Statement) -> Sequence[Any]:
        function = LOWERINGS.get(statement.op) or DECODERS[statement.op]
        parameters = parameters_of(function)
        first = statement.results[0][0] if statement.results else str(statement.offset)
        arguments = {
            key: self._value(first if key == "val" else f"{first} {key}", written)
            for key, written in statement.arguments.items()
        }
        for key, parameter in parameters.items():
            if parameter.required and not parameter.supplied and key not in arguments:
                raise FuserError(f"it needs the parameter `{key}`")
        if statement.op in DECODERS:
            return self.constants.decoded(function, arguments, statement.results)
        converted = {key: self._as(parameters[key], value) for key, value in arguments.items()}
        for key, parameter in parameters.items():
            if parameter.kind is Trace:
                converted[key] = self.trace
            elif parameter.kind is torch.dtype:
                converted[key] = dtype_named(statement.results[0][1].element)
        results = function(**converted)
        return results if isinstance(results, list | tuple) else [results]

    def _value(self, name: str, written: Any) -> Any:
        if isinstance(written, Literal):
            return self.constants.literal(name, written)
        if isinstance(written, list):
            return [self._value(f"{name} {n}", item) for n, item in enumerate(written)]
        if written not in self.values:
            raise FuserError(f"the value {written} is not defined")
        self.used.add(written)
        return self.values[written]

    def _as(self, parameter: Parameter, value: Any) -> Any:
        kind = parameter.kind
        if get_origin(kind) is list:
            (item,) = get_args(kind)
            parts = value if isinstance(value, list) else [value]
            if item is not Node:
                return [_number(item, n) for part in parts for n in self._known(parameter, part)]
            if parts and all(isinstance(part, Node) for part in parts):
                return parts
        elif kind in (int, float, bool):
            (number,) = self._known(parameter, value)
            return _number(kind, number)
        elif kind is Any or isinstance(value, kind):
            return value
        raise FuserError(f"its `{parameter.name}` is of the wrong kind")

    def _known(self, parameter: Parameter, value: Any) -> list[Any]:
        if not isinstance(value, Node):
            raise FuserError(f"its `{parameter.name}` is not a number or a short list of them")
        return self.trace.numbers(value, parameter.name)

    def _define(self, declared: list[tuple[str, Type]], results: Sequence[Any]) -> None:
        if len(declared) != len(results):
            raise FuserError(f"it has {len(results)} results, but {len(declared)} are named")
        for (name, type), value in zip(declared, results, strict=True):
            if name in self.values:
                raise FuserError(f"the value {name} is defined twice")
            if isinstance(value, Node) and not _has_type(value, type):
                raise FuserError(f"{name} is {format_type(value)}, but is declared as {type}")
            self.values[name] = value


def _number(kind: type, number: Any) -> Any:
    if kind is int and number != int(number):
        raise FuserError(f"{number} is not a whole number")
    return kind(number)


def _has_type(node: Node, type: Type) -> bool:
    return is_shape_of(type, node.shape) and dtype_named(type.element) == node.dtype
