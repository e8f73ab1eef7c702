"""What a page is made of, and the steps from results to charts that all its parts share."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from markupsafe import Markup

from perf.dashboard.charts import Series, Value, Values, trends
from perf.planning import Planning
from perf.results import Measurement
from perf.workloads import WORKLOADS

_MOST_COMMITS = 16

Run = Measurement | Planning


@dataclass(frozen=True)
class Section:
    """One view: a title, with charts or a table."""

    title: str
    note: str
    charts: Sequence[Markup] = ()
    # Charts under headings that open.
    folded: Mapping[str, Sequence[Markup]] = field(default_factory=dict)
    table: Sequence[Mapping[str, object]] = ()

    def __bool__(self) -> bool:
        return bool(self.charts or self.folded or self.table)


@dataclass(frozen=True)
class Part:
    """The sections for one GPU or target, and the failures to show above them."""

    title: str
    note: str
    sections: Sequence[Section]
    alarms: Sequence[str] = ()


class Mark(NamedTuple):
    """One series' value in one row of a chart."""

    series: Series
    row: str
    value: Value


def tabulated(marks: Iterable[Mark]) -> Values:
    """A later mark takes an earlier one's place. Zero and infinity are left to the tables."""
    values: dict[Series, dict[str, Value]] = defaultdict(dict)
    for series, row, value in marks:
        if 0 < value.middle < math.inf:
            values[series][row] = value
    return values


def by_suite(chart: Callable[[Values], Markup], marks: Iterable[Mark]) -> list[Markup]:
    """A chart of the models and one of the single fusions, where there is anything to draw."""
    suites: dict[bool, list[Mark]] = {False: [], True: []}
    for mark in marks:
        suites[WORKLOADS[mark.row].is_fusion].append(mark)
    return [chart(values) for values in map(tabulated, suites.values()) if values]


def trend(marks: Iterable[tuple[str, Mark]], unit: str) -> list[Markup]:
    """Each mark comes with its workload, oldest first, and its row is its commit."""
    marks = list(marks)
    commits = list(dict.fromkeys(mark.row for _, mark in marks))[-_MOST_COMMITS:]
    panels = {
        name: tabulated(mark for of, mark in marks if of == name and mark.row in commits)
        for name in WORKLOADS
    }
    panels = {name: values for name, values in panels.items() if values}
    return [trends(panels, commits, unit)] if len(commits) > 1 and panels else []


def commit_of(run: Run) -> str:
    """Code that was not committed is told apart by its digest."""
    commit, _, dirty = (run.commit or "").partition("-")
    return commit[:8] + f"+{run.source_digest[:4]}" * bool(dirty or not commit)


def provenance(runs: Iterable[Run]) -> Section:
    rows = {tuple(_facts(run)): run.date[:10] for run in runs}
    table = [{"date": date, **dict(facts)} for facts, date in reversed(rows.items())]
    note = "Newest first. A + marks code that was not committed."
    return Section("Hardware, versions and commits", note, table=table)


def _facts(run: Run) -> Iterator[tuple[str, object]]:
    yield "commit", commit_of(run)
    for name, value in (run.hardware | run.versions).items():
        if value:
            yield ("GiB", round(value / 2**30)) if name == "gpu_bytes" else (name, value)
