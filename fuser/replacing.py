"""Writing files without loss: a failure leaves the old file whole, and no input is replaced."""

import itertools
import os
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fuser.errors import FuserError


def require_not_inputs(outputs: Iterable[Path], inputs: Callable[[], Iterable[Path]]) -> None:
    """Refuses an output that is one of `inputs()`, by any name or link."""
    if existing := [output for output in outputs if output.is_file()]:
        for source, output in itertools.product(filter(Path.is_file, inputs()), existing):
            if output.samefile(source):
                raise FuserError(
                    f"writing this would replace the input {source}",
                    place=str(output),
                    remedy="Name another output.",
                )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the file's place and its permissions."""
    try:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise FuserError("cannot be written: it is not an ordinary file", place=str(path))
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fuser-") as folder:
            draft = Path(folder, "draft")
            draft.touch()
            mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
            yield draft
            with draft.open("rb") as written:
                os.fsync(written)
            draft.chmod(mode)
            draft.replace(target)
    except OSError as error:
        raise FuserError(f"cannot be written: {error.strerror}", place=str(path)) from None
