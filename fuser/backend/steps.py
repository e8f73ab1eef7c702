"""The steps of a Dynamo graph, with what is known about each."""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fuser.frontends.fallbacks import Autocast, ambient_autocast, autocasting

CPU = torch.device("cpu")


class Kind(enum.Enum):
    # It computes or changes tensors, in a plan.
    FUSED = enum.auto()
    # It makes a view or a Python number. That is free, so it is repeated wherever it is needed.
    FREE = enum.auto()
    # It runs in PyTorch, between two plans.
    EAGER = enum.auto()
    # It runs in PyTorch but has no bearing on a plan, so it can wait for the end of one.
    LATE = enum.auto()


@dataclass(frozen=True)
class Modes:
    grad: bool
    autocast: Autocast

    @staticmethod
    def now() -> Modes:
        return Modes(torch.is_grad_enabled(), ambient_autocast())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """It leaves alone what already holds, as export makes a subgraph of each change."""
        now = Modes.now()
        with (
            nullcontext() if now.grad == self.grad else torch.set_grad_enabled(self.grad),
            nullcontext() if now.autocast == self.autocast else autocasting(self.autocast),
        ):
            yield


@dataclass(eq=False, repr=False)
class Step:
    """A call whose arguments hold other steps, or with no `function`, an input of the graph."""

    name: str
    # A fake tensor, or a number, from the graph's first call.
    example: Any
    kind: Kind = Kind.EAGER
    function: Callable[..., Any] | None = None
    args: Any = ()
    kwargs: Any = field(default_factory=dict)
    modes: Modes = field(default_factory=Modes.now)
    place: str = ""
    device: torch.device | None = None
    # Whether a result required a gradient when it was made.
    learns: bool = False
    # The storages that it changes, each with whether autograd records the change.
    writes: dict[int, bool] = field(default_factory=dict)

    @cached_property
    def operands(self) -> list[Step]:
        return steps_in((self.args, self.kwargs))

    def become(self, function: Callable[..., Any], operands: Mapping[Step, Step]) -> None:
        """Gives the same value in another way, with some of its operands replaced."""
        self.function = function
        self.args, self.kwargs = substituted((self.args, self.kwargs), lambda x: operands.get(x, x))
        vars(self).pop("operands", None)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.example, Tensor)

    @property
    def storage(self) -> int | None:
        return storage_of(self.example) if self.is_tensor else None

    def run(self, values: Mapping[Step, Any]) -> Any:
        assert self.function
        args, kwargs = substituted((self.args, self.kwargs), values.__getitem__)
        return self.function(*args, **kwargs)


def substituted(structure: Any, value_of: Callable[[Step], Any]) -> Any:
    return map_aggregate(structure, lambda x: value_of(x) if isinstance(x, Step) else x)


def steps_in(structure: Any) -> list[Step]:
    found: dict[Step, None] = {}
    substituted(structure, found.setdefault)
    return list(found)


def upstream(roots: Iterable[Step], through: Container[Step]) -> set[Step]:
    """`roots`, and what they read by way of the steps in `through`."""
    found: set[Step] = set()
    waiting = list(roots)
    while waiting:
        if (step := waiting.pop()) not in found:
            found.add(step)
            waiting += step.operands if step in through else ()
    return found


def storage_of(tensor: Tensor) -> int:
    """A number that two tensors share if they share memory, for as long as both live."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)
