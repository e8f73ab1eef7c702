"""The registry of lowerings, by op name."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fuser.ir.nodes import Node

# None stands for a result that the lowering does not give, which is fine if nothing reads it.
Lowered = Node | Sequence[Node | None]
Lowering = Callable[..., Lowered]
F = TypeVar("F", bound=Callable[..., Any])

# By `name` for every overload of an op, or by `name.overload`, which wins. Ops outside
# `aten` have their namespace in front.
LOWERINGS: dict[str, Lowering] = {}


def lowers(names: str) -> Callable[[F], F]:
    """Registers a function for the ops in `names`, which spaces separate.

    It gets the schema's positional arguments, less those at the end that are None, and the
    keyword-only ones that differ from their defaults. A call that does not fit its signature is
    `Unsupported`.
    """

    def register(function: F) -> F:
        for name in names.split():
            if LOWERINGS.setdefault(name, function) is not function:
                raise ValueError(f"{name} has two lowerings")
        return function

    return register
