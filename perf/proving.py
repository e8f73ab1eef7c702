"""Takes the measurements and runs the tests that need a GPU, most important first, resumably.

Its folder holds `proof.json` (each step's outcome), `results.json`, `log.txt` and `journals/`.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.table import Table

from perf import provenance
from perf.contenders import CONTENDERS
from perf.files import JOURNAL, read_json, write_json
from perf.processes import GRACE_SECONDS, Exit, run_python
from perf.tables import table_of
from perf.workloads import WORKLOADS, Workload

PASSED, FAILED, OUT_OF_TIME, NOT_RUN = "passed", "failed", "out of time", "not run"
RESULTS_FILE = "results.json"

# With less time left than this, a step would hardly get past importing PyTorch.
_LEAST_SECONDS = 20
_SHOWN_OUTPUT = 2500
_MOST_TEST_PROCESSES = 8
_SLICE, _MODELS = "tests/gpu/test_slice.py", "tests/gpu/test_workloads.py"
_TEMPLATES, _SPECIALISED = "tests/codegen", "tests/gpu/test_specialised.py"
_COLD_ONLY = "--no-warm-start", "--no-new-shapes"
# The workloads whose figures come first, with the seconds that earlier steps must leave for each.
_FIRST = {
    **dict.fromkeys(["bert_base", "resnet50", "mobilebert", "tiny_classifier"], 50),
    **{"sd15_unet": 170, "mobilebert_tf32": 50},
}
_FIRST_CONTENDER = "fuser_frozen"


@dataclass(frozen=True)
class Step:
    """One Python process, which passes if it exits with 0."""

    name: str
    arguments: Sequence[str]
    # So that a hang cannot take the whole run.
    most_seconds: float = float("inf")
    # What the steps before it leave for it, if they can.
    reserved_seconds: float = 0


def steps_into(folder: Path) -> list[Step]:
    """fuser's main figures, then its peers' for those workloads, and then the rest."""
    run = ["-m", "perf", "run", "--output", str(folder.resolve() / RESULTS_FILE)]
    ours = [name for name, each in CONTENDERS.items() if not (each.is_peer or each.is_variant)]
    peers = [name for name, each in CONTENDERS.items() if each.is_peer]

    def timing(label: str, name: str, contenders: list[str], *options: str) -> Step:
        chosen = (f"--contender={contender}" for contender in contenders)
        return Step(f"{label}:{name}", [*run, name, *chosen, *options])

    def of_peers(names: Iterable[str]) -> list[Step]:
        return [timing("peers", name, peers, "--reuse", *_COLD_ONLY) for name in names]

    def the_rest(chosen: dict[str, Workload]) -> list[Step]:
        return [
            *(timing("fuser", name, ours, "--no-new-shapes") for name in chosen),
            *of_peers(name for name in chosen if name not in _FIRST),
            # These replace earlier results, and add the peer's warm start and the new shapes.
            *(
                timing(f"serving:{contender}", name, [contender])
                for name, workload in chosen.items()
                for contender, each in CONTENDERS.items()
                if each.for_any_size and workload.inputs_of_length
            ),
            *(
                timing(variant, name, [variant], *_COLD_ONLY)
                for name, workload in chosen.items()
                for variant, each in CONTENDERS.items()
                if each.is_variant and each.suits(workload)
            ),
        ]

    first = [
        replace(timing("first", name, [_FIRST_CONTENDER], *_COLD_ONLY), reserved_seconds=seconds)
        for name, seconds in _FIRST.items()
    ]
    *tests, held_out_tests = _tests()
    return [
        *first,
        *of_peers(_FIRST),
        *tests,
        *the_rest({name: each for name, each in WORKLOADS.items() if not each.held_out}),
        held_out_tests,
        *the_rest({name: each for name, each in WORKLOADS.items() if each.held_out}),
    ]


def _tests() -> list[Step]:
    pytest = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-p", "perf.resuming"]
    # Tests time nothing, so they can share the GPU. Half the cores are left for compiling.
    processes = min(_MOST_TEST_PROCESSES, len(os.sched_getaffinity(0)) // 2)
    parallel = [*pytest, "-n", str(processes), "--continue-on-collection-errors"]
    others = [f"--ignore={path}" for path in (_SLICE, _TEMPLATES, _SPECIALISED, _MODELS)]
    # The largest workloads are marked slow, and slow tests run only if they are named.
    models = [*parallel, "-m", "gpu and (slow or not slow)", _MODELS, "-k"]
    return [
        Step("slice", [*pytest, _SLICE], 120),
        Step("templates", [*parallel, _TEMPLATES], 300),
        Step("tests", [*parallel, *others], 300),
        # It may hang, so it has a step of its own.
        Step("specialised", [*parallel, "-x", _SPECIALISED], 180),
        Step("workloads", [*models, "not held_out"], 480),
        Step("held_out", [*models, "held_out"], 480),
    ]


class Proof:
    """The outcomes in a folder. Each stands until a source file, the GPU or a version changes."""

    def __init__(self, folder: Path, device: str) -> None:
        self._path, self._log = folder / "proof.json", folder / "log.txt"
        self._subject = {
            "source_digest": provenance.source_digest(),
            "gpu": provenance.hardware(device)["gpu"],
            "versions": provenance.versions(),
        }
        digest = hashlib.sha256(json.dumps(self._subject).encode()).hexdigest()[:12]
        self._journals = folder.resolve() / "journals" / digest
        self._records: dict[str, dict[str, Any]] = read_json(self._path)

    def outcome(self, step: Step) -> str:
        return self._record(step).get("outcome", NOT_RUN)

    def advance(self, steps: Sequence[Step], seconds: float) -> None:
        """Runs the steps that have not passed. One that has had its chance goes after the rest."""
        deadline = time.monotonic() + seconds - GRACE_SECONDS
        pending = sorted((s for s in steps if self.outcome(s) != PASSED), key=self._attempts)
        self._journals.mkdir(parents=True, exist_ok=True)
        for number, step in enumerate(pending):
            left = deadline - time.monotonic()
            if left < _LEAST_SECONDS:
                return
            later_steps = (
                s for s in pending[number + 1 :] if self._attempts(s) == self._attempts(step)
            )
            spare = left - sum(later.reserved_seconds for later in later_steps)
            limit = min(left, step.most_seconds, max(spare, step.reserved_seconds, _LEAST_SECONDS))
            print(f"{step.name} ...", flush=True)
            ended = run_python(step.arguments, limit, {JOURNAL: str(self._journals / step.name)})
            # A step that only met the end of the run keeps its place for the next.
            was_cut_short = ended.status is None and limit == left < seconds / 2
            self._note(step, ended, self._attempts(step) + (not was_cut_short))

    def table(self, steps: Sequence[Step]) -> Table:
        return table_of(
            {"step": s.name, "outcome": self.outcome(s), "s": self._record(s).get("seconds", "")}
            for s in steps
        )

    def _record(self, step: Step) -> dict[str, Any]:
        record = self._records.get(step.name, {})
        return record if record.get("subject") == self._subject else {}

    def _attempts(self, step: Step) -> int:
        return self._record(step).get("attempts", 0)

    def _note(self, step: Step, ended: Exit, attempts: int) -> None:
        outcome = {0: PASSED, None: OUT_OF_TIME}.get(ended.status, FAILED)
        self._records[step.name] = {
            "outcome": outcome,
            "attempts": attempts,
            "seconds": round(ended.seconds),
            "commit": provenance.commit(),
            "subject": self._subject,
        }
        write_json(self._path, self._records)
        with self._log.open("a") as log:
            print(f"==== {step.name}: {outcome}", ended.output, sep="\n", file=log)
        if outcome != PASSED:
            print(ended.output[-_SHOWN_OUTPUT:], flush=True)
