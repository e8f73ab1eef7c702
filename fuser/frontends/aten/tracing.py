"""Runs `torch.export` on any callable, and tells its failures in a few lines."""

import contextlib
import traceback
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import Dim, ExportedProgram
from torch.fx import config as fx_config
from torch.utils import _pytree as pytree

from fuser.errors import FuserError
from fuser.frontends.aten.attributes import Assignments, Attributes
from fuser.frontends.aten.collectives import Collectives
from fuser.frontends.aten.exported import PLACE
from fuser.frontends.aten.isolation import isolated, quiet, unseeded
from fuser.frontends.aten.rebinding import TensorSlots
from fuser.frontends.aten.stand_ins import StandIns
from fuser.frontends.aten.state import ModelState
from fuser.frontends.aten.structure import Builder, dismantle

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


class Trace:
    """A model's call as a `program` from the tensors in its arguments to those in its result."""

    program: ExportedProgram
    build_result: Builder
    # What the call would have assigned to attributes, had tracing not put them back.
    new_attributes: Attributes

    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
        varying: Set[Axis] = frozenset(),
    ) -> None:
        """The sizes of the `varying` axes are symbols in the program."""
        self.input_names = _input_names(args, kwargs)
        self._leaves, self._spec = pytree.tree_flatten((args, kwargs))
        self._model, self.state = model, ModelState(model, self._leaves)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        devices = (tensor.device for tensor in (*self.tensors, *self.state.tensors))
        self.device = next(
            (d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu")
        )
        self._stand_ins = StandIns(self.device, self.state)
        self._root = nn.ModuleList(self.state.roots.values())
        self._export(varying)

    @staticmethod
    def place_of(node: fx.Node) -> str:
        """The path of the module that made the call."""
        return node.meta.get("custom", {}).get(PLACE, "")

    def held(self, target: str) -> Tensor:
        """The model's own tensor for a buffer or a constant of the program."""
        buffers, constants = self._stand_ins.buffers, self.program.constants
        return self._stand_ins.original(buffers[target] if target in buffers else constants[target])

    def _export(self, varying: Set[Axis]) -> None:
        for tensor in self.tensors:
            if tensor.layout != torch.strided or tensor.is_nested:
                raise FuserError("an argument is sparse or nested", remedy="Pass dense tensors.")
        # Fresh tensors, since export would take one that is passed twice for one input.
        examples = tuple(self._stand_ins.fake(t, t.stride()) for t in self.tensors)
        symbols = tuple(
            {axis: Dim.AUTO for number, axis in varying if number == position}
            for position in range(len(examples))
        )
        try:
            with (
                isolated(),
                torch.no_grad(),
                quiet(),
                # These take a fifth of the time. Older versions have no such switch.
                mock.patch.object(fx_config, "do_not_emit_stack_traces", True, create=True),
            ):
                self.program = torch.export.export(
                    _Root(self._stand_ins, self._call),
                    examples,
                    dynamic_shapes=(symbols,) if varying else None,
                    strict=False,
                )
        except FuserError:
            raise
        except Exception as error:
            raise self._explained(error) from error

    def _call(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(x, Tensor) else _copied(x) for x in self._leaves]
        args, kwargs = arguments = pytree.tree_unflatten(leaves, self._spec)
        before = _snapshot(arguments)
        slots = TensorSlots(self._root)
        assignments = Assignments(self._root, self._stand_ins.any_changed)
        with (
            assignments.undone(),
            unseeded(),
            fx.traceback.preserve_node_meta(),
            self._stand_ins,
            Collectives(self.device).traced() as token,
        ):
            results, self.build_result = dismantle(self._model(*args, **kwargs))
            self._stand_ins.scalar_indices.require_unchanged()
            results = self._stand_ins.seen(results)
            results = slots.write_back(results, self._stand_ins.used_as, self.state.names)
            self.new_attributes = assignments.attributes()
        if _snapshot(arguments) != before:
            raise FuserError(
                "the model changes which tensors an argument holds, or the shape of an argument",
                remedy="Return the new tensors instead, or change only the old ones' values.",
            )
        return (*results, *token)

    def _explained(self, error: Exception) -> FuserError:
        path = line = ""
        for frame, number in traceback.walk_tb(error.__traceback__):
            if isinstance(module := frame.f_locals.get("self"), nn.Module):
                path = self.state.names.get(id(module), path)
            if not frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
                line = f"{frame.f_code.co_filename}:{number}"
        place = f"{path} ({line})" if path and line else path or line
        if _is_data_dependent(error):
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


class _Root(nn.Module):
    """It owns none of the model's modules: export would swap their weights under other threads."""

    def __init__(self, stand_ins: StandIns, call: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.stand_ins, self.call = stand_ins, call
        self._buffers.update(stand_ins.buffers)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        self.stand_ins.adopt(self._buffers)
        return self.call(tensors)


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


def _is_data_dependent(error: Exception) -> bool:
    from torch.fx.experimental import symbolic_shapes  # with SymPy, which files do not need

    guards = symbolic_shapes.GuardOnDataDependentSymNode
    unbacked = symbolic_shapes.PendingUnbackedSymbolNotFound
    fakes = DataDependentOutputException, DynamicOutputShapeException
    return isinstance(error, (guards, unbacked, *fakes))
