"""The interface that the commands use for every kind of FILE."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fuser
from fuser.api.compiled import checked, prepare
from fuser.cli.request import Request
from fuser.compat.pytorch import pytree
from fuser.errors import FuserError
from fuser.frontends.checks import Outcome
from fuser.frontends.program import Argument
from fuser.frontends.weights import RANDOM
from fuser.guards.signature import Call


class ModelFile(ABC):
    """An opened FILE: one model, with its arguments and the names of its results."""

    name: str
    arguments: Sequence[Argument]
    result_names: Sequence[str] = ()

    def __init__(self, request: Request) -> None:
        self.request, self.random_weights = request, request.weights == RANDOM

    @abstractmethod
    def plan(self, inputs: list[Tensor] | None, target: str) -> fuser.Plan:
        """With no inputs, for the declared shapes."""

    def files(self) -> list[Path]:
        """Every file that the command reads."""
        request = self.request
        return [Path(path) for path in (request.file, request.inputs, request.weights) if path]

    def prepared(self, inputs: list[Tensor], device: torch.device) -> Callable[[], Any]:
        """A call of the compiled model on these inputs."""
        compiled, (args, kwargs) = self._compiled_for(device), self._placed(inputs, device)
        return lambda: compiled(*args, **kwargs)

    def outcome(self, inputs: list[Tensor], device: torch.device) -> Outcome:
        leaves = pytree.tree_leaves(self.prepared(inputs, device)())
        results = (torch.as_tensor(x) for x in leaves if isinstance(x, Tensor | Number))
        return Outcome(tuple(results), ())

    def report(
        self, inputs: list[Tensor], device: torch.device, reproducer: Path | None
    ) -> fuser.Report:
        return checked(self._compiled_for(device), self._placed(inputs, device), reproducer)

    def built(self, inputs: list[Tensor], device: torch.device) -> fuser.Compiled:
        """With its plans made and tuned."""
        compiled = self._compiled_for(device)
        prepare(compiled, self._placed(inputs, device))
        return compiled

    @abstractmethod
    def _compiled_for(self, device: torch.device) -> fuser.Compiled: ...

    @abstractmethod
    def _structured(self, inputs: list[Tensor]) -> Call: ...

    def _placed(self, inputs: list[Tensor], device: torch.device) -> Call:
        return self._structured([x.to(device) for x in inputs])

    def _require_whole(self, kind: str) -> None:
        if self.request.weights or self.request.entry or self.request.partial:
            raise FuserError(
                f"--weights, --entry and --partial do not apply to {kind}",
                place=str(self.request.file),
                remedy="It holds one whole model and its weights.",
            )
