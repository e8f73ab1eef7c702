"""The options of `compile` and `explain`, and what they mean for a schedule."""

from collections.abc import Callable
from dataclasses import dataclass

from fuser.api.sources import Source
from fuser.codegen.configs import untuned_config
from fuser.errors import FuserError
from fuser.frontends.capture import Capture
from fuser.fusion.choices import USUAL, Choices
from fuser.fusion.siblings import Bundle
from fuser.passes.precision import Precision
from fuser.runtime.schedule import Schedule, make_schedule
from fuser.targets import Target
from fuser.targets.config import Config
from fuser.tuning.search import EFFORTS

_PRECISIONS = (None, "tf32", "fp16", "fp8")


@dataclass(frozen=True)
class Options:
    tune: str
    freeze: bool
    precision: str | None
    libraries: bool = True
    dynamic: bool = True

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
