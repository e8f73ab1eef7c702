"""What has been measured of one kernel, as the disk cache keeps it."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from fuser.targets.config import Config

# The time of a config that is wrong, or does not build.
DROPPED = math.inf


@dataclass
class Record:
    """The configs that have been tried. Nothing in it is a guess."""

    # Microseconds, `DROPPED`, or None for a config that is verified but not timed.
    times: dict[Config, float | None] = field(default_factory=dict)
    # The best config's kernels when it was verified: another release may render others.
    kernels: list[str] = field(default_factory=list)
    # Once a search has ended, the least gain that it looked for, in the cost model's microseconds.
    resolution: float = math.inf

    @property
    def timed(self) -> dict[Config, float]:
        return {c: t for c, t in self.times.items() if t is not None and t != DROPPED}

    @property
    def best(self) -> Config | None:
        """The fastest config or, if none has been timed, the first that is verified."""
        if timed := self.timed:
            return min(timed, key=timed.__getitem__)
        return next((c for c, t in self.times.items() if t is None), None)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"times": [(asdict(c), time) for c, time in self.times.items()]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        times = {Config(**config): time for config, time in fields["times"]}
        return cls(times, fields["kernels"], fields["resolution"])
