"""Runs what is still unproved on a GPU, most important first, in as many sittings as it takes.

Its folder holds `proof.json` (each step's outcome), `results.json` and `log.txt`.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.table import Table

from perf import provenance
from perf.contenders import CONTENDERS
from perf.files import read_json, write_json
from perf.processes import GRACE_SECONDS, Exit, run_python
from perf.tables import table_of
from perf.workloads import WORKLOADS

PASSED, FAILED, OUT_OF_TIME, NOT_RUN = "passed", "failed", "out of time", "not run"
RESULTS_FILE = "results.json"

# With less time left than this, a step would hardly get past importing PyTorch.
_LEAST_SECONDS = 20
_SHOWN_OUTPUT = 2500
_MOST_TEST_PROCESSES = 8
_SLICE, _MODELS = "tests/gpu/test_slice.py", "tests/gpu/test_workloads.py"
_TEMPLATES, _SPECIALISED = "tests/codegen", "tests/gpu/test_specialised.py"
_COLD_ONLY = "--no-warm-start", "--no-new-shapes"


@dataclass(frozen=True)
class Step:
    name: str
    # For `python`.
    arguments: Sequence[str]
    # So that a hang cannot take the whole sitting.
    most_seconds: float = float("inf")
    # Whether the later steps are pointless until it passes.
    is_gate: bool = False


def steps_into(folder: Path) -> list[Step]:
    pytest = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    # Tests time nothing, so they can share the GPU. Half the cores are left for compiling.
    processes = min(_MOST_TEST_PROCESSES, len(os.sched_getaffinity(0)) // 2)
    parallel = [*pytest, "-n", str(processes), "--continue-on-collection-errors"]
    others = [f"--ignore={path}" for path in (_SLICE, _TEMPLATES, _SPECIALISED, _MODELS)]
    # The largest workloads are marked slow, and slow tests run only if they are named.
    models = [*parallel, "-m", "gpu and (slow or not slow)", _MODELS, "-k"]
    steps = [
        Step("slice", [*pytest, "-x", _SLICE], 120, is_gate=True),
        Step("templates", [*parallel, _TEMPLATES], 300),
        Step("tests", [*parallel, *others], 300),
        # It may hang, so it has a step of its own.
        Step("specialised", [*parallel, "-x", _SPECIALISED], 180),
        Step("workloads", [*models, "not held_out"], 480),
    ]
    held_out = Step("held_out", [*models, "held_out"], 480)
    return [*steps, *_timings(folder, held_out=False), held_out, *_timings(folder, held_out=True)]


def _timings(folder: Path, *, held_out: bool) -> list[Step]:
    run = ["-m", "perf", "run", "--output", str(folder.resolve() / RESULTS_FILE)]
    ours = [name for name, each in CONTENDERS.items() if not (each.is_peer or each.is_variant)]
    peers = [name for name, each in CONTENDERS.items() if each.is_peer]

    def timing(label: str, name: str, contenders: list[str], *options: str) -> Step:
        chosen = (f"--contender={contender}" for contender in contenders)
        return Step(f"{label}:{name}", [*run, name, *chosen, *options])

    def beside_peers(names: list[str]) -> list[Step]:
        """The peers take far longer to compile, so fuser's own figures come first."""
        return [
            *(timing("fuser", name, ours, "--no-new-shapes") for name in names),
            *(timing("peers", name, peers, "--reuse", *_COLD_ONLY) for name in names),
        ]

    chosen = {name: each for name, each in WORKLOADS.items() if each.held_out == held_out}
    # These take the place of earlier results, and add the peer's warm start and the new shapes.
    serving = [
        timing(f"serving:{contender}", name, [contender])
        for name, workload in chosen.items()
        for contender, each in CONTENDERS.items()
        if each.for_any_size and workload.inputs_of_length
    ]
    # A step for each variant, as one that runs out of time starts again.
    variants = [
        timing(variant, name, [variant], *_COLD_ONLY)
        for name, workload in chosen.items()
        for variant, each in CONTENDERS.items()
        if each.is_variant and each.suits(workload)
    ]
    return [
        *beside_peers(
            [name for name, each in chosen.items() if not (each.large or each.is_fusion)]
        ),
        *serving,
        *beside_peers([name for name, each in chosen.items() if each.large]),
        *beside_peers([name for name, each in chosen.items() if each.is_fusion]),
        *variants,
    ]


class Proof:
    """An outcome stands until a source file, the GPU or a library's version changes."""

    def __init__(self, folder: Path, device: str) -> None:
        self._path, self._log = folder / "proof.json", folder / "log.txt"
        self._subject = {
            "source_digest": provenance.source_digest(),
            "gpu": provenance.hardware(device)["gpu"],
            "versions": provenance.versions(),
        }
        self._records: dict[str, dict[str, Any]] = read_json(self._path)

    def outcome(self, step: Step) -> str:
        return self._record(step).get("outcome", NOT_RUN)

    def advance(self, steps: Sequence[Step], seconds: float) -> None:
        deadline = time.monotonic() + seconds - GRACE_SECONDS
        for step in steps:
            if self.outcome(step) == PASSED:
                continue
            left = deadline - time.monotonic()
            if left < _LEAST_SECONDS:
                return
            print(f"{step.name} ...", flush=True)
            self._note(step, run_python(step.arguments, min(left, step.most_seconds)))
            if step.is_gate and self.outcome(step) != PASSED:
                return

    def table(self, steps: Sequence[Step]) -> Table:
        return table_of(
            {"step": s.name, "outcome": self.outcome(s), "s": self._record(s).get("seconds", "")}
            for s in steps
        )

    def _record(self, step: Step) -> dict[str, Any]:
        record = self._records.get(step.name, {})
        return record if record.get("subject") == self._subject else {}

    def _note(self, step: Step, ended: Exit) -> None:
        outcome = {0: PASSED, None: OUT_OF_TIME}.get(ended.status, FAILED)
        self._records[step.name] = {
            "outcome": outcome,
            "seconds": round(ended.seconds),
            "commit": provenance.commit(),
            "subject": self._subject,
        }
        write_json(self._path, self._records)
        with self._log.open("a") as log:
            print(f"==== {step.name}: {outcome}", ended.output, sep="\n", file=log)
        if outcome != PASSED:
            print(ended.output[-_SHOWN_OUTPUT:], flush=True)
