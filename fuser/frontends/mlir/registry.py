"""The registry of lowerings. Every file under `dialects/` is imported on first use.

    @lowers("stablehlo.transpose", renamed={"dims": "permutation"})
    def transpose(site: Site, x: Node, *, permutation: Any) -> Node:
        return ops.permute(x, integers(permutation))

A lowering is called with the `Site`, the operands' values, and the attributes as keywords, in which
each `%value` is replaced by its value too. It returns the result, a tuple of several, or None.
A value is a `Node`, or anything else that the dialects which use it agree on: a Python number for a
size known while reading, a list for a torch list.

The keyword parameters are the attributes that the lowering handles. An op with any other is refused
when the program is read, unless its name has a dot, which in MLIR marks it as discardable.

Nodes get their `Origin` from the caller. A `FuserError` needs no place, as it is given the op's.
The `IndexError` or `TypeError` that a malformed op causes becomes a `FuserError` too. Results
that are nodes are compared with the types that the op states.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, TypeVar

from fuser.frontends.mlir import dialects
from fuser.frontends.mlir.records import Operation

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    """A function that lowers an op, and how the op's syntax maps to its parameters."""

    function: Callable[..., Any]
    # Names, in order, for the custom form's `Operation.positional`.
    positional: Sequence[str] = ()
    # The attribute that each key of the custom form, or of an older version, stands for.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # Attributes that cannot change the result.
    ignored: Iterable[str] = ()
    # Edits a custom form in place, first of all, where the fields above are not enough.
    normalise: Callable[[Operation], None] | None = None

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def handles(self, attribute: str) -> bool:
        parameters = self.signature.parameters
        if attribute in parameters:
            return parameters[attribute].kind == inspect.Parameter.KEYWORD_ONLY
        return any(p.kind == inspect.Parameter.VAR_KEYWORD for p in parameters.values())


_BY_NAME: dict[str, Lowering] = {}
_FAMILIES: dict[str, Callable[[Operation], Lowering | None]] = {}


def lowers(*names: str, **syntax: Any) -> Callable[[Function], Function]:
    """Registers a lowering for the ops `names`. `syntax` sets the other fields of `Lowering`."""

    def register(function: Function) -> Function:
        _BY_NAME.update(dict.fromkeys(names, Lowering(function, **syntax)))
        return function

    return register


def lowers_family(prefix: str, find: Callable[[Operation], Lowering | None]) -> None:
    """`find` is asked about each op under `prefix` that `lowers` did not name. None refuses it."""
    _FAMILIES[prefix] = find


def lowering_named(name: str) -> Lowering | None:
    _import_dialects()
    return _BY_NAME.get(name)


def lowered_names() -> list[str]:
    _import_dialects()
    return list(_BY_NAME)


def lowering_for(op: Operation) -> Lowering | None:
    found = lowering_named(op.name)
    for prefix, find in _FAMILIES.items():
        if found is None and op.name.startswith(prefix):
            found = find(op)
    return found


@cache
def _import_dialects() -> None:
    for module in pkgutil.walk_packages(dialects.__path__, f"{dialects.__name__}."):
        importlib.import_module(module.name)
