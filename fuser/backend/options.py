"""`torch.compile`'s `mode` and `options`, as fuser's."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from fuser.api.options import Options
from fuser.errors import FuserError

# Every plan is replayed as a CUDA graph, so a mode only says how hard to tune.
_TUNING = {
    "default": "quick",
    "lite": "off",
    "reduce-overhead": "quick",
    "max-autotune": "full",
    "max-autotune-no-cudagraphs": "full",
}


def options_of(mode: str, given: Mapping[str, Any]) -> Options:
    names = [field.name for field in fields(Options)]
    for kind, values, allowed in (("mode", [mode], _TUNING), ("option", given, names)):
        if unknown := [value for value in values if value not in allowed]:
            raise FuserError(
                f"fuser has no {kind} {unknown[0]!r}",
                remedy=f"Choose from {', '.join(map(repr, allowed))}.",
            )
    usual: dict[str, Any] = {"tune": _TUNING[mode], "freeze": False, "precision": None}
    if given.get("precision") == "fp8" and not given.get("freeze"):
        raise FuserError('precision="fp8" needs frozen weights', remedy="Pass freeze=True.")
    return Options(**usual | dict(given))
