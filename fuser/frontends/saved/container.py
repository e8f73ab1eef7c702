"""A saved build on disk: a safetensors file of numbered blocks of bytes, and their checksums."""

import json
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from fuser.errors import FuserError
from fuser.frontends.saved import is_saved_build
from fuser.frontends.saved.schema import VERSION, Entry
from fuser.replacing import replacing

_CHECKSUMS = "checksums"
_COPY_AGAIN = "Copy it again, as a binary file, or save it again."


def as_block(entry: Entry) -> Tensor:
    text = json.dumps(entry.model_dump(exclude_defaults=True), separators=(",", ":"))
    return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)


def write_blocks(path: Path, blocks: Sequence[Tensor]) -> None:
    arrays = {str(number): block.numpy(force=True) for number, block in enumerate(blocks)}
    arrays[_CHECKSUMS] = np.array([zlib.crc32(array.data) for array in arrays.values()], np.int64)
    with replacing(path) as draft:
        try:
            save_file(arrays, draft, {"fuser": str(VERSION)})
        except SafetensorError as error:
            raise FuserError(f"cannot be written: {error}", place=str(path)) from None


def read_blocks(path: Path) -> list[Tensor]:
    """Copies, so that what was checked is what runs, whatever then happens to the file."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise FuserError(f"cannot be read: {error.strerror}", place=str(path)) from None
    if not is_saved_build(path):
        raise FuserError(
            "this is not a saved build, or its first bytes are damaged",
            place=str(path),
            remedy="Write one with `fuser build` or `save`. `fuser.compile` takes other programs.",
        )
    with refusing_damage(path), safe_open(path, framework="pt") as file:
        if (version := int(file.metadata()["fuser"])) > VERSION:
            raise FuserError(
                f"this saved build has format version {version}, which is newer than this release "
                f"of fuser reads ({VERSION})",
                place=str(path),
                remedy="Upgrade fuser, or save the build again with this release.",
            )
        require(version == VERSION, f"there is no format version {version}")
        checksums = file.get_tensor(_CHECKSUMS).tolist()
        mapped = [file.get_tensor(str(number)) for number in range(len(checksums))]
        with ThreadPoolExecutor() as threads:
            return list(threads.map(_checked_copy, mapped, checksums))


def _checked_copy(mapped: Tensor, checksum: int) -> Tensor:
    require(mapped.dtype == torch.uint8 and mapped.ndim == 1, "a block is not a row of bytes")
    block = mapped.clone()
    require(zlib.crc32(block.numpy().data) == checksum, "a block does not match its checksum")
    return block


def require(holds: object, complaint: str) -> None:
    """For use inside `refusing_damage`."""
    if not holds:
        raise ValueError(complaint)


@contextmanager
def refusing_damage(path: Path, remedy: str = _COPY_AGAIN) -> Iterator[None]:
    def damaged(how: str) -> FuserError:
        cause = f"this saved build is damaged or cut off: {how}"
        return FuserError(cause, place=str(path), remedy=remedy)

    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except LookupError:
        raise damaged("it refers to something that it does not hold") from None
    except (SafetensorError, ValueError, TypeError) as error:
        raise damaged(str(error)) from None
