"""The part of the page for one GPU: only what `python -m perf run` measured on it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle

from markupsafe import Markup

from fuser.ir.scalar import type_name
from perf import results
from perf.contenders import CONTENDERS, RIVAL
from perf.dashboard.charts import Series, Value, bars, dots, roofline
from perf.dashboard.parts import (
    Mark,
    Part,
    Section,
    by_suite,
    commit_of,
    provenance,
    tabulated,
    trend,
)
from perf.provenance import is_simulator
from perf.results import Measurement
from perf.workloads import WORKLOADS

_MOST_KERNELS = 12
_MAIN = "fuser"
# fuser's marks are in cool colours, and its peers' in warm ones and greys.
_OURS = cycle(zip(("#1456c4", "#00a0b0", "#7a4fd1", "#2e8b3d", "#6fa8ff"), "o^vD<", strict=True))
_PEERS = cycle(zip(("#444444", "#9a9a9a", "#d9480f", "#e8a200"), "sPXp", strict=True))
SERIES = {
    name: Series(name, *next(_PEERS if c.is_peer else _OURS)) for name, c in CONTENDERS.items()
}


def measured_part(history: list[Measurement]) -> Part:
    """`history` is of one GPU, oldest first."""
    workloads, contenders = list(WORKLOADS), list(CONTENDERS)
    newest = sorted(
        results.latest(history),
        key=lambda each: (workloads.index(each.workload), contenders.index(each.contender)),
    )
    right = [each for each in newest if each.counts]

    def figures(
        title: str,
        note: str,
        unit: str,
        of: Callable[[Measurement], float | None],
        scale: float = 1,
    ) -> Section:
        marks = (_mark(each, Value((of(each) or 0) * scale)) for each in right)
        return Section(title, note, by_suite(partial(dots, unit=unit), marks))

    rows = zip(results.results_rows(newest), map(commit_of, newest), strict=True)
    sections = [
        provenance(history),
        *(_speed_up(right, peer) for peer in sorted(_peers(), key=lambda name: name != RIVAL)),
        figures("Launches", "All that the profiler saw, copies included.", "launches", _launches),
        figures("Cold compile", "With empty caches.", "seconds", lambda m: m.start_seconds),
        figures("Warm start", "With filled caches.", "seconds", lambda m: m.warm_start_seconds),
        figures("Load", "From a saved build to a result.", "seconds", lambda m: m.load_seconds),
        _new_shapes(right),
        figures("Memory", "The peak, weights included.", "MB", lambda m: m.peak_bytes, 1e-6),
        _errors(newest),
        _time_by_kernel(right),
        _roofline([each for each in right if each.contender == _MAIN]),
        _trend(history),
        Section("All figures", "", table=[row | {"commit": commit} for row, commit in rows]),
    ]
    alarms = [
        f"{each.workload}, {each.contender}: "
        + (each.failure.partition("\n")[0] if each.failure else "The answer is not right.")
        for each in newest
        if not each.counts
    ]
    note = (
        "Measured: the latest result of each contender. A wrong or failed one's times are left out."
    )
    if is_simulator(history[0].gpu):
        note = "Not a GPU: the simulator shows whether answers are right, and has no times."
    return Part(history[0].gpu or "CPU", note, sections, alarms)


def _peers() -> Iterator[str]:
    return (name for name, each in CONTENDERS.items() if each.is_peer)


def _launches(each: Measurement) -> int | None:
    return each.launches


def _mark(each: Measurement, value: Value) -> Mark:
    return Mark(SERIES[each.contender], each.workload, value)


def speed_up(ours: Measurement, peer: Measurement) -> Value:
    assert ours.ms and peer.ms
    least, most = (
        min(peer.bursts_ms) / max(ours.bursts_ms),
        max(peer.bursts_ms) / min(ours.bursts_ms),
    )
    return Value(peer.ms / ours.ms, least, most)


def _speed_up(right: list[Measurement], peer: str) -> Section:
    marks = (
        _mark(ours, speed_up(ours, other))
        for ours in right
        for other in right
        if ours.ms and not ours.is_peer and other.is_like(ours, peer)
    )
    return Section(
        f"Speed-up over {peer}",
        "Right of the line, fuser is faster. A mark is the ratio of the medians, under the same "
        "versions, and its bar spans the ratios of the fastest and slowest bursts.",
        by_suite(partial(dots, unit="times as fast", line_at=1), marks),
    )


def _new_shapes(right: list[Measurement]) -> Section:
    marks = (
        _mark(each, Value(each.new_shape_median, None, max(each.new_shape_seconds)))
        for each in right
        if each.new_shape_median
    )
    note = "The first call at a new length, from the third on: the median, with a bar to the worst."
    return Section("New shapes", note, by_suite(partial(dots, unit="seconds"), marks))


def _errors(newest: list[Measurement]) -> Section:
    marks = (_mark(each, Value(each.error or 0)) for each in newest)
    charts = by_suite(partial(dots, unit="relative L2 error"), marks)
    return Section("Error", "Against eager in true fp32, wrong answers included.", charts)


def _time_by_kernel(right: list[Measurement]) -> Section:
    folded: dict[str, list[Markup]] = {}
    for each in right:
        if each.kernels and each.contender in (_MAIN, RIVAL):
            times = sorted(
                ((f"{k['launches']} x {k['name']}", k["microseconds"]) for k in each.kernels),
                key=lambda pair: -pair[1],
            )
            rest = times[_MOST_KERNELS:]
            times[_MOST_KERNELS:] = [(f"{len(rest)} others", sum(time for _, time in rest))]
            marks = (Mark(SERIES[each.contender], name, Value(time)) for name, time in times)
            folded.setdefault(each.workload, []).append(bars(tabulated(marks), "µs a call"))
    note = "From PyTorch's profiler, by kernel's name. Launches that overlap count in full."
    return Section("Time by kernel", note, folded=folded)


def roofline_point(each: Measurement) -> tuple[float, float]:
    """FLOP a byte, and TFLOP/s."""
    assert each.flops and each.moved_bytes and each.ms
    return each.flops / each.moved_bytes, each.flops / each.ms / 1e9


def _roofline(ours: list[Measurement]) -> Section:
    roofs: dict[str, float] = {}
    suites: dict[bool, dict[str, tuple[float, float]]] = {False: {}, True: {}}
    for each in ours:
        if each.flops and each.roof_flops_per_second:
            workload = WORKLOADS[each.workload]
            name = f"{type_name(workload.dtype)} matmul"
            roofs[name] = max(roofs.get(name, 0), each.roof_flops_per_second / 1e12)
            suites[workload.is_fusion][each.workload] = roofline_point(each)
    bandwidth = max((each.roof_bytes_per_second or 0 for each in ours), default=0) / 1e12
    return Section(
        "Roofline",
        "The FLOPs of the products in fuser's plan, over the least bytes that it moves and over a "
        "call's time. The roofs are the best that PyTorch reached in the same runs, with TF32 on. "
        "What stays in a cache can pass the sloping one.",
        [roofline(points, roofs, bandwidth) for points in suites.values() if points],
    )


def _trend(history: list[Measurement]) -> Section:
    marks = (
        (m.workload, Mark(SERIES[m.contender], commit_of(m), Value(m.ms, *_ends(m.bursts_ms))))
        for m in history
        if m.counts and m.ms and not m.reused_from and m.contender in (_MAIN, "fuser_frozen", RIVAL)
    )
    note = "Time a call at each commit, in the order in which they were measured."
    return Section("Trend", note, trend(marks, "ms"))


def _ends(bursts: list[float]) -> tuple[float, float]:
    return min(bursts), max(bursts)
