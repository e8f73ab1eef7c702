"""`fuser.read`: from a path to a `Program`."""

import importlib.util
import os
import re
from dataclasses import replace
from pathlib import Path

from fuser.errors import FuserError
from fuser.frontends.formats import format_of
from fuser.frontends.mil.programs import read_mil
from fuser.frontends.mlir.programs import read_mlir
from fuser.frontends.program import Program
from fuser.frontends.source import Source
from fuser.frontends.weights import RANDOM

PathLike = str | os.PathLike[str]

_OPENED_ELSEWHERE = {
    "saved build": "Open it with fuser.load.",
    "pt2": "Pass its path to fuser.compile.",
}
_MIL = re.compile(r"(?:\s++|//[^\n]*+)*+program\s*\(")
_DIAGNOSTIC = re.compile(r"^(?!//)\S{1,300}:\d+:\d+: error: ", re.MULTILINE)


def read(
    path: PathLike,
    weights: PathLike | None = None,
    entry: str | None = None,
    partial: bool = False,
) -> Program:
    """Reads an ONNX model, MLIR text, MIL text or a `.mlmodelc` folder.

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
    path = Path(path)
    if (format := format_of(path)) in _OPENED_ELSEWHERE:
        cause = f"this is a {format}, not a program's text"
        raise FuserError(cause, place=str(path), remedy=_OPENED_ELSEWHERE[format])
    random = weights == RANDOM
    weight_path = None if random or weights is None else Path(weights)
    if weight_path and not weight_path.exists():
        raise FuserError("there is no such weight file", place=str(weight_path))
    if format == "onnx":
        programs = [_read_onnx(path, weight_path, partial)]
    elif _MIL.match((source := _text_of(path)).text):
        programs = read_mil(source, weight_path, partial=partial)
    else:
        programs = _read_mlir_or_explain(source, weight_path, partial)
    chosen = [program for program in programs if program.entry == (entry or "main")]
    if entry and not chosen:
        raise FuserError(
            f"there is no public function named {entry!r}",
            place=str(path),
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


def _read_onnx(path: Path, weights: Path | None, partial: bool) -> Program:
    if partial:
        raise FuserError("--partial does not apply to ONNX, which is not text", place=str(path))
    if not importlib.util.find_spec("onnx"):
        raise FuserError(
            "this is an ONNX model, and the onnx package is not installed",
            place=str(path),
            remedy="Install it with: pip install 'fuser[onnx]'",
        )
    from fuser.frontends.onnx.programs import read_onnx

    return read_onnx(path, weights)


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


def _text_of(path: Path) -> Source:
    if path.is_dir():
        path /= "model.mil"
    try:
        return Source(path, path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FuserError(f"cannot be read: {error.strerror}", place=str(path)) from None
    except UnicodeDecodeError as error:
        before = Source(path, error.object[: error.start].decode())
        raise FuserError(
            "this is not UTF-8 text",
            place=before.place(len(before.text)),
            remedy="Pass ONNX, a .pt2, a .mlmodelc folder, or MLIR or MIL text saved as UTF-8.",
        ) from None
