"""The disk cache of binaries and tuning records. Losing it costs only time."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import platformdirs

LIMIT_BYTES = 2 << 30
_SUFFIX = ".entry"


class Cache:
    """A folder of JSON values under JSON keys, which processes share. A damaged entry is a miss."""

    def __init__(self, folder: Path | None = None) -> None:
        default = os.environ.get("FUSER_CACHE_DIR") or platformdirs.user_cache_dir("fuser")
        self.folder = folder or Path(default)

    def get(self, key: Any) -> Any:
        path = self._path(key)
        try:
            checksum, _, payload = path.read_bytes().partition(b"\n")
            if path.stat().st_uid != os.geteuid():  # entries are code, and the folder may be shared
                return None
        except OSError:
            return None
        with suppress(OSError):
            path.touch()  # `trim` drops the least recently used
        return json.loads(payload) if checksum.decode("latin-1") == _digest(payload) else None

    def put(self, key: Any, value: Any) -> None:
        payload = json.dumps(value).encode()
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Named as an entry, so that one left by a crash is trimmed like any other.
            with tempfile.NamedTemporaryFile(dir=self.folder, suffix=_SUFFIX, delete=False) as file:
                file.write(_digest(payload).encode() + b"\n" + payload)
            os.replace(file.name, self._path(key))

    @contextmanager
    def locked(self, key: Any, timeout: float) -> Iterator[bool]:
        """Locks an entry, and gives False if another process still has it after `timeout` seconds.

        A lock ends with its process. Where files cannot be locked, this always gives True.
        """
        path, granted = self._path(key).with_suffix(".lock"), True
        with ExitStack() as held:
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(path, timeout, mode=0o600))
                # Whoever still gets hold of the old file finds the entry made.
                held.callback(_remove, path)
            except filelock.Timeout:
                granted = False
            except (OSError, NotImplementedError):
                pass
            yield granted

    def entries(self) -> dict[Path, os.stat_result]:
        found = {}
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with suppress(OSError):  # another process may be trimming
                found[path] = path.stat()
        return found

    def trim(self, limit: int = LIMIT_BYTES) -> None:
        """Evicts the least recently used entries until the rest fit; a limit of 0 clears it."""
        kept = 0
        for path, status in sorted(self.entries().items(), key=lambda item: -item[1].st_mtime):
            kept += status.st_size
            if kept > limit or not status.st_size:
                _remove(path)

    def _path(self, key: Any) -> Path:
        return self.folder / (_digest(json.dumps(key).encode()) + _SUFFIX)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
