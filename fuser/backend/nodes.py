"""What the backend knows about each node of a Dynamo graph, and how it runs one."""

import enum
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fuser.compat.pytorch import storage_id
from fuser.frontends.aten.recorder import Op, Slot
from fuser.frontends.fallbacks import Autocast, ambient_autocast
from fuser.guards.structure import tensors_in


class Kind(enum.Enum):
    """Where a node runs."""

    FUSED = enum.auto()  # in a plan
    FREE = enum.auto()  # a view or a Python number, which is repeated wherever it is needed
    EAGER = enum.auto()  # in PyTorch, between two plans
    EARLY = enum.auto()  # in PyTorch, ahead of the plan around it if it reads nothing of that
    LATE = enum.auto()  # in PyTorch, after the plan around it: a check, or a change of mode


@dataclass
class Info:
    """What fake propagation found for one node."""

    # Fake tensors and symbolic numbers.
    value: Any = None
    kind: Kind = Kind.EAGER
    grad: bool = field(default_factory=torch.is_grad_enabled)
    autocast: Autocast = field(default_factory=ambient_autocast)
    device: Any = None
    ops: list[Op] = field(default_factory=list)
    # The slots of its tensor operands, as it found them, and of its result.
    slots: dict[fx.Node, Slot] = field(default_factory=dict)
    # The storages that it overwrites.
    writes: set[int] = field(default_factory=set)


def info(node: fx.Node) -> Info:
    return node.meta["fuser"]


def example(node: fx.Node) -> Any:
    """Dynamo's fake value, as the whole graph leaves it."""
    return node.meta.get("example_value")


def requires_grad(node: fx.Node) -> bool:
    is_detached_later = any(user.target == "detach_" for user in node.users)
    return is_detached_later or any(t.requires_grad for t in tensors_in(example(node)))


def storages(nodes: Iterable[fx.Node]) -> set[int]:
    return set(map(storage_id, tensors_in([info(node).value for node in nodes])))


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def place_of(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].partition(".")[2] if paths else ""  # it starts with a Python variable


def run(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return function_of(node)(*args, **kwargs)


def function_of(node: fx.Node) -> Any:
    if isinstance(name := node.target, str):
        return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
    return node.target


def upstream(roots: Iterable[fx.Node], through: Container[fx.Node]) -> set[fx.Node]:
    """`roots`, and what they read by way of the nodes in `through`."""
    found, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes if node in through else ()
    return found
