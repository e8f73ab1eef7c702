"""What `fuser.check` found."""

from dataclasses import dataclass
from pathlib import Path

from fuser.ir.nodes import short_name


@dataclass(frozen=True)
class Finding:
    """A relative L2 error against float64, and how much is allowed. NaNs that differ give NaN."""

    name: str
    ops: tuple[str, ...]
    place: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


@dataclass(frozen=True)
class Report:
    """The result of `fuser.check`: a finding for each group and each output.

    Each group is judged on the operands that it was really given, so an error does not spread.
    `results` judges the whole call against the program as it was before any pass rewrote it.
    """

    groups: tuple[Finding, ...]
    results: Finding
    # A folder whose `run.py` repeats the first group that departs.
    reproducer: Path | None = None

    @property
    def first_departure(self) -> Finding | None:
        return next((each for each in (*self.groups, self.results) if not each.ok), None)

    @property
    def ok(self) -> bool:
        return self.first_departure is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        findings = (*self.groups, self.results)
        width = max(len(each.name) for each in findings)
        lines = [f"{'group':{width}}  {'error':>8}  {'allowed':>8}"]
        for each in findings:
            ops = " ".join(map(short_name, each.ops))
            verdict = "ok" if each.ok else "DEPARTS"
            figures = f"{each.error:8.1e}  {each.allowed:8.1e}"
            lines.append(f"{each.name:{width}}  {figures}  {verdict:7}  {ops}".rstrip())
        return "\n".join([*lines, *self._conclusion()])

    def _conclusion(self) -> list[str]:
        first = self.first_departure
        if first is None:
            return ["every group agrees with the reference, and so do the results"]
        if first is self.results:
            return ["every group agrees, but the results depart: suspect a pass, or the arena"]
        place = f" at {first.place}" if first.place else ""
        lines = [f"the first to depart is {first.name}: {', '.join(first.ops)}{place}"]
        return lines + [f"to repeat it: python {self.reproducer}/run.py"] * bool(self.reproducer)
