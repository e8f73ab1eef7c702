"""Saved builds: the `.fuser` format, both ways. docs/saved-builds.md describes it."""

from pathlib import Path

# A safetensors file has the length of its header, and then the header, whose metadata is first.
_OPENING = b'{"__metadata__":{"fuser":'


def is_saved_build(path: Path) -> bool:
    """By its first bytes, and without importing what reads the rest."""
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            return file.read(8 + len(_OPENING))[8:] == _OPENING
    except OSError:
        return False
