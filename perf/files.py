"""Where the project's files are, and JSON that is never left half written."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fuser.errors import FuserError
from fuser.replacing import replacing

Record = TypeVar("Record")

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "perf" / "results"
# The environment variable that names the journal of `perf.resuming`.
JOURNAL = "PROOF_JOURNAL"


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def read_records(path: Path, key: str, make: Callable[..., Record]) -> list[Record]:
    """Those that the file lists under `key`, each made from its fields."""
    try:
        return [make(**fields) for fields in read_json(path).get(key, [])]
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise FuserError(
            f"{path} cannot be read as results: {error}",
            remedy="Give a file that `python -m perf` wrote.",
        ) from error


def files_at(path: Path) -> list[Path]:
    """A file, or the files of results in a folder."""
    return sorted(path.glob("*.json")) if path.is_dir() else [path]
