"""fuser: a kernel-fusion compiler from PyTorch, MLIR and Core ML MIL to Triton."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fuser.errors import FuserError

if TYPE_CHECKING:
    from fuser.api import Compiled, check, compile, explain, load
    from fuser.frontends.program import Program
    from fuser.frontends.read import read
    from fuser.report.findings import Report
    from fuser.report.plan import Plan

__all__ = [
    "Compiled",
    "FuserError",
    "Plan",
    "Program",
    "Report",
    "check",
    "compile",
    "explain",
    "load",
    "read",
]

# PyTorch takes seconds to import, so each name is loaded when it is first used.
_MODULES = {
    **dict.fromkeys(("Compiled", "check", "compile", "explain", "load"), "fuser.api"),
    "Program": "fuser.frontends.program",
    "read": "fuser.frontends.read",
    "Plan": "fuser.report.plan",
    "Report": "fuser.report.findings",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fuser' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
