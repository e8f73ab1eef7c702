"""Opens a FILE as a program's function, an exported PyTorch model or a saved build."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass

import fuser
from fuser.cli.model_file import ModelFile
from fuser.cli.request import Request, notify
from fuser.compat.pytorch import pytree
from fuser.frontends.checks import Outcome
from fuser.frontends.formats import format_of
from fuser.frontends.program import Argument, Program
from fuser.frontends.pt2 import load_exported
from fuser.frontends.read import only_entry, read_entries
from fuser.guards.signature import Call


class _ProgramFile(ModelFile):
    """One function of an ONNX, MLIR or MIL program."""

    def __init__(self, request: Request, program: Program) -> None:
        super().__init__(request)
        self._program, self.name = program, program.entry
        self.arguments, self.result_names = program.arguments, program.result_names

    def plan(self, inputs: list[Tensor] | None, target: str) -> fuser.Plan:
        example = None if inputs is None else tuple(inputs)
        precision = self.request.precision
        return fuser.explain(self._program, example, target=target, precision=precision)

    def files(self) -> list[Path]:
        return [*super().files(), *self._program.files()]

    def outcome(self, inputs: list[Tensor], device: torch.device) -> Outcome:
        compiled = self._compiled(self._program.with_checks(), device)
        return compiled(*(x.to(device) for x in inputs))

    def _compiled_for(self, device: torch.device) -> fuser.Compiled:
        return self._compiled(self._program, device)

    def _compiled(self, program: Program, device: torch.device) -> fuser.Compiled:
        tune, precision = self.request.tune, self.request.precision
        return fuser.compile(program, tune=tune, precision=precision).to(device)

    def _structured(self, inputs: list[Tensor]) -> Call:
        return tuple(inputs), {}


class _ExportedFile(ModelFile):
    """A `.pt2`."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        place = str(request.file)
        self._require_whole("a .pt2")
        # It is a module like any other, and is frozen only where the precision needs it.
        self._freezes = request.precision == "fp8"
        self._model = load_exported(request.file)
        self.name = request.file.stem
        # A placeholder for each leaf of the call: a tensor, or a value fixed at export.
        specs = self._model.graph_signature.input_specs
        placeholders = self._model.graph.find_nodes(op="placeholder")
        self._leaves = {
            spec.arg.name: node.meta["val"]
            for spec, node in zip(specs, placeholders, strict=True)
            if spec.kind == torch.export.graph_signature.InputKind.USER_INPUT
        }
        self.arguments = [
            Argument(
                name, tuple(map(_fixed, x.shape)), x.dtype, place, tuple(map(_example, x.shape))
            )
            for name, x in self._leaves.items()
            if isinstance(x, Tensor)
        ]

    def plan(self, inputs: list[Tensor] | None, target: str) -> fuser.Plan:
        if inputs is None:
            inputs = [torch.empty(a.declared_shape, dtype=a.dtype) for a in self.arguments]
        self._model.example_inputs = self._structured(inputs)
        precision = self.request.precision
        return fuser.explain(self._model, target=target, freeze=self._freezes, precision=precision)

    def _compiled_for(self, device: torch.device) -> fuser.Compiled:
        model, request = move_to_device_pass(self._model, device), self.request
        return fuser.compile(
            model, tune=request.tune, freeze=self._freezes, precision=request.precision
        )

    def _structured(self, inputs: list[Tensor]) -> Call:
        given = iter(inputs)
        leaves = [
            next(given) if isinstance(x, Tensor) else _example(x) for x in self._leaves.values()
        ]
        return pytree.tree_unflatten(leaves, self._model.call_spec.in_spec)


def _fixed(size: int | torch.SymInt) -> int | None:
    return size if isinstance(size, int) else None


def _example(value: Any) -> Any:
    """What a size or an argument was when the model was exported."""
    return value.node.hint if isinstance(value, torch.SymInt) else value


def open_models(request: Request, *, tests: bool = False) -> list[ModelFile]:
    """The one that the request names or, with `tests`, each of several that take no arguments."""
    if (format := format_of(request.file)) == "saved build":
        from fuser.cli.saved import SavedBuildFile  # only a saved build needs its schema

        return [SavedBuildFile(request)]
    if format == "pt2":
        return [_ExportedFile(request)]
    programs = read_entries(request.file, request.weights, request.entry, request.partial)
    if not tests or any(program.arguments for program in programs):
        programs = [only_entry(programs)]
    if len(programs) == 1:
        programs[0].require_supported()
    for notice in programs[0].notices:
        notify(notice)
    return [_ProgramFile(request, program) for program in programs]
