"""The options of `compile` and `explain`, and what they mean for a schedule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from fuser.codegen.configs import untuned_config
from fuser.errors import FuserError
from fuser.frontends.capture import Capture
from fuser.fusion.choices import USUAL, Choices
from fuser.fusion.siblings import Bundle
from fuser.passes.precision import Precision
from fuser.runtime.schedule import Schedule, make_schedule
from fuser.specialise.source import Source
from fuser.targets import Target
from fuser.targets.config import Config
from fuser.tuning.search import EFFORTS

_PRECISIONS = (None, "tf32", "fp16", "fp8")
# `torch.compile`'s modes. Every plan is replayed as a graph, so one only says how hard to tune.
_MODES = {
    "default": "quick",
    "lite": "off",
    "reduce-overhead": "quick",
    "max-autotune": "full",
    "max-autotune-no-cudagraphs": "full",
}


@dataclass(frozen=True)
class Options:
    """The options of `fuser.compile`."""

    tune: str = "quick"
    freeze: bool = False
    precision: str | None = None
    libraries: bool = True
    dynamic: bool = True
    fullgraph: bool = False

    @classmethod
    def of(cls, mode: str | None, given: Mapping[str, Any]) -> "Options":
        """From a `torch.compile` mode and options by name, any of which may be unknown."""
        mode, names = mode or "default", [field.name for field in fields(cls)]
        for kind, values, allowed in (("mode", [mode], _MODES), ("option", given, names)):
            if unknown := [value for value in values if value not in allowed]:
                raise FuserError(
                    f"fuser has no {kind} {unknown[0]!r}",
                    remedy=f"Choose from {', '.join(map(repr, allowed))}.",
                )
        return cls(**{"tune": _MODES[mode], **given})

    def __post_init__(self) -> None:
        for name, allowed in (("tune", tuple(EFFORTS)), ("precision", _PRECISIONS)):
            if (value := getattr(self, name)) not in allowed:
                raise FuserError(
                    f"{name}={value!r} is not supported",
                    remedy=f"Choose from {', '.join(map(repr, allowed))}.",
                )

    def frozen(self, source: Source, capture: Capture) -> set[str]:
        """The weights to snapshot. One that the call itself changes stays live."""
        return source.frozen(capture, asked=self.freeze or self.precision == "fp8")

    def schedule(
        self,
        source: Source,
        capture: Capture,
        target: Target,
        choices: Choices = USUAL,
        choose: Callable[[Bundle, Target], Config] = untuned_config,
    ) -> Schedule:
        precision, frozen = self._precision(source, capture, target), self.frozen(source, capture)
        return make_schedule(capture.graph, target, precision, frozen, choices, choose)

    def _precision(self, source: Source, capture: Capture, target: Target) -> Precision:
        match self.precision:
            case "tf32":
                return Precision(tf32_matmul=True, tf32_conv=True)
            case "fp16":
                return Precision(fp16=True)
            case "fp8" if not (self.freeze or source.is_file):
                raise FuserError(
                    'precision="fp8" needs frozen weights, as it keeps a quantised copy of them',
                    remedy="Pass freeze=True, and call refresh() after changing a weight.",
                )
            case "fp8" if target.fp8 is None:
                raise FuserError(
                    f"{target.name} has no fp8 tensor cores",
                    remedy='Use precision="fp16". fp8 needs sm89 or later, gfx942 or gfx950.',
                )
            case "fp8":
                return Precision(fp16=True, fp8=target.fp8)
        return source.precision(capture, target)
