"""Measurements: what is recorded of each, how they are stored and judged, and their table."""

import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from rich.table import Table

from perf.accuracy import allowed_error
from perf.contenders import CONTENDERS, RIVAL, in_reduce_overhead_mode
from perf.files import read_records, write_json
from perf.provenance import is_simulator
from perf.tables import table_of
from perf.workloads import WORKLOADS

# All that is kept of a run on the simulator, whose clocks say nothing of a GPU.
_TRUE_ON_A_SIMULATOR = {
    *("workload", "contender", "hardware", "versions", "commit", "source_digest", "date"),
    *("reused_from", "failure", "right", "error", "eager_error", "fp16_error"),
    *("planned_launches", "flops", "moved_bytes", "new_shape_compiles"),
    *("start_peak_bytes", "peak_bytes"),
}


@dataclass(frozen=True)
class Measurement:
    """One contender on one workload. What was not measured is None."""

    workload: str
    contender: str
    hardware: dict[str, Any]
    versions: dict[str, Any]
    commit: str | None
    source_digest: str
    date: str
    # The file that it was taken from, instead of being measured again.
    reused_from: str | None = None
    failure: str | None = None
    right: bool | None = None
    # Relative to eager in true fp32: its own error, and that of eager in the workload's type.
    error: float | None = None
    eager_error: float | None = None
    # For fp8, its error relative to eager in fp16.
    fp16_error: float | None = None
    # The median of the bursts.
    ms: float | None = None
    bursts_ms: list[float] = field(default_factory=list)
    # All that the profiler saw, those of them that fuser generated, and what its plan states.
    launches: int | None = None
    generated_launches: int | None = None
    planned_launches: int | None = None
    # The plan's work: its products, and the least that its kernels read and write.
    flops: int | None = None
    moved_bytes: int | None = None
    # What the GPU reached in the same process, on a large matmul of this type and a large copy.
    roof_flops_per_second: float | None = None
    roof_bytes_per_second: float | None = None
    # Until it is ready to replay: with empty caches, and in a new process with those it filled.
    start_seconds: float | None = None
    warm_start_seconds: float | None = None
    # From a saved build to its first result, in a new process with those caches.
    load_seconds: float | None = None
    # The first call at each length from the third on, and how many of them compiled anything.
    new_shape_seconds: list[float] = field(default_factory=list)
    new_shape_compiles: int | None = None
    start_peak_bytes: int | None = None
    peak_bytes: int | None = None
    kernels: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Every result passes through here, so a simulator's times are never stored or shown."""
        for each in fields(self) if is_simulator(self.gpu) else ():
            if each.name not in _TRUE_ON_A_SIMULATOR:
                object.__setattr__(self, each.name, [] if each.default_factory is list else None)

    @property
    def counts(self) -> bool:
        return bool(self.right) and self.failure is None

    @property
    def gpu(self) -> str | None:
        return self.hardware["gpu"]

    @property
    def is_peer(self) -> bool:
        return CONTENDERS[self.contender].is_peer

    @property
    def usual_ms(self) -> tuple[float, float]:
        """The range of the bursts, less a quarter at each end, so that no stray one widens it."""
        ordered, cut = sorted(self.bursts_ms), len(self.bursts_ms) // 4
        return ordered[cut], ordered[-1 - cut]

    @property
    def new_shape_median(self) -> float | None:
        return statistics.median(self.new_shape_seconds) if self.new_shape_seconds else None

    @property
    def kernel_us(self) -> float:
        """The profiled call's kernels, without its copies. Launches that overlap count in full."""
        return sum(k["microseconds"] for k in self.kernels if not k["name"].startswith("Memcpy"))

    def is_like(self, other: "Measurement", contender: str | None = None) -> bool:
        """Whether this is `other`'s contender, or the one named, on its workload and machine."""
        return (
            (self.workload, self.contender) == (other.workload, contender or other.contender)
            and self.gpu == other.gpu
            and self.versions == other.versions
        )


def load(path: Path) -> list[Measurement]:
    return read_records(path, "measurements", Measurement)


def history(paths: Iterable[Path]) -> list[Measurement]:
    """Oldest first, without the workloads and contenders that no longer exist."""
    found = (m for p in paths for m in load(p) if m.workload in WORKLOADS)
    return sorted((m for m in found if m.contender in CONTENDERS), key=lambda each: each.date)


def latest(measurements: Iterable[Measurement]) -> list[Measurement]:
    """Of each contender, on each workload and GPU."""
    ordered = sorted(measurements, key=lambda each: each.date)
    return list({(each.workload, each.contender, each.gpu): each for each in ordered}.values())


def record(path: Path, new: Measurement) -> list[Measurement]:
    """Adds it to the file, in place of any like it. Returns all that the file then holds."""
    held = [each for each in load(path) if not each.is_like(new)] + [new]
    held = [replace(each, right=_is_right(each, held)) for each in held]
    write_json(path, {"measurements": [asdict(each) for each in held]})
    return held


def stored_like(wanted: Measurement, paths: Iterable[Path]) -> Measurement | None:
    """The latest that counts, marked as reused."""
    found = [
        replace(each, reused_from=each.reused_from or path.name)
        for path in paths
        for each in load(path)
        if each.is_like(wanted) and each.counts
    ]
    return max(found, key=lambda each: each.date, default=None)


def _is_right(measurement: Measurement, others: list[Measurement]) -> bool | None:
    """The rival's error widens the limit only if it is itself right by eager's."""
    if measurement.error is None or measurement.eager_error is None:
        return None
    errors = [measurement.eager_error]
    rival = _rival_of(measurement, others)
    if rival and rival.error is not None and rival.error <= allowed_error(*errors):
        errors.append(rival.error)
    return measurement.error <= max(allowed_error(*errors), CONTENDERS[measurement.contender].floor)


def _rival_of(measurement: Measurement, others: list[Measurement]) -> Measurement | None:
    return next((each for each in others if each.is_like(measurement, RIVAL)), None)


def results_table(measurements: list[Measurement]) -> Table:
    return table_of(results_rows(measurements))


def results_rows(measurements: list[Measurement]) -> list[dict[str, object]]:
    order = list(WORKLOADS)
    ordered = sorted(measurements, key=lambda each: order.index(each.workload))
    return [_row(each, measurements) for each in ordered]


def _row(each: Measurement, others: list[Measurement]) -> dict[str, object]:
    workload, rival = WORKLOADS[each.workload], _rival_of(each, others)
    mode = in_reduce_overhead_mode(workload)
    peers = ((o.start_seconds, o.peak_bytes) for o in others if o.is_like(each, mode))
    its_seconds, its_bytes = next(peers, (None, None))
    # A wrong answer's time is recorded, but is not shown as if it counted.
    ms = each.ms if each.right else None
    notes = {"WRONG": each.right is False, "FAILED": each.failure, "reused": each.reused_from}
    notes["simulated: no times"] = is_simulator(each.gpu)
    return {
        "workload": each.workload,
        "contender": each.contender,
        "ms": _shown(ms, ".4g"),
        "spread": _shown(ms and (max(each.bursts_ms) - min(each.bursts_ms)) / ms, ".0%"),
        "speed-up": _shown(
            rival.ms / ms if ms and rival and rival.right and rival.ms else None, ".2f"
        ),
        "goal": _goal(each, rival) if ms and not each.is_peer else "",
        "kernel us": _shown(each.kernel_us if ms and each.kernels else None, ".1f"),
        "error": _shown(each.error, ".1e"),
        "vs fp16": _shown(each.fp16_error, ".1e"),
        "launches": _shown(each.launches, "d"),
        "generated": _shown(each.generated_launches, "d"),
        "planned": _shown(each.planned_launches, "d"),
        "cold s": _shown(each.start_seconds, ".1f"),
        "cold ratio": _shown(_ratio(each.start_seconds, its_seconds), ".2f"),
        "warm s": _shown(each.warm_start_seconds, ".1f"),
        "load s": _shown(each.load_seconds, ".1f"),
        "new shape s": _new_shapes(each),
        "peak MB": _shown(each.peak_bytes and each.peak_bytes / 1e6, ".0f"),
        "peak ratio": _shown(_ratio(each.peak_bytes, its_bytes), ".2f"),
        "note": " ".join(note for note, applies in notes.items() if applies),
    }


def _new_shapes(each: Measurement) -> str:
    if not (seconds := each.new_shape_seconds):
        return ""
    compiles = f"{each.new_shape_compiles} of {len(seconds)} compiled"
    return f"{each.new_shape_median:.2g}, worst {max(seconds):.2g}, {compiles}"


def _goal(each: Measurement, rival: Measurement | None) -> str:
    workload = WORKLOADS[each.workload]
    if limit := workload.target_kernel_us:
        return _judged(each.kernel_us, limit, f"{each.kernel_us:.1f} of {limit:g} us")
    if workload.held_out:
        limit = rival.ms if rival and rival.right else None
    else:
        limit = workload.target_fp8_ms if each.contender == "fuser_fp8" else workload.target_ms
    return _judged(each.ms, limit, f"{limit:.4g} ms") if limit else ""


def _judged(value: float | None, limit: float, goal: str) -> str:
    return f"{goal}: {'met' if value <= limit else 'MISSED'}" if value else ""


def _ratio(value: float | None, other: float | None) -> float | None:
    return value / other if value and other else None


def _shown(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
