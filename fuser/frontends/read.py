"""From a path to a `Program`. The format is told by the content, never by the name."""

import os
import re
from dataclasses import replace
from pathlib import Path

from fuser.errors import FuserError
from fuser.frontends.mil.programs import read_mil
from fuser.frontends.mlir.programs import read_mlir
from fuser.frontends.program import Program
from fuser.frontends.saved import is_saved_build
from fuser.frontends.source import Source
from fuser.frontends.weights import RANDOM

PathLike = str | os.PathLike[str]

_MLIR_BYTECODE = b"ML\xefR"
_ZIP = b"PK\x03\x04"
_MIL = re.compile(r"(?:\s++|//[^\n]*+)*+program\s*\(")
_DIAGNOSTIC = re.compile(r"^(?!//)\S{1,300}:\d+:\d+: error: ", re.MULTILINE)


def read(
    path: PathLike,
    weights: PathLike | None = None,
    entry: str | None = None,
    partial: bool = False,
) -> Program:
    """Reads MLIR text, MIL text or a `.mlmodelc` folder.

    `weights` is a weight file, or "random" to fill absent weights with seeded values; without it,
    weights are looked for in their usual place. `entry` names the function, where the file has
    several and no `main`. With `partial`, a cut-off file is read up to its last complete op, and
    the values that nothing uses become its results.
    """
    program = only_entry(read_entries(path, weights, entry, partial))
    program.require_supported()
    return program


def read_entries(
    path: PathLike,
    weights: PathLike | None = None,
    entry: str | None = None,
    partial: bool = False,
) -> list[Program]:
    """The function `entry`, or else `main`, or else every public function."""
    source = _load(Path(path))
    random = weights == RANDOM
    weight_path = None if random or weights is None else Path(weights)
    if weight_path and not weight_path.exists():
        raise FuserError("there is no such weight file", place=str(weight_path))
    if _MIL.match(source.text):
        programs = read_mil(source, weight_path, partial=partial)
    else:
        programs = _read_mlir_or_explain(source, weight_path, partial)
    chosen = [program for program in programs if program.entry == (entry or "main")]
    if entry and not chosen:
        raise FuserError(
            f"there is no public function named {entry!r}",
            place=str(source.path),
            remedy=_entry_remedy(programs),
        )
    return [replace(program, random_weights=random) for program in chosen or programs]


def only_entry(programs: list[Program]) -> Program:
    if len(programs) > 1:
        raise FuserError(
            "the file has several entry points",
            place=str(programs[0].path),
            remedy=_entry_remedy(programs),
        )
    return programs[0]


def _entry_remedy(programs: list[Program]) -> str:
    names = ", ".join(program.entry for program in programs)
    return f"Name one with --entry (`entry=` in Python): {names}."


def _read_mlir_or_explain(source: Source, weights: Path | None, partial: bool) -> list[Program]:
    try:
        return read_mlir(source, weights, partial=partial)
    except FuserError:
        if diagnostic := _DIAGNOSTIC.search(source.text):
            raise FuserError(
                "this is a compiler's error log, and holds no tensor program",
                place=source.place(diagnostic.start()),
                remedy="Give fuser the file that the compiler was given, which the log names.",
            ) from None
        raise


def _load(path: Path) -> Source:
    if path.suffix in (".mlpackage", ".mlmodel") or (path / "Manifest.json").is_file():
        raise FuserError(
            "this Core ML model is not compiled, so it holds no MIL text",
            place=str(path),
            remedy=f"On a Mac, run `xcrun coremlcompiler compile {path} .` and pass the .mlmodelc.",
        )
    if is_saved_build(path):
        raise FuserError(
            "this is a saved build, not a program's text",
            place=str(path),
            remedy="Open it with fuser.load.",
        )
    if path.is_dir():
        path /= "model.mil"
    try:
        return Source(path, path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FuserError(f"cannot be read: {error.strerror}", place=str(path)) from None
    except UnicodeDecodeError as error:
        raise _not_text(path, error) from None


def _not_text(path: Path, error: UnicodeDecodeError) -> FuserError:
    if error.object.startswith(_MLIR_BYTECODE):
        return FuserError(
            "this is MLIR bytecode, and fuser reads MLIR text",
            place=str(path),
            remedy=f"Convert it with the tool of its dialect, such as `iree-opt {path} -o "
            "model.mlir`, `torch-mlir-opt` or `stablehlo-translate --deserialize`.",
        )
    if error.object.startswith(_ZIP):
        return FuserError(
            "this is a zip archive, such as a .pt2, and not a program's text",
            place=str(path),
            remedy="In Python, pass torch.export.load(path). The command line opens a .pt2 itself, "
            "unless it is cut off.",
        )
    before = Source(path, error.object[: error.start].decode())
    return FuserError(
        "this is not UTF-8 text",
        place=before.place(len(before.text)),
        remedy="Pass MLIR or MIL text saved as UTF-8, or a .mlmodelc folder.",
    )
