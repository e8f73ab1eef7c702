"""The assertions that a program makes about its own values."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fuser.ir.nodes import Node, Origin

# Relative L2 errors that fuser's arithmetic is allowed, whatever a check asks.
FLOORS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
TF32_FLOOR = 3e-3
# The same for each `precision`. That of fp8 is twice the error of a deep network.
PRECISION_FLOORS = {"tf32": TF32_FLOOR, "fp16": TF32_FLOOR, "fp8": 0.25}

# Given the actual and the expected values, says which elements pass.
Tolerance = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Verdict:
    """A check's result. `misses` of the `count` elements are outside its own tolerance."""

    origin: Origin
    dtype: torch.dtype
    count: int
    misses: int
    relative_error: float

    def floor(self, precision: str | None = None) -> float | None:
        own = FLOORS.get(self.dtype)
        narrowed = self.dtype == torch.float32 or precision == "fp8"
        return PRECISION_FLOORS[precision] if own and precision and narrowed else own

    def passed(self, precision: str | None = None) -> bool:
        floor = self.floor(precision)
        return not self.misses or (floor is not None and self.relative_error <= floor)


@dataclass(frozen=True)
class Check:
    """An assertion that two values of a program agree."""

    origin: Origin
    actual: Node
    expected: Node
    tolerance: Tolerance

    def judge(self, actual: Tensor, expected: Tensor) -> Verdict:
        actual, expected = actual.cpu(), expected.cpu()
        misses = actual.numel() - int(self.tolerance(actual, expected).sum())
        error = _relative_error(actual.double(), expected.double())
        return Verdict(self.origin, actual.dtype, actual.numel(), misses, error)


@dataclass(frozen=True)
class Outcome:
    """The results and verdicts that a call of `Program.with_checks()` returns."""

    results: tuple[Tensor, ...]
    verdicts: tuple[Verdict, ...]


def same_values(actual: Tensor, expected: Tensor) -> Tensor:
    """Equality, under which a NaN matches a NaN."""
    return (actual == expected) | (actual.isnan() & expected.isnan())


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Infinite unless the two have the same infinities and NaNs in the same places."""
    finite = actual.isfinite() & expected.isfinite()
    if not (finite | same_values(actual, expected)).all():
        return math.inf
    distance = (actual[finite] - expected[finite]).norm()
    return float(distance / expected[finite].norm()) if distance else 0.0
