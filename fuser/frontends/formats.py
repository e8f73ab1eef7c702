"""Detects a file's format by its content, and names the formats that fuser does not read."""

import re
import zipfile
from pathlib import Path
from typing import Literal

from fuser.errors import FuserError
from fuser.frontends.saved import is_saved_build

Format = Literal["saved build", "pt2", "onnx", "text"]

_FROM_PYTHON = (
    "Load the model in Python and pass it to fuser.compile, or export it as ONNX or a .pt2."
)
_AS_ONNX = "Convert it to ONNX, with tf2onnx."
_ORIGINAL = "Pass the model that it was made from."
_CHECKPOINT = "a PyTorch checkpoint, which holds weights but no program", _FROM_PYTHON
_WEIGHTS = "a weight file, which holds no program", "Pass the program, with this as its --weights."
_ARRAYS = "a file of NumPy arrays, not a program", "Pass the program, with this as its --inputs."
_CORE_ML = (
    "a Core ML model that is not compiled, so it holds no MIL text",
    "On a Mac, run `xcrun coremlcompiler compile {path} .` and pass the .mlmodelc.",
)
# Each table gives what a thing is and the way forward. This one goes by a file's first bytes.
_BY_MAGIC = {
    rb"ML\xefR": (
        "MLIR bytecode, and fuser reads MLIR text",
        "Convert it with the tool of its dialect, such as `iree-opt {path} -o model.mlir`, "
        "`torch-mlir-opt` or `stablehlo-translate --deserialize`.",
    ),
    rb"GGUF": ("a GGUF file, which holds weights but no program", _FROM_PYTHON),
    rb"..\0\0TFL3": ("a TFLite model", _AS_ONNX),
    rb"..\0\0ORTM": ("a model in ONNX Runtime's own format", _ORIGINAL),
    rb"..\0\0ET\d\d": ("an ExecuTorch program", _ORIGINAL),
    rb"[fp]trt": ("a TensorRT engine", _ORIGINAL),
    rb"\x89HDF": ("an HDF5 file, such as a Keras model", _AS_ONNX),
    rb"IRPA|....\0\0\0\0\{": _WEIGHTS,
    rb"\x93NUMPY": _ARRAYS,
    rb"\x80[\x02-\x05]": ("a pickle, such as a PyTorch checkpoint", _FROM_PYTHON),
    rb"\x1f\x8b": ("a gzip archive", "Unpack it first."),
    rb"version https://git-lfs": ("a Git LFS pointer, not the file itself", "Run `git lfs pull`."),
}
# By the name of any member of a zip archive.
_BY_MEMBER = {
    r".*/constants\.pkl": ("a TorchScript module", "Export it as ONNX, or its source as a .pt2."),
    r".*/data\.pkl": _CHECKPOINT,
    r".*\.npy": _ARRAYS,
    r"model\.weights\.h5": ("a Keras model", _AS_ONNX),
}
# By a file in a folder.
_BY_CONTENTS = {
    "Manifest.json": _CORE_ML,
    "*.onnx": ("a folder, and an ONNX model is one file in it", "Pass {found}."),
    "saved_model.pb": ("a TensorFlow SavedModel", _AS_ONNX),
    "config.json": ("a Hugging Face model, whose program is Python code", _FROM_PYTHON),
    "model_index.json": ("a Hugging Face pipeline, whose program is Python code", _FROM_PYTHON),
}


def format_of(path: Path) -> Format:
    """Raises for a format that fuser knows and does not read. Anything unknown counts as text."""
    if path.suffix in (".mlpackage", ".mlmodel") and not (path / "model.mil").is_file():
        raise _refusal(path, *_CORE_ML)
    if path.is_dir() and not (path / "model.mil").is_file():
        for pattern, named in _BY_CONTENTS.items():
            for found in sorted(path.glob(pattern)):
                raise _refusal(path, *named, found=found)
    if not path.is_file():  # a pipe can be read only once
        return "text"
    if is_saved_build(path):
        return "saved build"
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise FuserError(f"cannot be read: {error.strerror}", place=str(path)) from None
    if head.startswith(b"PK\x03\x04"):
        return _format_of_zip(path)
    for magic, named in _BY_MAGIC.items():
        if re.match(magic, head, re.DOTALL):
            raise _refusal(path, *named)
    # The tag of a ModelProto's first field, `ir_version`. No text starts with that byte.
    return "onnx" if head.startswith(b"\x08") else "text"


def _format_of_zip(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        what = "a zip archive, such as a .pt2, that is damaged or cut off"
        raise _refusal(path, what, "Copy it again, as a binary file.") from None
    if any(n.endswith(("archive_format", "serialized_exported_program.json")) for n in names):
        return "pt2"
    for pattern, named in _BY_MEMBER.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise _refusal(path, *named)
    raise _refusal(path, "a zip archive, but not a .pt2", "Unpack it first.")


def _refusal(path: Path, what: str, remedy: str, found: Path | None = None) -> FuserError:
    remedy = remedy.format(path=path, found=found)
    return FuserError(f"this is {what}", place=str(path), remedy=remedy)
