"""Weights that are found by name, in `.safetensors` files, sharded or not, or an `.irpa` file."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.weights.binary import BinaryFile
from fuser.frontends.weights.irpa import MAGIC, ParameterArchive
from fuser.frontends.weights.lazy import Missing
from fuser.frontends.weights.safetensors import Safetensors, is_index, shards
from fuser.ir.nodes import Weight

# Given in place of a path, it asks for seeded values where weights are absent.
RANDOM = "random"

_INDEX = ".safetensors.index.json"
_SUFFIXES = (".safetensors", ".irpa", _INDEX)


def archive_beside(program: Path) -> Path | None:
    """The archive in a usual place: `NAME`, `NAME_parameters` or `weights`, with any suffix."""
    stems = (program.stem, f"{program.stem}_parameters", "weights")
    places = (program.with_name(stem + suffix) for stem in stems for suffix in _SUFFIXES)
    return next((place for place in places if place.is_file()), None)


class Archive:
    """A `Finder` over a file, an index of shards or a folder of them, opened on first use."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def __call__(self, weight: Weight) -> Tensor:
        if self._path is None:
            raise Missing("no weight file was named, and there is none beside the program")
        holders = [part for part in self._parts if weight.name in part.entries]
        if not holders:
            raise Missing(f"not in {self._path}")
        if len(holders) > 1:
            raise FuserError(f"it is in both {holders[0].file.path} and {holders[1].file.path}")
        return holders[0].read(weight)

    def files(self) -> list[Path]:
        """Every file that it may read, as far as a damaged one lets that be known."""
        if self._path is None:
            return []
        found = [self._path, *(self._path.glob("*.safetensors*") if self._path.is_dir() else ())]
        with suppress(FuserError):
            found += (paths := _part_paths(self._path))
            found += [file for path in paths for file in _opened(path).external_files()]
        return found

    @cached_property
    def _parts(self) -> list[ParameterArchive | Safetensors]:
        return list(map(_opened, _part_paths(self._path))) if self._path else []


def _part_paths(path: Path) -> list[Path]:
    if not path.is_dir():
        file = BinaryFile(path)
        return shards(file) if is_index(file) else [path]
    indices = sorted(path.glob(f"*{_INDEX}"))
    if len(indices) > 1:
        raise FuserError(f"{path} has several indices: {', '.join(i.name for i in indices)}")
    if found := _part_paths(indices[0]) if indices else sorted(path.glob("*.safetensors")):
        return found
    raise FuserError(f"{path} holds no .safetensors file")


def _opened(path: Path) -> ParameterArchive | Safetensors:
    file = BinaryFile(path)
    return ParameterArchive(file) if file.head(len(MAGIC)) == MAGIC else Safetensors(file)
