"""What the commands have in common: their flags, their statuses and their notices."""

import sys
from dataclasses import dataclass
from pathlib import Path

DONE, CHECK_FAILED, BAD_INPUT = range(3)


@dataclass(frozen=True)
class Request:
    """A FILE, and the flags that every command takes with it."""

    file: Path
    inputs: Path | None
    weights: str | None
    entry: str | None
    partial: bool
    precision: str | None
    tune: str


def notify(message: str) -> None:
    print(f"fuser: {message}", file=sys.stderr)
