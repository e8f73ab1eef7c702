"""Attributes that a module changes as it runs: `self.steps += 1`, or a first `self.hidden = x`.

A compiled call runs no Python, so it cannot change them. That matters if the graph follows them.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from fuser.frontends.aten.patching import patched_in_this_thread

Attributes = Mapping[tuple[nn.Module, str], Any]


def attributes_of(root: nn.Module) -> Attributes:
    return {
        (module, name): value for module in root.modules() for name, value in vars(module).items()
    }


def changed_attributes(root: nn.Module, before: Attributes) -> Attributes:
    """The numbers that have changed, and the tensors that stand where there was none."""
    return {
        slot: new
        for slot, new in attributes_of(root).items()
        if (isinstance(new, int | float) and before.get(slot) is not new)
        or (isinstance(new, Tensor) and before.get(slot) is None)
    }


@contextmanager
def assigned(attributes: Attributes) -> Iterator[None]:
    with ExitStack() as patches:
        for (module, name), value in attributes.items():
            patches.enter_context(mock.patch.dict(vars(module), {name: value}))
        yield


class Assignments:
    """Undoes what a model's Python stores in its modules while it is traced.

    If it stores nothing they are not touched, so that what another thread changes stays changed.
    """

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        held = (item for module in modules for item in (vars(module), *vars(module).values()))
        self._saved = [(x, x.copy()) for x in held if type(x) in (dict, OrderedDict, list)]
        self._modules, self._assigned = set(map(id, modules)), False

    def __enter__(self) -> Self:
        usual = nn.Module.__setattr__

        def assign(module: nn.Module, name: str, value: Any) -> None:
            self._assigned |= id(module) in self._modules
            usual(module, name, value)

        self._patch = patched_in_this_thread(nn.Module, "__setattr__", assign)
        self._patch.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._patch.__exit__(*error)
        for container, contents in self._changed() if self else ():
            _restore(container, contents)

    def __bool__(self) -> bool:
        """Whether the model has stored anything so far."""
        stored = pytree.tree_leaves([container.copy() for container, _ in self._changed()])
        return self._assigned or any(isinstance(x, FakeTensor | torch.SymInt) for x in stored)

    def _changed(self) -> list[tuple[Any, Any]]:
        return [pair for pair in self._saved if _identities(pair[0].copy()) != _identities(pair[1])]


def _identities(container: Any) -> list[int]:
    return list(
        map(id, container if type(container) is list else (*container, *container.values()))
    )


def _restore(container: Any, contents: Any) -> None:
    """It never empties the container on the way, since another thread may be reading it."""
    if isinstance(container, list):
        container[:] = contents
        return
    container.update(contents)
    for added in container.keys() - contents.keys():
        del container[added]
