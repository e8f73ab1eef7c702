"""A source: what compiles, be it a live PyTorch model or a program from a file."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fuser.compat.pytorch import fp32_precision
from fuser.errors import FuserError, NotOnePlan
from fuser.frontends.aten import capturing
from fuser.frontends.aten.exported import as_module
from fuser.frontends.aten.tracing import Axis, Tracer
from fuser.frontends.capture import Capture
from fuser.frontends.formats import format_of
from fuser.frontends.program import Program
from fuser.guards.inventory import Scope
from fuser.guards.signature import Call
from fuser.guards.state import Guards, State
from fuser.passes.precision import Precision
from fuser.runtime.backend import Backend
from fuser.runtime.schedule import Schedule
from fuser.targets import Target

if TYPE_CHECKING:
    from fuser.frontends.aten.symbolic import SymbolicTrace

# The guards of the least recently traced go first.
_MOST_SCOPES = 16


class Source(ABC):
    """Something that gives a graph for each call."""

    is_file: bool
    model: Any = None
    # The weights that it may be given others in place of.
    state = State({})
    # Those of PyTorch's modes that its Python reads, which are part of each call's signature.
    mode_getters: tuple[Callable[[], Hashable], ...] = ()
    program: Program | None = None
    # Whether it can be captured at sizes that no call has had.
    is_resizable = True

    @abstractmethod
    def capture(self, call: Call | None) -> Capture:
        """With no call, for the inputs that the source itself declares."""

    def captured(self, call: Call) -> tuple[Capture, State]:
        """The capture, with the state in which it holds."""
        return self.capture(call), self.state

    def states(self) -> Sequence[State]:
        """Its present state, as seen from each scope that a capture has had."""
        return [self.state]

    def usual_call(self) -> Call:
        """The call to make if none is given."""
        if (call := self.declared_call()) is None:
            raise FuserError(
                "a PyTorch model is planned for the shapes of a call, and none was given",
                remedy="Pass example_inputs=(x, ...).",
            )
        return call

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


class Model(Source):
    """A live module or function, with the guards of all that its traces have read."""

    is_file = False

    def __init__(self, model: Any, path: Path | None = None) -> None:
        self._given, self._path, self._guards = model, path, dict[Scope, Guards]()
        self.model = as_module(model) if isinstance(model, ExportedProgram) else model

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._given, self._path)

    def files(self) -> list[Path]:
        return [self._path] if self._path else []

    def capture(self, call: Call | None) -> Capture:
        return capturing.capture(self.model, *(call or self.usual_call()))

    def captured(self, call: Call) -> tuple[Capture, State]:
        trace, tracer = capturing.pure_trace(self.model, call)
        return capturing.imported(trace, tracer), self._guarded(tracer)

    def symbolic(
        self, call: Call, axes: set[Axis]
    ) -> tuple["SymbolicTrace", dict[str, Tensor], State]:
        """A trace with symbols for the sizes of `axes`, with its weights and its state."""
        from fuser.frontends.aten.symbolic import SymbolicTrace  # files need no SymPy

        trace, tracer = capturing.pure_trace(self.model, call, axes)
        return SymbolicTrace(trace), tracer.weights, self._guarded(tracer)

    def states(self) -> Sequence[State]:
        return [self._state_in(scope) for scope in reversed(list(self._guards))]

    def declared_call(self) -> Call | None:
        return self._given.example_inputs if isinstance(self._given, ExportedProgram) else None

    def parameters(self) -> tuple[str, ...]:
        model = self._given.module() if isinstance(self._given, ExportedProgram) else self._given
        try:
            signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        except ValueError:  # a builtin
            return ()
        found = signature.parameters.values()
        return tuple(each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD)

    def _guarded(self, tracer: Tracer) -> State:
        getters = *self.mode_getters, *tracer.inventory.mode_getters
        self.mode_getters = tuple(dict.fromkeys(getters))
        state = self._state_in(tracer.inventory.scope)
        self._guards = dict(list(self._guards.items())[-_MOST_SCOPES:])
        if tracer.journal.changes():  # the guards would be of a state that was never traced
            raise NotOnePlan("another thread changed the model while it was traced")
        return state

    def _state_in(self, scope: Scope) -> Guards:
        if not ((guards := self._guards.get(scope)) and guards.is_exact()):
            guards = self._guards[scope] = Guards(self.model, scope)
        return guards


class _File(Source):
    """A program that was read from a file."""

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
    return Precision(*(fp32_precision("cuda", op) == "tf32" for op in ("matmul", "conv")))


def source_of(model: Any) -> Source:
    if isinstance(model, str | os.PathLike):
        from fuser.frontends.read import read  # a PyTorch model needs none of the parsers

        if format_of(path := Path(model)) == "pt2":
            from fuser.frontends.pt2 import load_exported

            return Model(load_exported(path), path)
        model = read(path)
    if isinstance(model, Program):
        return _File(model)
    if callable(model) or isinstance(model, ExportedProgram):
        return Model(model)
    raise FuserError(
        f"a {type(model).__name__} cannot be compiled",
        remedy="Pass an nn.Module, a function, an ExportedProgram, a Program or a file's path.",
    )
