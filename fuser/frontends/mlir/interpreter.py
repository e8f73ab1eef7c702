"""Lowers a function by running its ops on nodes in place of values. Calls are inlined."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.limits import MALFORMED, MOST_OPS, require_small_constant, too_many_ops
from fuser.frontends.mlir import literals
from fuser.frontends.mlir.module import Function
from fuser.frontends.mlir.records import Elements, Operation, Region, Type, Value
from fuser.frontends.mlir.registry import Lowering
from fuser.frontends.mlir.resolver import Resolver, describe, is_inherent
from fuser.frontends.trace import Trace
from fuser.frontends.weights import Finder
from fuser.ir.nodes import Node, Origin, originating
from fuser.ir.printer import format_type

_RESOURCE_HEADER_BYTES = 4

Scope = MutableMapping[str, Sequence[Any]]


class EndOfText(Exception):
    """The exception that carries the unused values out of a truncated function."""

    def __init__(self, unused: list[Any]) -> None:
        self.unused = unused


@dataclass(frozen=True, slots=True)
class Site:
    """The op being lowered, and what its lowering may ask for.

    `context` is what the enclosing ops passed to `run`, and is None outside any op's region.
    """

    op: Operation
    interpreter: Interpreter
    scope: Scope
    context: Mapping[str, Any] | None

    @property
    def result_type(self) -> Type:
        if not self.op.result_types:
            raise FuserError(f"syntax error: {self.op.name} needs its type after a `:`")
        return self.op.result_types[0]

    @property
    def trace(self) -> Trace:
        return self.interpreter.trace

    @property
    def origin(self) -> Origin:
        return Origin(describe(self.op), self.interpreter.module.place(self.op.offset))

    def run(self, region: Region, arguments: Sequence[Any], **context: Any) -> list[Any]:
        """What the region yields for these arguments. It sees the values defined around it.

        Types are not checked inside, so a body written for scalars may be run on whole tensors.
        """
        inner = {**(self.context or {}), **context}
        return self.interpreter.run(region, arguments, ChainMap({}, self.scope), inner)

    def value(self, value: Value) -> Any:
        """A value defined around this op, such as one that its region uses."""
        return _look_up(self.scope, value)

    def tensor(self, elements: Elements, name: str | None = None) -> Node:
        """The node for a tensor attribute. With a `name` it is a weight, however small."""
        return self.interpreter.tensor(elements, name, self.op)


class Interpreter:
    """One lowering of a module's function, for one set of input shapes."""

    def __init__(self, resolver: Resolver, trace: Trace, archive: Finder) -> None:
        self.module, self.lowerings = resolver.module, resolver.lowerings
        self.trace, self.archive = trace, archive
        # For the values that dialects keep from one op to another, such as globals.
        self.state: dict[Any, Any] = {}
        self.ops_run = 0
        self._scopes: dict[str, str] = {}
        self._tensors: dict[tuple[Elements | str, str | None], Node] = {}

    def call(
        self, function: Function, arguments: Sequence[Any], context: Mapping[str, Any] | None = None
    ) -> list[Any]:
        assert function.body
        if context is None:
            _require_types(arguments, [type for _, type in function.body.arguments], "an argument")
        results = self.run(function.body, arguments, {}, context)
        if len(results) != len(function.result_types):
            wanted = len(function.result_types)
            cause = f"@{function.name} returns {len(results)} values, but declares {wanted}"
            raise FuserError(cause, place=function.place)
        if context is None:
            _require_types(results, function.result_types, "a result", function.place)
        return results

    def run(
        self,
        region: Region,
        arguments: Sequence[Any],
        scope: Scope,
        context: Mapping[str, Any] | None,
    ) -> list[Any]:
        if len(arguments) != len(region.arguments):
            raise FuserError(f"{len(region.arguments)} arguments are given {len(arguments)} values")
        self.ops_run += len(region.operations)
        if self.ops_run > MOST_OPS:
            raise too_many_ops()
        scope.update((name, (x,)) for (name, _), x in zip(region.arguments, arguments, strict=True))
        done = 0
        for op in region.operations:
            try:
                results = self._lower(Site(op, self, scope, context))
            except EndOfText as end:
                end.unused += _unused(region, done, scope, used_by=done + 1)
                raise
            except FuserError:
                if not op.finished:
                    break
                raise
            if op.is_terminator:
                return results
            _define(scope, op, results)
            done += 1
        if region.cut_off:
            raise EndOfText(_unused(region, done, scope, used_by=done))
        raise FuserError("syntax error: a function or region does not end with a return or yield")

    def tensor(self, elements: Elements, name: str | None, op: Operation) -> Node:
        key = elements.resource or elements, name
        if key not in self._tensors:
            self._tensors[key] = self._new_tensor(elements, name, op)
        _require_types([self._tensors[key]], [elements.type], "a constant")
        return self._tensors[key]

    def _new_tensor(self, elements: Elements, name: str | None, op: Operation) -> Node:
        shape, dtype = elements.type.shape, elements.type.dtype
        if elements.parameter is not None:
            if self._scopes.setdefault(elements.parameter, elements.scope) != elements.scope:
                raise FuserError(
                    f"the parameter {elements.parameter!r} is in two scopes, which would share it",
                    remedy="Export the model with one scope.",
                )
            return self.trace.weight(elements.parameter, shape, dtype, self.archive)
        line_and_column = ":".join(self.module.place(op.offset).split(":")[-2:])
        label = name or elements.resource or f"constant at {line_and_column}"
        data = self._data(elements)
        if data is None:
            return self.trace.weight(label, shape, dtype, self.archive)
        # Globals, resources and the archive's keys are separate sets of names.
        if name:
            return self.trace.inline_weight(f"@{name}", data)
        return self.trace.literal(f"<{label}>", data)

    def _data(self, elements: Elements) -> Tensor | None:
        if elements.resource not in self.module.file.resources:
            return elements.data
        require_small_constant(elements.type, elements.type.shape, elements.type.dtype)
        raw = literals.from_hex(self.module.file.resources[elements.resource])
        return literals.from_bytes(raw[_RESOURCE_HEADER_BYTES:].clone(), elements.type)

    def _lower(self, site: Site) -> list[Any]:
        op, origin = site.op, site.origin
        try:
            operands = [_look_up(site.scope, value) for value in op.operands]
            if op.is_terminator:
                return operands
            with originating(origin):
                results = _apply(self.lowerings[op], site, operands)
            if op.states_results and site.context is None:
                _require_types(results, op.result_types, "its result")
            return results
        except FuserError as error:
            if error.place:
                raise
            cause = error.cause if op.name in error.cause else f"{op.name}: {error.cause}"
            raise FuserError(cause, place=origin.place, remedy=error.remedy) from None
        except MALFORMED as error:
            cause = f"{op.name} is malformed: its operands or attributes do not fit ({error})"
            raise FuserError(cause, place=origin.place) from error


def _apply(lowering: Lowering, site: Site, operands: list[Any]) -> list[Any]:
    op = site.op
    attributes = {
        key: _resolved(attribute, site.scope)
        for key, attribute in op.attributes.items()
        if is_inherent(key, lowering)
    }
    returned = lowering.function(site, *operands, **attributes)
    count = op.result_count
    if count == 1 and not (isinstance(returned, tuple) and len(returned) == 1):
        return [returned]
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if count and len(results) != count:
        raise FuserError(f"it has {len(results)} results, but {count} are named")
    return results if count else []


def _resolved(attribute: Any, scope: Scope) -> Any:
    if isinstance(attribute, Value):
        return _look_up(scope, attribute)
    if isinstance(attribute, list):
        return [_resolved(item, scope) for item in attribute]
    return attribute


def _look_up(scope: Scope, value: Value) -> Any:
    try:
        return scope[value.name][value.position]
    except LookupError:
        suffix = f"#{value.position}" if value.position else ""
        raise FuserError(f"the value {value.name}{suffix} is not defined") from None


def _define(scope: Scope, op: Operation, results: list[Any]) -> None:
    start = 0
    for name, count in op.results:
        scope[name] = results[start : start + count]
        start += count


def _require_types(
    values: Sequence[Any], types: Sequence[Type | None], role: str, place: str = ""
) -> None:
    for value, type in zip(values, types, strict=False):
        if not isinstance(value, Node) or type is None or type.sizes is None:
            continue
        sizes = zip(type.sizes, value.shape, strict=False)
        fits = len(type.sizes) == value.rank and all(size in (None, n) for size, n in sizes)
        if not fits or (not type.text.endswith(",unk>") and type.dtype != value.dtype):
            cause = f"{role} is {format_type(value)}, but is declared as {type}"
            raise FuserError(cause, place=place)


def _unused(region: Region, done: int, scope: Scope, used_by: int) -> list[Any]:
    """The results of those of the first `done` ops that none of the first `used_by` uses.

    An op that is used at all is left out: its other results are by-products, such as an argmax.
    """
    used = {value.name for value in _uses(region.operations[:used_by])}
    idle = (op for op in region.operations[:done] if used.isdisjoint(dict(op.results)))
    return [value for op in idle for name, _ in op.results for value in scope[name]]


def _uses(operations: Sequence[Operation]) -> Iterator[Value]:
    for op in operations:
        yield from op.operands
        for region in op.regions:
            yield from _uses(region.operations)
