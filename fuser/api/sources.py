"""The two kinds of thing that compile: a live PyTorch model, and a program from a file."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from fuser.errors import FuserError
from fuser.frontends import aten
from fuser.frontends.capture import Capture
from fuser.frontends.program import Program
from fuser.runtime.backend import Backend
from fuser.runtime.schedule import Schedule

Call = tuple[tuple, dict[str, Any]]


class Source(ABC):
    is_file: bool
    # What has to be watched for changes between calls.
    model: Any = None
    # Whether it can be captured at sizes that no call has had.
    is_resizable = True

    @abstractmethod
    def capture(self, call: Call | None) -> Capture:
        """With no call, for the inputs that the source itself declares."""

    @abstractmethod
    def usual_call(self) -> Call:
        """The call to make if none is given."""

    def accepted(self, call: Call) -> Call:
        """The call as `capture` takes it."""
        return call

    def move_to(self, device: torch.device) -> None:  # noqa: B027
        """Tells a source that owns its weights where the next capture will run."""

    def tuned_schedule(self, capture: Capture, backend: Backend) -> Schedule | None:
        """A schedule that needs no tuning, if the source brings one for this device."""
        return None


class _Model(Source):
    is_file = False

    def __init__(self, model: Any) -> None:
        self.model = model

    def capture(self, call: Call | None) -> Capture:
        return aten.capture(self.model, *(call or self.usual_call()))

    def usual_call(self) -> Call:
        if not isinstance(self.model, ExportedProgram) or self.model.example_inputs is None:
            raise FuserError(
                "a PyTorch model is planned for the shapes of a call, and none was given",
                remedy="Pass example_inputs=(x, ...).",
            )
        return self.model.example_inputs


class _File(Source):
    is_file = True

    def __init__(self, program: Program) -> None:
        self._program = program

    def capture(self, call: Call | None) -> Capture:
        return self._program.capture(None if call is None else self.accepted(call)[0])

    def usual_call(self) -> Call:
        if self._program.arguments:
            raise FuserError(
                f"{self._program.entry} takes arguments, and none were given",
                remedy="Pass example_inputs=(x, ...).",
            )
        return (), {}

    def accepted(self, call: Call) -> Call:
        args, kwargs = call
        if kwargs or not all(isinstance(x, Tensor | np.ndarray | np.generic) for x in args):
            raise FuserError(
                "a program takes only tensors or NumPy arrays, in the order of its arguments",
                remedy=f"Its arguments are: {'; '.join(map(str, self._program.arguments))}.",
            )
        return tuple(
            x if isinstance(x, Tensor) else torch.from_numpy(np.array(x)) for x in args
        ), {}


def source_of(model: Any) -> Source:
    if isinstance(model, str | os.PathLike):
        from fuser.frontends.read import read  # a PyTorch model needs none of the parsers

        model = read(model)
    if isinstance(model, Program):
        return _File(model)
    if callable(model) or isinstance(model, ExportedProgram):
        return _Model(model)
    raise FuserError(
        f"a {type(model).__name__} cannot be compiled",
        remedy="Pass an nn.Module, a function, an ExportedProgram, a Program or a file's path.",
    )


def common_device(tensors: Mapping[str, Tensor]) -> torch.device | None:
    """As in PyTorch, a scalar on the CPU may stand beside tensors that are elsewhere."""
    places: dict[torch.device, str] = {}
    for name, tensor in tensors.items():
        if tensor.ndim or not tensor.is_cpu:
            places.setdefault(tensor.device, name)
    if len(places) > 1:
        raise FuserError(
            "the tensors are on mixed devices: "
            + ", ".join(f"{what} is on {device}" for device, what in places.items()),
            remedy="Move the model and all its arguments to one device with .to(device).",
        )
    return next(iter(places), None)
