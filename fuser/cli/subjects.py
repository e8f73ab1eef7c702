"""What a FILE holds: a program's function, an exported PyTorch model, or a saved build."""

import logging
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

import fuser
from fuser.api.sources import Call
from fuser.cli.request import Request, notify
from fuser.cli.subject import Subject
from fuser.errors import FuserError
from fuser.frontends.checks import Outcome
from fuser.frontends.program import Argument, Program
from fuser.frontends.read import only_entry, read_entries
from fuser.frontends.saved import is_saved_build


class _Function(Subject):
    def __init__(self, request: Request, program: Program) -> None:
        super().__init__(request)
        self._program, self.name = program, program.entry
        self.arguments, self.result_names = program.arguments, program.result_names

    def plan(self, inputs: list[Tensor] | None, target: str) -> fuser.Plan:
        example = None if inputs is None else tuple(inputs)
        precision = self.request.precision
        return fuser.explain(self._program, example, target=target, precision=precision)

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


class _Exported(Subject):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        place = str(request.file)
        self._require_whole("a .pt2")
        # It is a module like any other, and is frozen only where the precision needs it.
        self._freezes = request.precision == "fp8"
        self._model = _load_exported(request.file)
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


def _load_exported(path: Path) -> torch.export.ExportedProgram:
    """PyTorch logs the real cause with a traceback, and then raises "check the warnings above"."""
    log, causes = logging.getLogger("torch.export"), []

    def has_no_traceback(record: logging.LogRecord) -> bool:
        if record.exc_info:
            causes.append(record.exc_info[1])
        return not record.exc_info

    log.addFilter(has_no_traceback)
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:  # PyTorch raises many types for a damaged archive
        raise FuserError(
            f"this archive cannot be loaded as a .pt2: {causes[0] if causes else error}",
            place=str(path),
            remedy="Write it with torch.export.save.",
        ) from None
    finally:
        log.removeFilter(has_no_traceback)


def _fixed(size: int | torch.SymInt) -> int | None:
    return size if isinstance(size, int) else None


def _example(value: Any) -> Any:
    """What a size or an argument was when the model was exported."""
    return value.node.hint if isinstance(value, torch.SymInt) else value


def open_subjects(request: Request, *, tests: bool = False) -> list[Subject]:
    """The one that the request names or, with `tests`, each of several that take no arguments."""
    if is_saved_build(request.file):  # first, as its weights may happen to end as a zip does
        from fuser.cli.saved import Saved  # only a saved build needs its schema

        return [Saved(request)]
    if zipfile.is_zipfile(request.file):
        return [_Exported(request)]
    programs = read_entries(request.file, request.weights, request.entry, request.partial)
    if not tests or any(program.arguments for program in programs):
        programs = [only_entry(programs)]
    if len(programs) == 1:
        programs[0].require_supported()
    for notice in programs[0].notices:
        notify(notice)
    return [_Function(request, program) for program in programs]
