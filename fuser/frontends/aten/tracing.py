"""The tracer: runs a model's Python on fake tensors, recording its ops and observing its reads."""

import sys
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx

from fuser.compat import pytorch
from fuser.compat.pytorch import pytree
from fuser.errors import FuserError, NotOnePlan
from fuser.frontends.aten.collectives import Collectives
from fuser.frontends.aten.recorder import Recorder, Slot
from fuser.frontends.aten.scales import Scales
from fuser.frontends.aten.substitution import Substitution
from fuser.frontends.aten.trace import Trace
from fuser.guards import packages
from fuser.guards.changes import Journal
from fuser.guards.inventory import Inventory, Scope, dotted
from fuser.guards.observer import Abort, Observer
from fuser.guards.places import place_of
from fuser.guards.signature import Call, modes
from fuser.guards.structure import Flattened, Identity, unflatten
from fuser.ir import ops
from fuser.ir.nodes import Weight

# A tensor's position among a call's tensors, and one of its axes.
Axis = tuple[int, int]

_CPU = torch.device("cpu")
_LONGEST_CAUSE = 300
_REMEDY = "Check that PyTorch runs it on these arguments."


class Tracer:
    """A tracer for one call, which it may `run` more than once. `varying` axes are symbols."""

    def __init__(self, model: Callable[..., Any], call: Call, varying: Set[Axis]) -> None:
        self._model, self._call, self._is_symbolic = model, Flattened(call), bool(varying)
        self.journal, roots = Journal(), tuple(map(Identity, self._call.references))
        self.inventory = Inventory(model, Scope(roots=roots), self.journal.note)
        self._observer, mode = Observer(self.inventory), pytorch.new_fake_mode()
        devices = (tensor.device for tensor in (*self._call, *self.inventory.tensors))
        self._device = next((d for d in devices if d.type not in ("cpu", "meta")), _CPU)
        self._fakes = Substitution(mode, self._device, Scales(self.inventory), self._on_new_weight)
        self.recorder = Recorder(mode, self._place, self._fakes.fake_of)
        # The model's tensors that it has used, by the names that the trace gives them.
        self.weights: dict[str, Tensor] = {}
        self._nodes: dict[Slot, Weight] = {}
        fakes: dict[int, Tensor] = {}
        for position, tensor in enumerate(self._call):
            axes = {axis for number, axis in varying if number == position}
            if id(tensor) not in fakes:
                layout = pytorch.symbolic_layout(mode, tensor, axes) if axes else ()
                fakes[id(tensor)] = self._fakes.new_fake(tensor, *layout)
        self._arguments = [fakes[id(tensor)] for tensor in self._call]
        slots = map(self.recorder.slot, self._arguments)
        self._slots = list(zip(_input_names(call), slots, strict=True))

    def run(self) -> Trace:
        """A trace of all runs' ops so far, to this run's result. Raises `NotOnePlan`."""
        args, kwargs = call = unflatten(self._call.spec, self._arguments)
        before, switches, is_learning = Flattened(call), modes(), torch.is_grad_enabled()
        layouts, start = list(map(_layout, before)), len(self.recorder.ops)
        try:
            with self._tracing() as token:
                with self._observer.observing():
                    result = self._model(*args, **kwargs)
                flat = Flattened(result, before, self.inventory.numbers)
                outputs = list(map(self.recorder.slot, self._fakes.faked([*flat, *token])))
                after, is_left_learning = Flattened(call), torch.is_grad_enabled()
            self._fakes.require_same_layouts()
            self._fakes.scalar_indices.require_unchanged(self.recorder.ops[start:])
        except (Exception, Abort) as error:
            raise self._explained(error) from error
        if (after.spec, list(map(_layout, after))) != (before.spec, layouts):
            raise NotOnePlan(
                "the model changes what an argument holds, or the shape of an argument"
            )
        if (modes(), is_left_learning) != (switches, is_learning):
            raise NotOnePlan("the model changes one of PyTorch's global switches")
        tags = {name for tensor in self._call for name in vars(tensor)}
        if tags & self.inventory.scope.names:
            raise NotOnePlan("the model reads an attribute that was set on a tensor argument")
        if self._is_symbolic and self._observer.tests_types:
            raise NotOnePlan("the model tests types, and so could tell a symbol from a size")
        return self.trace_of(outputs, flat.spec)

    def trace_of(self, outputs: list[Slot], result: Any = None) -> Trace:
        recorded, weights = self.recorder.ops.copy(), self._nodes.copy()
        return Trace(recorded, self._slots, weights, outputs, self._device, result)

    @contextmanager
    def _tracing(self) -> Iterator[list[Tensor]]:
        if any(type(mode) is not pytorch.DeviceContext for mode in pytorch.function_modes()):
            raise NotOnePlan("a torch function mode is active")
        if self.inventory.unguardable:
            raise NotOnePlan(f"the model uses {self.inventory.unguardable}, which no guard sees")
        with ExitStack() as stack:
            stack.enter_context(pytorch.compiling())
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            if self._is_symbolic:
                stack.enter_context(pytorch.symbols_as_numbers(_is_model_code))
            stack.enter_context(self.recorder.recording())
            stack.enter_context(self._fakes)
            yield stack.enter_context(Collectives(self._device).traced())

    def _on_new_weight(self, real: Tensor, fake: Tensor) -> None:
        name = dotted(self.inventory.paths.get(id(real), ())) or "tensor"
        name = f"{name}#{len(self.weights)}" if name in self.weights else name
        self.weights[name] = real
        self._nodes[self.recorder.slot(fake)] = ops.weight_like(name, real)

    def _place(self) -> str:
        """The running module's path, read off the stack: a hook would act on every thread."""
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_code is fx.Interpreter.run_node.__code__:
                stack = frame.f_locals["n"].meta.get("nn_module_stack", {})
                return ["", *(path for path, _ in stack.values())][-1]
            is_module = frame.f_code is pytorch.MODULE_CALL
            if is_module and (path := self.inventory.paths.get(id(frame.f_locals["self"]))):
                return dotted(path)
            frame = frame.f_back
        return ""

    def _explained(self, error: BaseException) -> NotOnePlan:
        place = place_of(error, {key: dotted(path) for key, path in self.inventory.paths.items()})
        error = error.refusal if isinstance(error, Abort) else error
        if isinstance(error, FuserError):
            return NotOnePlan(error.cause, place=place, remedy=error.remedy or _REMEDY)
        if pytorch.is_data_dependent(error):
            cause = "the model's control flow or shapes depend on the values in a tensor"
            return NotOnePlan(cause, place=place, remedy="Write the choice with torch.where.")
        summary = str(error).strip().partition("\n")[0][:_LONGEST_CAUSE]
        cause = f"the model could not be traced: {type(error).__name__}: {summary}"
        return NotOnePlan(cause, place=place, remedy=_REMEDY)


def _input_names(call: Call) -> list[str]:
    named = {f"arg{position}": value for position, value in enumerate(call[0])}, call[1]
    return [
        f"{path[1].key}{pytree.keystr(path[2:])}"  # type: ignore[attr-defined]
        for path, leaf in pytree.tree_flatten_with_path(named)[0]
        for _ in Flattened(leaf)
    ]


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """As plain numbers, since comparing symbols would add conditions to the trace."""
    numbers: Any = *tensor.shape, *tensor.stride(), tensor.storage_offset()
    return id(tensor), *(n if isinstance(n, int) else n.node.hint for n in numbers)


def _is_model_code(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return module == "abc" or not (packages.is_trusted(module) or str(module).startswith("torch."))
