"""The part of the page that needs no GPU: what `python -m perf plan` gives."""

from collections.abc import Callable, Mapping
from functools import partial

from perf.dashboard.charts import Series, Value, bars
from perf.dashboard.parts import Mark, Part, Section, by_suite, commit_of, provenance, trend
from perf.planning import Planned, Planning, planned_row
from perf.workloads import WORKLOADS

Figures = Mapping[Series, Callable[[Planned], float]]

_BLUE, _TEAL, _GREY = "#1456c4", "#00a0b0", "#b4bac4"
_LAUNCHES: Figures = {
    Series("default plan", _BLUE): lambda plan: plan.launches,
    Series("frozen plan", _TEAL, "^"): lambda plan: plan.frozen_launches,
}
_PEER: Figures = {
    Series("torch.compile (quoted)", _GREY): lambda p: WORKLOADS[p.workload].peer_launches or 0
}
_MOVED: Figures = {Series("default plan", _BLUE): lambda plan: plan.moved_bytes / 1e6}
_SECONDS: Figures = {
    Series("planning", _BLUE): lambda plan: plan.planning_seconds,
    Series("export", _GREY, "s"): lambda plan: plan.export_seconds,
}


def planned_part(history: list[Planning], target: str) -> Part:
    """`history` is oldest first."""
    found = [(run, plan) for run in history for plan in run.plans if plan.target == target]
    newest = {plan.workload: (run, plan) for run, plan in found}
    ordered = [newest[name] for name in WORKLOADS if name in newest]

    def section(title: str, note: str, unit: str, figures: Figures) -> Section:
        marks = (
            Mark(series, plan.workload, Value(figure(plan)))
            for _, plan in ordered
            for series, figure in figures.items()
        )
        return Section(title, note, by_suite(partial(bars, unit=unit), marks))

    def over_commits(title: str, unit: str, figures: Figures) -> Section:
        marks = (
            (plan.workload, Mark(series, commit_of(run), Value(figure(plan))))
            for run, plan in found
            for series, figure in figures.items()
        )
        return Section(title, "In the order in which the commits were planned.", trend(marks, unit))

    quoted = (
        "torch.compile's figures are not our measurements: they are quoted from the project's "
        "targets, which were set on an H100 with PyTorch 2.11."
    )
    table = [planned_row(plan) | {"commit": commit_of(run)} for run, plan in ordered]
    sections = [
        provenance(run for run, _ in found),
        section("Launches", f"For one call. {quoted}", "launches", {**_LAUNCHES, **_PEER}),
        section("Bytes moved", "The least that a call's kernels read and write.", "MB", _MOVED),
        section("Planning time", "On the CPU, with no kernel built.", "CPU seconds", _SECONDS),
        over_commits("Trend of launches", "launches", _LAUNCHES),
        over_commits("Trend of planning time", "CPU seconds", _SECONDS),
        Section("All figures", quoted, table=table),
    ]
    note = "Planned, not measured on a GPU: these untuned plans say nothing yet of a call's time."
    return Part(f"Planning for {target}", note, sections)
