"""What a result was measured on, and with which code."""

import hashlib
import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from perf.files import ROOT

_LIBRARIES = ("torch", "triton", "transformers", "diffusers")
_SOURCE_FOLDERS = ("fuser", "templates", "perf", "tests")
_SOURCE_SUFFIXES = (".py", ".jinja", ".lark", ".cpp", ".h")


def stamp(device: str) -> dict[str, Any]:
    """What is stored with every result."""
    return {
        "hardware": hardware(device),
        "versions": versions(),
        "commit": commit(),
        "source_digest": source_digest(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def hardware(device: str) -> dict[str, object]:
    card = torch.cuda.get_device_properties(0) if device == "cuda" else None
    return {
        "gpu": card.name if card else None,
        "gpu_bytes": card.total_memory if card else None,
        "cpu": platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
    }


def is_simulator(gpu: object) -> bool:
    """Whether this is the name under which `tests/simulator` shows its card."""
    return isinstance(gpu, str) and gpu.startswith("Simulated")


def versions() -> dict[str, str | None]:
    toolkit = torch.version.cuda or torch.version.hip
    libraries = {name: _version_of(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), "toolkit": toolkit, **libraries}


def commit() -> str | None:
    """A copy of the tree that has no history can be told its commit in `FUSER_COMMIT`."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        found = ""
    return os.environ.get("FUSER_COMMIT") or found or None


def source_digest(root: Path = ROOT) -> str:
    """Tells one state of the code from another, whether or not it is committed."""
    digest = hashlib.sha256()
    for folder in _SOURCE_FOLDERS:
        for path in sorted((root / folder).rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES:
                digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def _version_of(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
