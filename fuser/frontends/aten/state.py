"""Finds the modules and tensors that a model or function holds, and their names."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fuser.errors import FuserError

# How far to look into a function's variables: far enough for a list in an object in a closure.
_DEEPEST_SEARCH = 4


class ModelState:
    """`roots` are the outermost modules, by their paths. `names` has paths by `id`."""

    def __init__(self, model: Any, arguments: Sequence[Any]) -> None:
        self.roots: dict[str, nn.Module] = {}
        self.names: dict[int, str] = {}
        self.tensors: list[Tensor] = []
        self._search(model, "", _DEEPEST_SEARCH)
        for argument in arguments:
            if isinstance(argument, nn.Module):
                self._search(argument, "argument", 0)
            elif isinstance(argument, Tensor):
                _require_local(argument, "an argument")

    def _search(self, value: Any, path: str, depth: int) -> None:
        if id(value) in self.names:
            return
        if isinstance(value, Tensor):
            self._name_tensor(value, path)
        elif isinstance(value, nn.Module):
            while path in self.roots:
                path += "_"
            self.roots[path] = value
            self._name_module(value, path)
        elif depth:
            for name, item in _members(value):
                self._search(item, joined(path, name), depth - 1)

    def _name_tensor(self, tensor: Tensor, path: str) -> None:
        _require_local(tensor, path)
        if nn.parameter.is_lazy(tensor):
            raise FuserError(
                "this weight is lazy, and has no shape yet",
                place=path,
                remedy="Call the model once before compiling it.",
            )
        if id(tensor) not in self.names:
            self.names[id(tensor)] = path
            self.tensors.append(tensor)

    def _name_module(self, root: nn.Module, root_path: str) -> None:
        for path, module in root.named_modules(prefix=root_path):
            if isinstance(module, torch.jit.ScriptModule):
                raise FuserError(
                    "fuser cannot trace a TorchScript module",
                    place=path,
                    remedy="Use the nn.Module that it was made from.",
                )
            self.names.setdefault(id(module), path)
            for name, item in (module._parameters | module._buffers | vars(module)).items():
                if isinstance(item, Tensor):
                    self._name_tensor(item, joined(path, name))


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _require_local(tensor: Tensor, path: str) -> None:
    if type(tensor).__name__ == "DTensor":  # importing the class takes a second
        raise FuserError(
            "fuser cannot trace a DTensor, as `parallelize_module` and `fully_shard` make",
            place=path,
            remedy="Keep each rank's shard in a plain tensor, and call torch.distributed's "
            "collectives on it.",
        )


def _members(value: Any) -> list[tuple[str, Any]]:
    if inspect.ismethod(value):
        return [("", value.__self__), ("", value.__func__)]
    if inspect.isfunction(value):
        try:
            variables = inspect.getclosurevars(value)
        except ValueError:  # a variable that is not yet assigned
            return []
        return [*variables.nonlocals.items(), *variables.globals.items()]
    if isinstance(value, functools.partial):
        return [("", value.func), *_members(value.args), *value.keywords.items()]
    if isinstance(value, list | tuple):
        return [(str(position), item) for position, item in enumerate(value)]
    if isinstance(value, dict):
        return [(str(key), item) for key, item in value.items()]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    return list(getattr(value, "__dict__", {}).items())
