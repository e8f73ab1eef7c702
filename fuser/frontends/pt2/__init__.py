"""Loads a `.pt2` without running anything from it.

`torch.export.load` unpickles, evaluates text, imports modules by name and loads shared libraries.
So the archive is read here, and PyTorch is given only tensors and a program that has been checked.
"""

import io
import json
import pickle
import re
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fuser.compat.export import deserialise, stored_dtype
from fuser.compat.pytorch import pytree
from fuser.errors import FuserError
from fuser.frontends.pt2.checking import checked_program, unsafe
from fuser.frontends.source import quoted

# Each part's name in today's archives, and in those of PyTorch 2.7 and before.
_PROGRAM = "models/model.json", "serialized_exported_program.json"
_WEIGHTS = "data/weights/model.pt", "serialized_state_dict.pt"
_CONSTANTS = "data/constants/model.pt", "serialized_constants.pt"
_SAMPLES = "data/sample_inputs/model.pt", "serialized_example_inputs.pt"


def load_exported(path: Path) -> ExportedProgram:
    """The program, on the CPU. Classes among its arguments and results become tuples."""
    try:
        with zipfile.ZipFile(path) as file:
            return _Archive(file).exported_program()
    except FuserError as error:
        raise FuserError(error.cause, place=str(path), remedy=error.remedy) from None
    except Exception as error:  # PyTorch raises many types for a damaged program
        cause = str(error.__cause__ or error).partition("\n")[0][:300]
        raise FuserError(
            f"this .pt2 is damaged, or from a newer PyTorch: {cause}",
            place=str(path),
            remedy="Write it again with torch.export.save.",
        ) from None


class _Archive:
    """The members of an open `.pt2`, by their names below its top folder."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self._members = {name.split("/", 1)[-1]: name for name in file.namelist()}

    def exported_program(self) -> ExportedProgram:
        if not (text := self._read(*_PROGRAM)):
            raise FuserError(
                "this .pt2 holds no exported program; it may be an AOTInductor package",
                remedy="Write one with torch.export.save.",
            )
        program = checked_program(json.loads(text))
        state = self._unpickled(*_WEIGHTS) or self._tensors("weights")
        constants = self._unpickled(*_CONSTANTS) or self._tensors("constants")
        samples = self._unpickled(*_SAMPLES)
        exported = deserialise(program, _declared(state, program), _declared(constants, program))
        # They are rebuilt in the checked structure, since PyTorch writes their keys into code.
        if samples:
            leaves = pytree.tree_leaves(samples)
            exported.example_inputs = pytree.tree_unflatten(leaves, exported.call_spec.in_spec)
        return exported

    def _read(self, *names: str) -> bytes:
        found = (self._members[name] for name in names if name in self._members)
        return next(map(self._file.read, found), b"")

    def _unpickled(self, *names: str) -> Any:
        if not (data := self._read(*names)):
            return None
        try:
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            needed = re.search(r"GLOBAL (\S+)", str(error))
            what = f" that needs {quoted(needed[1])}" if needed else " of more than tensors"
            raise unsafe(f"a pickle{what}") from None

    def _tensors(self, kind: str) -> dict[str, Tensor]:
        folder = f"data/{kind}"
        config = json.loads(self._read(f"{folder}/model_{kind}_config.json") or '{"config": {}}')

        @cache  # tied weights share a member
        def memory(member: str) -> Tensor:
            name = self._members[member]
            data = torch.empty(self._file.getinfo(name).file_size, dtype=torch.uint8, device="cpu")
            with self._file.open(name) as stream:
                if stream.readinto(data.numpy().data) != len(data):  # type: ignore[attr-defined]
                    raise ValueError(f"{name} is short")
            return data

        tensors = {}
        for name, entry in config["config"].items():
            member, meta = f"{folder}/{entry['path_name']}", entry["tensor_meta"]
            if meta is None:
                raise unsafe(f"the pickled object {quoted(name)}")
            tensor = self._unpickled(member) if entry["use_pickle"] else _view(memory(member), meta)
            tensors[name] = nn.Parameter(tensor, False) if entry["is_param"] else tensor
        return tensors


def _view(memory: Tensor, meta: dict[str, Any]) -> Tensor:
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    dtype = stored_dtype(meta["dtype"])
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype, device="cpu")
    if not len(memory):
        raise FuserError("its weights have no values: it was exported on the meta device")
    return memory.view(dtype).as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def _declared(tensors: dict[str, Any], program: dict[str, Any]) -> dict[str, Tensor]:
    """Those that the program names. Only those names have been checked."""
    specs = program["graph_module"]["signature"]["input_specs"]
    fields = (field for spec in specs for kind in spec.values() for field in kind.values())
    return {name: tensors[name] for name in fields if isinstance(name, str) and name in tensors}
