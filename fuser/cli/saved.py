"""A saved build as the FILE of a command."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

import fuser
from fuser.api.calling import Session
from fuser.api.compiled import CompiledFunction, prepare
from fuser.cli.arrays import bound_inputs, read_arrays
from fuser.cli.model_file import ModelFile
from fuser.cli.request import Request
from fuser.errors import FuserError
from fuser.frontends.fallbacks import autocasting
from fuser.frontends.program import Argument
from fuser.frontends.saved.build import Build
from fuser.frontends.saved.calls import path_name
from fuser.frontends.saved.values import dtype_named
from fuser.guards.signature import Call
from fuser.serialise.loaded import Loaded
from fuser.specialise.options import Options
from fuser.targets import target_named


class SavedBuildFile(ModelFile):
    """A saved build. It uses its last plan or, given `--inputs`, the last that they fit."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._require_whole("a saved build")
        self._build = Build.read(request.file)
        self._options = Options(request.tune, freeze=False, precision=request.precision)
        manifest = self._build.manifest
        self.name, self.result_names = request.file.stem, manifest.result_names
        self.random_weights = manifest.random_weights
        self._number = self._fitting(request.inputs) if request.inputs else len(manifest.plans) - 1
        self.arguments = self._arguments(self._number)

    def plan(self, inputs: list[Tensor] | None, target: str) -> fuser.Plan:
        source = Loaded(self._build, self._options)
        capture = source.capture(self._saved_call(self._number, torch.device("meta")))
        return fuser.Plan(self._options.schedule(source, capture, target_named(target)))

    def built(self, inputs: list[Tensor], device: torch.device) -> fuser.Compiled:
        compiled = self._compiled_for(device)
        for number, plan in enumerate(self._build.manifest.plans):
            with autocasting({kind: dtype_named(name) for kind, name in plan.autocast.items()}):
                prepare(compiled, self._saved_call(number, device))
        return compiled

    def _compiled_for(self, device: torch.device) -> fuser.Compiled:
        self._build.move_to(device)
        return CompiledFunction(Session(Loaded(self._build, self._options), self._options)).to(
            device
        )

    def _structured(self, inputs: list[Tensor]) -> Call:
        return self._build.call(self._number, inputs)

    def _saved_call(self, number: int, device: torch.device) -> Call:
        tensors = [
            torch.empty_strided(x.shape, x.strides, dtype=dtype_named(x.dtype), device=device)
            for x in self._build.manifest.plans[number].inputs
        ]
        return self._build.call(number, tensors)

    def _arguments(self, number: int) -> list[Argument]:
        return [
            Argument(path_name(path), each.shape, dtype_named(each.dtype), str(self.request.file))
            for path, each in self._build.signatures[number].tensors.items()
        ]

    def _fitting(self, path: Path) -> int:
        arrays = read_arrays(path)
        for number in reversed(range(len(self._build.signatures))):
            with suppress(FuserError):
                bound_inputs(arrays, self._arguments(number), path)
                return number
        given = (f"{name}={array.dtype}{list(array.shape)}" for name, array in arrays.items())
        raise self._build.refusal(f"the arrays of {path} ({', '.join(given)})")
