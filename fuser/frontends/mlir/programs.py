"""A `Program` for each public function of an MLIR file."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fuser.errors import FuserError
from fuser.frontends.limits import MOST_OPS, too_many_ops
from fuser.frontends.mlir.interpreter import EndOfText, Interpreter
from fuser.frontends.mlir.module import Function, Module
from fuser.frontends.mlir.parser import parse
from fuser.frontends.mlir.records import Type
from fuser.frontends.mlir.resolver import Resolver
from fuser.frontends.partial import computed
from fuser.frontends.program import Argument, Program
from fuser.frontends.source import Source
from fuser.frontends.trace import Trace
from fuser.frontends.weights import Archive, archive_beside
from fuser.ir import ops
from fuser.ir.nodes import Input, Node


def read_mlir(source: Source, weights: Path | None, *, partial: bool = False) -> list[Program]:
    module = Module(parse(source, partial=partial))
    entries = [f for f in module.functions.values() if f.public and f.body]
    if not entries:
        raise FuserError(
            "the file has no public function, so it holds no tensor program",
            place=source.place(module.others[0].offset if module.others else 0),
        )
    resolver, archive = Resolver(module), Archive(weights or archive_beside(source.path))
    return [_program(function, resolver, archive) for function in entries]


def _program(function: Function, resolver: Resolver, archive: Archive) -> Program:
    assert function.body
    module, summary = resolver.module, resolver.function(function)
    if summary.size > MOST_OPS:
        raise too_many_ops(function.place)
    unsupported = {op.name: module.place(op.offset) for op in module.others} | summary.unsupported
    arguments = []
    for name, type in function.body.arguments:
        if type is None or type.sizes is None or type.element is None:
            unsupported[f"an argument of type {type}"] = function.place
        else:
            arguments.append(Argument(name[1:], type.sizes, type.element, function.place))

    def lower(trace: Trace, inputs: Sequence[Input]) -> list[Node]:
        try:
            results = Interpreter(resolver, trace, archive).call(function, inputs)
            for each in summary.parameters:  # those of branches that these sizes do not take
                with suppress(FuserError):
                    trace.weight(each.parameter or "", each.type.shape, each.type.dtype, archive)
            typed = zip(results, function.result_types, strict=True)
            return [_result(item, type) for value, type in typed for item in _flattened([value])]
        except EndOfText as end:
            return computed([value for value in _flattened(end.unused) if isinstance(value, Node)])
        except FuserError as error:
            place = error.place or function.place
            raise FuserError(error.cause, place=place, remedy=error.remedy) from error.__cause__

    cut = module.file.cut_off
    return Program(
        path=module.file.source.path,
        entry=function.name,
        arguments=tuple(arguments),
        lower=lower,
        unsupported=unsupported,
        notices=(cut.notice,) if cut else (),
        weight_files=archive.files,
    )


def _result(value: Any, type: Type) -> Node:
    if isinstance(value, Node):
        return value
    if not isinstance(value, bool | int | float):
        raise FuserError(f"a result of type {type} is not supported: return tensors")
    natural = {bool: torch.bool, float: torch.float64}.get(value.__class__, torch.int64)
    return ops.full((), value, type.element or natural)


def _flattened(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _flattened(value)
        else:
            yield value
