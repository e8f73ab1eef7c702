"""What can be said of a workload without a GPU: its plans, and what their kernels build to."""

import time
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rich.table import Table

from fuser.codegen.templates import TEMPLATES
from fuser.report.plan import Plan
from fuser.specialise.options import Options
from fuser.specialise.source import source_of
from fuser.targets import target_named
from perf.files import read_records, write_json
from perf.tables import table_of
from perf.workloads import WORKLOADS, Case, tf32


class Exported:
    """A model that is captured once, however many plans are made of it."""

    def __init__(self, case: Case) -> None:
        module, inputs = case
        self._source = source_of(module)
        self._capture = self._source.capture((inputs, {}))

    def plan(self, target: str, *, freeze: bool) -> Plan:
        options, machine = Options(tune="off", freeze=freeze, precision=None), target_named(target)
        with tf32(True):
            return Plan(options.schedule(self._source, self._capture, machine))


@dataclass(frozen=True)
class Built:
    """What compiling a plan's kernels gave."""

    seconds: float
    kernels: int
    spilling: int
    most_spilled_bytes: int
    contracting: int
    # The names of the kernels that contract without tensor cores.
    off_tensor_cores: list[str]


@dataclass(frozen=True)
class Planned:
    """A workload's untuned plan, in figures. Seconds are CPU time, but for the build's."""

    workload: str
    target: str
    launches: int
    frozen_launches: int
    fallbacks: int
    unique_kernels: int
    arena_bytes: int
    peak_live_bytes: int
    flops: int
    moved_bytes: int
    export_seconds: float
    planning_seconds: float
    built: Built | None


@dataclass(frozen=True)
class Planning:
    """The plans of one run, and where they come from."""

    hardware: dict[str, Any]
    versions: dict[str, Any]
    commit: str | None
    source_digest: str
    date: str
    plans: list[Planned]

    def only(self, workloads: Container[str]) -> "Planning":
        return replace(self, plans=[each for each in self.plans if each.workload in workloads])

    def save(self, path: Path) -> None:
        write_json(path, {"plannings": [asdict(self)]})


def stored_plannings(paths: Iterable[Path]) -> list[Planning]:
    """Oldest first."""

    def planned(built: dict[str, Any] | None, **fields: Any) -> Planned:
        return Planned(**fields, built=Built(**built) if built else None)

    def planning(plans: list[dict[str, Any]], **stamp: Any) -> Planning:
        return Planning(**stamp, plans=[planned(**each) for each in plans])

    found = (each for path in paths for each in read_records(path, "plannings", planning))
    return sorted(found, key=lambda each: each.date)


def plan_workload(name: str, target: str, *, build: bool) -> Planned:
    case = WORKLOADS[name].build("meta")
    start = time.process_time()
    exported = Exported(case)
    captured = time.process_time()
    plan = exported.plan(target, freeze=False)
    facts = plan.to_dict()
    planned = time.process_time()
    return Planned(
        workload=name,
        target=target,
        launches=plan.launches,
        frozen_launches=exported.plan(target, freeze=True).launches,
        fallbacks=len(facts["fallbacks"]),
        unique_kernels=facts["unique_kernels"],
        arena_bytes=facts["arena_bytes"],
        peak_live_bytes=facts["peak_live_bytes"],
        flops=plan.flops,
        moved_bytes=plan.moved_bytes,
        export_seconds=captured - start,
        planning_seconds=planned - captured,
        built=build_plan(plan) if build else None,
    )


def build_plan(plan: Plan) -> Built:
    start = time.monotonic()
    builds = plan.build()
    # The launch that adds up the parts of a split sum has nothing to multiply.
    contracting = [
        each
        for each in builds
        if TEMPLATES[each.template].tensor_cores and not each.name.endswith("_merge")
    ]
    return Built(
        seconds=time.monotonic() - start,
        kernels=len(builds),
        spilling=sum(each.spilled_bytes > 0 for each in builds),
        most_spilled_bytes=max(each.spilled_bytes for each in builds),
        contracting=len(contracting),
        off_tensor_cores=[each.name for each in contracting if not each.tensor_cores],
    )


def plans_table(plans: Iterable[Planned]) -> Table:
    return table_of(map(planned_row, plans))


def planned_row(plan: Planned) -> dict[str, object]:
    workload = WORKLOADS[plan.workload]
    row = {
        "workload": plan.workload,
        "launches": plan.launches,
        "frozen": plan.frozen_launches,
        "target": workload.target_launches or "",
        "torch.compile": workload.peer_launches or "",
        "fallbacks": plan.fallbacks,
        "kernels": plan.unique_kernels,
        "moved MB": f"{plan.moved_bytes / 1e6:.1f}",
        "arena MB": f"{plan.arena_bytes / 1e6:.1f}",
        "over peak": f"{plan.arena_bytes / plan.peak_live_bytes:.2f}",
        "export s": f"{plan.export_seconds:.1f}",
        "planning s": f"{plan.planning_seconds:.1f}",
    }
    if built := plan.built:
        on_tensor_cores = built.contracting - len(built.off_tensor_cores)
        row |= {
            "build s": f"{built.seconds:.0f}",
            "spilling": f"{built.spilling} ({built.most_spilled_bytes} B)",
            "tensor cores": f"{on_tensor_cores} of {built.contracting}",
        }
    return row
