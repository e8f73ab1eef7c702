"""`torch.compile`'s `mode` and `options`, as fuser's."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from torch import nn

from fuser.api.options import Options
from fuser.api.sources import Source
from fuser.errors import FuserError
from fuser.frontends.capture import Capture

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
    return _Options(**usual | dict(given))


class _Options(Options):
    def frozen(self, source: Source, capture: Capture) -> set[str]:
        """Only parameters, since another graph may change a buffer that this one only reads."""
        frozen = super().frozen(source, capture)
        return {name for name in frozen if isinstance(capture.weights[name], nn.Parameter)}
