"""How a lowering is registered and called.

Its parameters take the op's inputs by position and its attributes by name, so one parameter serves
where an attribute has become an input. An input whose parameter is annotated as a number, or a list
of them, must be known while reading. A keyword parameter `site` is given the `Site`. A lowering
returns its results, or None to leave the op to ONNX's own definition of it.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from fuser.errors import FuserError
from fuser.frontends.trace import Trace
from fuser.ir.nodes import Node

Function = TypeVar("Function", bound=Callable[..., Any])

# ONNX Runtime's own ops are in this domain.
RUNTIME = "com.microsoft."


@dataclass(frozen=True)
class Site:
    """The node being lowered: its opset, and whether it names each of the op's results."""

    trace: Trace
    opset: int
    outputs: tuple[bool, ...]


@dataclass(frozen=True)
class Lowering:
    """A registered function, with the conversion of its arguments."""

    function: Callable[..., Any]

    def takes(self, attribute: str) -> bool:
        parameter = self._parameters.get(attribute)
        return attribute != "site" and parameter is not None and parameter.kind in _BY_NAME

    def takes_input(self, position: int) -> bool:
        return position < len(self._inputs) or self._is_variadic

    def __call__(
        self, site: Site, inputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> Sequence[Any] | None:
        given = {p.name: x for p, x in zip(self._inputs, inputs, strict=False) if x is not None}
        named = {
            name: _converted(self._parameters[name], value, site.trace)
            for name, value in (*given.items(), *attributes.items())
        }
        for name, parameter in self._parameters.items():
            is_required = parameter.kind in _BY_NAME and parameter.default is parameter.empty
            if name == "site":
                named[name] = site
            elif is_required and name not in named:
                raise FuserError(f"it needs `{name}`")
        positional = [named.pop(p.name, p.default) for p in self._inputs]
        rest = inputs[len(positional) :] if self._is_variadic else []
        results = self.function(*positional, *rest, **named)
        return results if isinstance(results, list | tuple | None) else [results]

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]

    @cached_property
    def _is_variadic(self) -> bool:
        return any(p.kind == p.VAR_POSITIONAL for p in self._parameters.values())


_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, Lowering(function)))
        return function

    return register


def _converted(parameter: inspect.Parameter, value: Any, trace: Trace) -> Any:
    kind = parameter.annotation
    kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind  # `X | None`
    item = get_args(kind)[0] if get_origin(kind) is list else kind
    if item in (int, float, bool) and isinstance(value, Node):
        value = trace.numbers(value, parameter.name)
        if item is kind:
            (value,) = value
    elif item not in (int, float, bool, str, Node):
        return value
    items = [value] if item is kind else value
    # A float input may hold an integer, which must keep all its digits.
    accepted = {int: int, float: int | float, bool: int}.get(item, item)
    if not (isinstance(items, list) and all(isinstance(each, accepted) for each in items)):
        raise FuserError(f"its `{parameter.name}` is of the wrong kind")
    return bool(value) if kind is bool else value
