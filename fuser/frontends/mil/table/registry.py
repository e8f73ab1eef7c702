"""How a lowering is registered.

Its parameters are the op's, by name, and their annotations say how each is passed: a `Node`, a
`list[Node]`, a `str`, or numbers and lists of them, which must be known while reading. Two are
supplied by the importer instead: a `Trace`, and a `torch.dtype`, which is that of the result.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args

import torch

from fuser.errors import FuserError
from fuser.frontends.trace import Trace

Function = TypeVar("Function", bound=Callable[..., Any])

LOWERINGS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Parameter:
    """A lowering's parameter. `kind` is its annotation, without `| None`."""

    name: str
    kind: Any
    required: bool

    @property
    def supplied(self) -> bool:
        return self.kind in (Trace, torch.dtype)


def lowers(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


@cache
def parameters_of(function: Callable[..., Any]) -> dict[str, Parameter]:
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        kind = parameter.annotation
        if isinstance(kind, UnionType):  # `X | None`
            kind = get_args(kind)[0]
        found[name] = Parameter(name, kind, parameter.default is parameter.empty)
    return found


def require(condition: object, cause: str) -> None:
    if not condition:
        raise FuserError(cause)
