"""What compiles: a live PyTorch model, or a program from a file. See also `loaded`."""

import inspect
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fuser.errors import FuserError
from fuser.frontends import aten
from fuser.frontends.capture import Capture
from fuser.frontends.formats import format_of
from fuser.frontends.program import Program
from fuser.passes.precision import Precision
from fuser.runtime.backend import Backend
from fuser.runtime.schedule import Schedule
from fuser.targets import Target

Call = tuple[tuple, dict[str, Any]]


class Source(ABC):
    is_file: bool
    # What has to be watched for changes between calls.
    model: Any = None
    program: Program | None = None
    # Whether it can be captured at sizes that no call has had.
    is_resizable = True

    @abstractmethod
    def capture(self, call: Call | None) -> Capture:
        """With no call, for the inputs that the source itself declares."""

    def usual_call(self) -> Call:
        """The call to make if none is given."""
        return (), {}

    def declared_call(self) -> Call | None:
        """A call to compile for, if the source says what it takes."""
        return None

    def files(self) -> list[Path]:
        """The files that it was read from, which no output may replace."""
        return []

    def parameters(self) -> tuple[str, ...]:
        """The names of the first positional arguments."""
        return ()

    def frozen(self, capture: Capture, *, asked: bool) -> set[str]:
        return capture.weights.keys() - capture.writes if asked or self.is_file else set()

    def precision(self, capture: Capture, target: Target) -> Precision:
        """Where none is asked for."""
        return tf32_switches() if target.is_gpu and not self.is_file else Precision()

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

    def __init__(self, model: Any, path: Path | None = None) -> None:
        self.model, self._path = model, path

    def files(self) -> list[Path]:
        return [self._path] if self._path else []

    def capture(self, call: Call | None) -> Capture:
        return aten.capture(self.model, *(call or self.usual_call()))

    def declared_call(self) -> Call | None:
        return self.model.example_inputs if isinstance(self.model, ExportedProgram) else None

    def parameters(self) -> tuple[str, ...]:
        model = self.model.module() if isinstance(self.model, ExportedProgram) else self.model
        try:
            signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        except ValueError:  # a builtin
            return ()
        found = signature.parameters.values()
        return tuple(each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD)

    def usual_call(self) -> Call:
        if (call := self.declared_call()) is None:
            raise FuserError(
                "a PyTorch model is planned for the shapes of a call, and none was given",
                remedy="Pass example_inputs=(x, ...).",
            )
        return call


class _File(Source):
    is_file = True
    program: Program

    def __init__(self, program: Program) -> None:
        self.program = program

    def files(self) -> list[Path]:
        return self.program.files()

    def capture(self, call: Call | None) -> Capture:
        return self.program.capture(None if call is None else self.accepted(call)[0])

    def declared_call(self) -> Call:
        arguments = self.program.arguments
        return tuple(torch.zeros(each.declared_shape, dtype=each.dtype) for each in arguments), {}

    def parameters(self) -> tuple[str, ...]:
        return tuple(argument.name for argument in self.program.arguments)

    def usual_call(self) -> Call:
        if self.program.arguments:
            raise FuserError(
                f"{self.program.entry} takes arguments, and none were given",
                remedy="Pass example_inputs=(x, ...).",
            )
        return (), {}

    def accepted(self, call: Call) -> Call:
        args, kwargs = call
        if kwargs or not all(isinstance(x, Tensor | np.ndarray | np.generic) for x in args):
            raise FuserError(
                "a program takes only tensors or NumPy arrays, in the order of its arguments",
                remedy=f"Its arguments are: {'; '.join(map(str, self.program.arguments))}.",
            )
        return tuple(map(as_tensor, args)), {}


def as_tensor(x: Any) -> Any:
    """A NumPy value as a tensor, and anything else as it is."""
    return torch.from_numpy(np.array(x)) if isinstance(x, np.ndarray | np.generic) else x


def tf32_switches() -> Precision:
    """PyTorch's own, which apply on a GPU only."""
    get = torch._C._get_fp32_precision_getter
    return Precision(get("cuda", "matmul") == "tf32", get("cuda", "conv") == "tf32")


def source_of(model: Any) -> Source:
    if isinstance(model, str | os.PathLike):
        from fuser.frontends.read import read  # a PyTorch model needs none of the parsers

        if format_of(path := Path(model)) == "pt2":
            from fuser.frontends.pt2 import load_exported

            return _Model(load_exported(path), path)
        model = read(path)
    if isinstance(model, Program):
        return _File(model)
    if callable(model) or isinstance(model, ExportedProgram):
        return _Model(model)
    raise FuserError(
        f"a {type(model).__name__} cannot be compiled",
        remedy="Pass an nn.Module, a function, an ExportedProgram, a Program or a file's path.",
    )
