"""Traces a call of any Python callable, and explains its failures in a few lines."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Set
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fuser.compat import pytorch
from fuser.compat.pytorch import pytree
from fuser.errors import FuserError
from fuser.frontends.aten.attributes import Assignments, Attributes
from fuser.frontends.aten.collectives import Collectives
from fuser.frontends.aten.rebinding import TensorSlots
from fuser.frontends.aten.recorder import Recorder, Slot
from fuser.frontends.aten.scales import Scales
from fuser.frontends.aten.state import ModelState
from fuser.frontends.aten.structure import dismantle
from fuser.frontends.aten.substitution import Substitution
from fuser.frontends.aten.trace import Trace
from fuser.ir import ops
from fuser.ir.nodes import Weight

# A tensor's position among a call's tensors, and one of its axes.
Axis = tuple[int, int]

_NOT_THE_MODEL = (
    str(Path(torch.__file__).parent) + "/",
    str(Path(__file__).parent) + "/",
    contextlib.__file__,
    "<",
)
_BACKEND = 'torch.compile(model, backend="fuser")'
_LONGEST_CAUSE = 300


class Tracer:
    """One traced call of a model. The sizes of the `varying` axes are symbols in its `trace`."""

    # What the call would have assigned to attributes, had tracing not put them back.
    new_attributes: Attributes

    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
        varying: Set[Axis] = frozenset(),
    ) -> None:
        self._leaves, self._spec = pytree.tree_flatten((args, kwargs))
        self._model, self.state = model, ModelState(model, self._leaves)
        tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        devices = (tensor.device for tensor in (*tensors, *self.state.tensors))
        device = next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))
        mode, self._device = pytorch.new_fake_mode(), device
        self._fakes = Substitution(mode, device, Scales(self.state))
        self._recorder = recorder = Recorder(mode, self._place, self._fakes.fake_of)
        first: dict[int, Slot] = {}
        self._fakes.on_new_fake = lambda fake: first.setdefault(id(fake), recorder.slot(fake))
        fakes = []
        for position, tensor in enumerate(tensors):
            axes = {axis for number, axis in varying if number == position}
            layout = pytorch.symbolic_layout(mode, tensor, axes) if axes else ()
            fakes.append(self._fakes.new_fake(tensor, *layout))
        arguments = list(zip(_input_names(args, kwargs), map(recorder.slot, fakes), strict=True))
        try:
            with pytorch.compiling(), _unseeded(), torch.no_grad(), recorder.recording():
                results, build = self._call(fakes)
        except FuserError:
            raise
        except Exception as error:
            raise self._explained(error) from error
        self.weights: dict[str, Tensor] = {}
        nodes: dict[Slot, Weight] = {}
        for real, fake in self._fakes.fakes.values():
            name = self.state.names.get(id(real)) or "tensor"
            name = f"{name}#{len(nodes)}" if name in self.weights else name
            self.weights[name], nodes[first[id(fake)]] = real, ops.weight_like(name, real)
        outputs = list(map(recorder.slot, results))
        self.trace = Trace(recorder.ops, arguments, nodes, outputs, device, build)

    def _call(self, tensors: list[Tensor]) -> tuple[list[Tensor], Any]:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(x, Tensor) else _copied(x) for x in self._leaves]
        args, kwargs = arguments = pytree.tree_unflatten(leaves, self._spec)
        before, root = _snapshot(arguments), nn.ModuleList(self.state.roots.values())
        slots, fakes = TensorSlots(root), self._fakes.fakes
        assignments = Assignments(root, lambda: any(f._version for _, f in fakes.values()))
        with assignments.undone(), self._fakes, Collectives(self._device).traced() as token:
            results, build = dismantle(self._model(*args, **kwargs))
            self._fakes.scalar_indices.require_unchanged()
            results = self._fakes.faked(results)
            results = slots.write_back(
                results, lambda t: fakes.get(id(t), (None, None))[1], self.state.names
            )
            self.new_attributes = assignments.attributes()
        if _snapshot(arguments) != before:
            raise FuserError(
                "the model changes which tensors an argument holds, or the shape of an argument",
                remedy="Return the new tensors instead, or change only the old ones' values.",
            )
        return [*results, *token], build

    def _place(self) -> str:
        """The running module's path, read off the stack: a hook would act on every thread."""
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_code is fx.Interpreter.run_node.__code__:
                stack = frame.f_locals["n"].meta.get("nn_module_stack", {})
                return ["", *(path for path, _ in stack.values())][-1]
            is_module = frame.f_code is pytorch.MODULE_CALL
            if is_module and (path := self.state.names.get(id(frame.f_locals["self"]))):
                return path
            frame = frame.f_back
        return ""

    def _explained(self, error: Exception) -> FuserError:
        path = line = ""
        for frame, number in traceback.walk_tb(error.__traceback__):
            if isinstance(module := frame.f_locals.get("self"), nn.Module):
                path = self.state.names.get(id(module), path)
            if not frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
                line = f"{frame.f_code.co_filename}:{number}"
        place = f"{path} ({line})" if path and line else path or line
        if pytorch.is_data_dependent(error):
            return FuserError(
                "the model's control flow or shapes depend on the values in a tensor",
                place=place,
                remedy=f"Write the choice with torch.where, or use {_BACKEND}, which compiles the "
                "parts around it.",
            )
        summary = str(error).strip().partition("\n")[0][:_LONGEST_CAUSE]
        return FuserError(
            f"the model could not be traced: {type(error).__name__}: {summary}",
            place=place,
            remedy=f"Check that PyTorch runs it on these arguments. If so, use {_BACKEND}, which "
            "compiles the parts around this step.",
        )


def _input_names(args: tuple, kwargs: dict[str, Any]) -> list[str]:
    named = {f"arg{position}": value for position, value in enumerate(args)}, kwargs
    return [
        f"{path[1].key}{pytree.keystr(path[2:])}"  # type: ignore[attr-defined]
        for path, leaf in pytree.tree_flatten_with_path(named)[0]
        if isinstance(leaf, Tensor)
    ]


def _snapshot(arguments: Any) -> list[tuple[Any, ...]]:
    return [(id(t), t.shape, t.stride(), t.storage_offset()) for t in dismantle(arguments)[0]]


def _copied(argument: Any) -> Any:
    """An argument that is not a tensor, safe from whatever tracing would store in it."""
    hidden, build = dismantle(argument, copy_all=type(argument) is not object)
    if hidden:
        raise FuserError(
            f"an argument of type {type(argument).__name__} holds tensors that fuser cannot follow",
            remedy="Pass them in tuples, lists or dicts, or register the type as a pytree, for "
            f"instance with torch.export.register_dataclass. {_BACKEND} follows any object, such "
            "as a KV cache.",
        )
    return build([])


def _unseeded() -> Any:
    def refuse(*_: Any) -> None:
        raise FuserError("the model seeds the random generator", remedy="Seed it before each call.")

    return pytorch.patched_in_this_thread(torch, "manual_seed", refuse)
