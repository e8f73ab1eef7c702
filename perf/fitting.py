"""Fits a target's cost constants to the probes that were timed on it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from rich.table import Table

from fuser.targets import Target
from fuser.targets.costs import FITTED, Costs
from perf.files import read_json, write_json
from perf.probes import Probe
from perf.tables import table_of

_NAMES = list(vars(Costs()))
# How firmly a constant keeps to its default, which settles those that the probes say little about.
_PRIOR = 0.15
_ITERATIONS, _DELTA, _LONGEST_STEP = 12, 0.02, 0.5


def fit(probes: Sequence[Probe], target: Target) -> Costs:
    """Least squares on the logarithms of the times and of the constants, by Gauss-Newton."""
    defaults = np.array(list(vars(Costs()).values()))

    def costs(logs: np.ndarray) -> Costs:
        return Costs(*(float(f"{value:.3g}") for value in defaults * np.exp(logs)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        fitted = replace(target, costs=Costs(*defaults * np.exp(logs)))
        ratios = [probe.estimate_us(fitted) / probe.us for probe in probes]
        return np.concatenate([np.log(ratios), _PRIOR * logs])

    logs = np.zeros(len(_NAMES))
    errors = residuals(logs)
    for _ in range(_ITERATIONS):
        slopes = [(residuals(logs + _DELTA * axis) - errors) / _DELTA for axis in np.eye(len(logs))]
        step = np.linalg.lstsq(np.transpose(slopes), -errors)[0]
        step *= min(1, _LONGEST_STEP / max(abs(step).max(), _DELTA))
        # The model has corners, at which a whole step may overshoot.
        tried = [(residuals(logs + share * step), share) for share in (1, 0.5, 0.2)]
        better, share = min(tried, key=lambda pair: pair[0] @ pair[0])
        if better @ better > 0.999 * (errors @ errors):
            break
        logs, errors = logs + share * step, better
    return costs(logs)


def left_out_ratios(probes: Sequence[Probe], target: Target) -> list[float]:
    """Each probe's estimate over its time, under a fit to the probes of all other problems."""

    def problem(probe: Probe) -> object:
        return [(kernel.problem, kernel.sizes, kernel.dtype) for kernel in probe.kernels]

    fits: dict[str, Target] = {}
    for probe in probes:
        if (key := repr(problem(probe))) not in fits:
            others = [other for other in probes if problem(other) != problem(probe)]
            fits[key] = replace(target, costs=fit(others, target))
    return [probe.estimate_us(fits[repr(problem(probe))]) / probe.us for probe in probes]


def fit_table(probes: Sequence[Probe], fitted: Target, left_out: Sequence[float]) -> Table:
    unfitted = replace(fitted, costs=Costs())
    return table_of(
        {
            "probe": probe.name,
            "measured us": probe.us,
            "defaults": f"{probe.estimate_us(unfitted) / probe.us:.2f}",
            "fitted": f"{probe.estimate_us(fitted) / probe.us:.2f}",
            "left out": f"{ratio:.2f}",
        }
        for probe, ratio in zip(probes, left_out, strict=True)
    )


def save_fit(target: Target) -> None:
    write_json(FITTED, read_json(FITTED) | {target.name: vars(target.costs)})
