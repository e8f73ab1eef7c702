"""A schedule as users see it: a table, a dictionary, sources and binaries."""

import io
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from fuser.errors import FuserError
from fuser.ir.nodes import Constant, Node, Weight, short_name
from fuser.ir.printer import format_type
from fuser.report.plan_page import plan_page
from fuser.runtime.compiler import Compiler
from fuser.runtime.libraries.splitting import Split
from fuser.runtime.schedule import Fallback, Generated, Schedule, Step
from fuser.targets.config import Config

_WIDTH = 132


@dataclass(frozen=True)
class Build:
    """What one kernel compiled to. Registers and spills are for each thread."""

    name: str
    template: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: bool


class Plan:
    """A compiled call's kernels, launches and memory: what `fuser.explain` returns."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    @property
    def launches(self) -> int:
        return sum(map(_launches, self.schedule.steps))

    @property
    def flops(self) -> int:
        """Of its products and attentions."""
        return sum(group.flops for step in self.schedule.steps for group in step.bundle)

    @property
    def moved_bytes(self) -> int:
        """The least that its groups read and write."""
        return sum(group.bytes for step in self.schedule.steps for group in step.bundle)

    def to_dict(self) -> dict[str, Any]:
        schedule = self.schedule
        calls = [step.node.call for step in schedule.steps if isinstance(step, Fallback)]
        return {
            "target": schedule.target.name,
            "launches": self.launches,
            "unique_kernels": len(schedule.kernels),
            "arena_bytes": schedule.arena.nbytes,
            "peak_live_bytes": schedule.arena.peak_bytes,
            "weight_bytes": sum(
                n.nbytes for n in schedule.graph if isinstance(n, Weight | Constant)
            ),
            "overlapped": schedule.overlapped,
            "groups": [_described(number, step) for number, step in enumerate(schedule.steps)],
            "fallbacks": [{"op": call.name, "reason": call.reason} for call in calls],
        }

    def to_html(self, title: str = "") -> str:
        """One page, which needs no network: the data flow, and each group's ops and source."""
        return plan_page(self.schedule, self.to_dict(), title)

    def sources(self) -> dict[str, str]:
        """The Triton source of each distinct kernel, under a name that can be a file's."""
        return {
            f"{kernel.name}_{kernel.key[:8]}": kernel.source for kernel in self.schedule.kernels
        }

    def build(self) -> list[Build]:
        """Compiles every kernel for the target, and raises if one fails or does not fit."""
        target = self.schedule.target
        if not target.is_gpu:
            raise FuserError(
                "this plan is for the interpreter, so there is nothing to build",
                remedy="Plan for a GPU with fuser.explain(model, example_inputs, target='sm90').",
            )
        with Compiler(target) as compiler:
            futures = [(kernel, compiler.submit(kernel)) for kernel in self.schedule.kernels]
            built = [(kernel, future.result()) for kernel, future in futures]
        return [
            Build(
                k.name,
                k.config.template,
                b.registers,
                b.spilled_bytes,
                b.shared_bytes,
                b.tensor_cores,
            )
            for k, b in built
        ]

    def __str__(self) -> str:
        """Groups that are alike share a row."""
        plan = self.to_dict()
        table = Table(
            "count", "kernel", "ops", "result", "config", box=box.SIMPLE_HEAD, show_edge=False
        )
        rows = Counter(map(_row, plan["groups"]))
        for row, count in rows.items():
            table.add_row(str(count), *map(Text, row))
        console = Console(file=io.StringIO(), width=_WIDTH, color_system=None)
        with console.capture() as captured:
            console.print(table)
        lines = [line.rstrip() for line in captured.get().splitlines()]
        lines.append(
            f"{plan['target']}: {plan['launches']} launches of {plan['unique_kernels']} kernels, "
            f"arena {decimal(plan['arena_bytes'])}, weights {decimal(plan['weight_bytes'])}"
        )
        notes = (f"{each['op']} runs in PyTorch: {each['reason']}" for each in plan["fallbacks"])
        return "\n".join([*lines, *dict.fromkeys(notes)])


def _launches(step: Step) -> int:
    """A fallback counts as one launch, and one more to copy each result into the arena."""
    if isinstance(step, Fallback):
        return 1 + len(_results(step))
    rendering = step.rendering
    return len(step.kernels) + (rendering.library_launches if isinstance(rendering, Split) else 0)


def _results(step: Step) -> list[Node]:
    """An empty one, such as the token that keeps collectives in order, is never written."""
    return [node for group in step.bundle for node in group.outputs if node.numel]


def _described(number: int, step: Step) -> dict[str, Any]:
    groups = step.bundle
    template = step.config.template if isinstance(step, Generated) else "fallback"
    refusals = dict.fromkeys(refusal for group in groups for refusal in group.refusals)
    return {
        "name": f"{template}_{number}",
        "template": template,
        "ops": [op for group in groups for op in group.ops],
        "launches": _launches(step),
        "flops": sum(group.flops for group in groups),
        "bytes": sum(group.bytes for group in groups),
        "siblings": len(groups),
        "results": list(map(format_type, _results(step))),
        "place": (groups[0].anchor or groups[0].nodes[-1]).origin.place,
        "config": asdict(step.config) if isinstance(step, Generated) else None,
        "not_fused": [{"op": op, "reason": reason} for op, reason in refusals],
    }


def _row(group: dict[str, Any]) -> tuple[str, ...]:
    kernel = group["template"] + f" x{group['siblings']}" * (group["siblings"] > 1)
    ops = " ".join(dict.fromkeys(map(short_name, group["ops"])))
    results = list(dict.fromkeys(group["results"]))
    shown = " ".join(results[:2] + ["..."] * (len(results) > 2))
    return kernel, ops, shown, str(Config(**group["config"])) if group["config"] else ""
