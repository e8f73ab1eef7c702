"""Inputs from `.npz` or `.npy` files or from a seed, and results into `.npz` files."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.program import Argument
from fuser.replacing import replacing

# How NumPy stores a bfloat16 array of ml_dtypes, which JAX uses.
_STORED_BFLOAT16 = np.dtype("V2")


def load_inputs(path: Path, arguments: Sequence[Argument]) -> list[Tensor]:
    return bound_inputs(read_arrays(path), arguments, path)


def bound_inputs(
    arrays: Mapping[str, np.ndarray], arguments: Sequence[Argument], path: Path
) -> list[Tensor]:
    """The arrays named after the arguments, or else `arr_0`, `arr_1`, ..., checked against them.

    A single argument takes any one array.
    """
    if len(arrays) == len(arguments) == 1:
        return [_as_input(array, arguments[0]) for array in arrays.values()]
    for names in ([argument.name for argument in arguments], numbered(len(arguments))):
        if set(names) == set(arrays):
            pairs = zip(names, arguments, strict=True)
            return [_as_input(arrays[name], argument) for name, argument in pairs]
    raise FuserError(
        f"it holds {len(arrays)} arrays ({', '.join(arrays)}), but the program takes "
        f"{len(arguments)}: {'; '.join(map(str, arguments))}",
        place=str(path),
        remedy="Name the arrays after the arguments, or arr_0, arr_1, ... in order.",
    )


def seeded_inputs(arguments: Sequence[Argument]) -> list[Tensor]:
    """Floats are standard normal. Integers are 0 or 1, which serve as indices and as masks."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(argument.declared_shape, generator=generator).to(argument.dtype)
        if argument.dtype.is_floating_point
        else torch.randint(2, argument.declared_shape, generator=generator).to(argument.dtype)
        for argument in arguments
    ]


def save_results(path: Path, results: Mapping[str, Tensor]) -> None:
    """Replaces `path` only once the new file is complete. bfloat16 is written as float32."""
    # Not `np.savez`, whose own keywords a result's name could clash with.
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, tensor in results.items():
            wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, wide.numpy(force=True))


def numbered(count: int) -> list[str]:
    return [f"arr_{position}" for position in range(count)]


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as stream:
            if stream.peek().startswith(np.lib.format.MAGIC_PREFIX):
                return {"arr_0": np.lib.format.read_array(stream)}
            with np.lib.npyio.NpzFile(stream) as file:
                return {name: np.asarray(array) for name, array in file.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FuserError(
            f"cannot be read as an .npz or .npy file: {error}",
            place=str(path),
            remedy="Write the inputs with numpy.savez, or a single one with numpy.save.",
        ) from None


def _as_input(array: np.ndarray, argument: Argument) -> Tensor:
    if array.dtype == _STORED_BFLOAT16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    elif array.dtype.kind in "biuf" and array.dtype.itemsize <= 8:
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    else:
        raise FuserError(f"the argument {argument} was given {array.dtype}", place=argument.place)
    if (tensor.dtype, argument.dtype) == (torch.float32, torch.bfloat16):
        tensor = tensor.bfloat16()  # NumPy has no bfloat16 of its own
    argument.bound_shape(tensor)
    return tensor
