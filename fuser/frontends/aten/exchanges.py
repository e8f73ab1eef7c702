"""Calls into `torch.distributed`, each as a custom op from tensors to fresh tensors."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fuser.compat.pytorch import pytree

NAMESPACE = "fuser_distributed"

# An op's argument can be text, but not an object. Like calls share an entry.
_exchanges: dict[str, "Exchange"] = {}
# By its number, the work and the memory of each transfer that a thread has started.
_under_way = threading.local()


@dataclass(frozen=True, repr=False)
class Arguments:
    """Those of a call, with `...` for each tensor, and a name for each process group."""

    leaves: list[Any]
    structure: pytree.TreeSpec

    @classmethod
    def of(cls, args: tuple, kwargs: dict[str, Any]) -> "Arguments":
        leaves, structure = pytree.tree_flatten((args, kwargs))
        return cls(list(map(_kept, leaves)), structure)

    def passed_to(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is ... else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return function(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(pytree.tree_unflatten(list(map(_told, self.leaves)), self.structure))


@dataclass(frozen=True)
class Exchange(ABC):
    name: str

    @abstractmethod
    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """It changes none of the tensors."""

    @abstractmethod
    def examples(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Tensors like the results of `run`. Nothing is communicated."""

    def traced(self, tensors: list[Tensor]) -> list[Tensor]:
        """The first tensor is a token, and so is the first result."""
        _exchanges.setdefault(repr(self), self)
        return _op(self.name.lstrip("_"))(tensors, repr(self))


@dataclass(frozen=True)
class Functional(Exchange):
    """A functional collective, and the wait for it."""

    arguments: Arguments
    op: Callable[..., Any]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = pytree.tree_leaves(self.arguments.passed_to(self.op, tensors))
        return list(map(torch.ops._c10d_functional.wait_tensor, results))

    def examples(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        # Fake mode really computes on literals, and on whatever is made from them.
        unknown = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in tensors]
        return pytree.tree_leaves(self.arguments.passed_to(self.op, unknown))


@dataclass(frozen=True)
class Method(Exchange):
    """A method of a process group, and the wait for it. Other ranks may make it uncompiled.

    It overwrites its first `written` tensors. If it only `fills` them, it is given their outlines.
    """

    arguments: Arguments
    group: str
    written: int
    fills: bool

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = self._targets(tensors)
        if work := self._started([*results, *tensors[self.written :]]):
            work.wait()
        return results

    def examples(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._targets(tensors)

    def _targets(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(map(_of_outline if self.fills else Tensor.clone, tensors[: self.written]))

    def _started(self, tensors: Sequence[Tensor]) -> Any:
        group = dist.distributed_c10d._resolve_process_group(self.group)  # type: ignore[arg-type]
        return self.arguments.passed_to(getattr(group, self.name), tensors)


@dataclass(frozen=True)
class Start(Method):
    """A send or a receive, which goes on until the `Wait` of the same number."""

    number: int

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        # The arena may be put to another use meanwhile.
        memory = [*self._targets(tensors), *map(Tensor.clone, tensors[self.written :])]
        vars(_under_way)[str(self.number)] = self._started(memory), memory
        return []

    def examples(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return []


@dataclass(frozen=True)
class Wait(Exchange):
    """It takes the outlines of what is received."""

    number: int

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        work, memory = vars(_under_way).pop(str(self.number))
        work.wait()
        return memory[: len(tensors)]

    def examples(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(map(_of_outline, tensors))


def outline(tensor: Tensor) -> Tensor:
    """It tells a tensor's shape, type and device, and has no elements to compute."""
    return tensor.new_empty((0, *tensor.shape))


def _of_outline(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape[1:])


@functools.cache
def _op(name: str) -> Any:
    def run(tensors: list[Tensor], call: str) -> list[Tensor]:
        return [tensors[0].new_empty(0), *_exchanges[call].run(tensors[1:])]

    def examples(tensors: list[Tensor], call: str) -> list[Tensor]:
        return [tensors[0].new_empty(0), *_exchanges[call].examples(tensors[1:])]

    # Tracing really runs any op but a random one, if its operands are literals.
    schema, tags = "(Tensor[] tensors, str call) -> Tensor[]", torch.Tag.nondeterministic_seeded
    torch.library.define(f"{NAMESPACE}::{name}", schema, tags=tags)
    torch.library.impl(f"{NAMESPACE}::{name}", "default", run)
    torch.library.register_fake(f"{NAMESPACE}::{name}", examples)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _kept(leaf: Any) -> Any:
    if isinstance(leaf, dist.ProcessGroup):
        return leaf.group_name
    if isinstance(leaf, torch.SymInt):
        return int(leaf)
    return ... if isinstance(leaf, Tensor) else leaf


def _told(value: Any) -> Any:
    """What sets an argument apart, where its `repr` is only an address."""
    if isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType):
        return value.__getstate__()
    if type(value).__name__.endswith("Options"):
        return {name: _told(getattr(value, name)) for name in dir(value) if name[0] != "_"}
    return value
