"""The command line. Exit status: 0 done, 1 something failed or is unproved, 2 it cannot start."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer
from typer import Argument, Option

from fuser.errors import FuserError
from fuser.targets import TARGETS, target_named
from perf import comparing, fitting, provenance, results
from perf.contenders import CONTENDERS
from perf.files import RESULTS, files_at
from perf.planning import Planning, plan_workload, plans_table, stored_plannings
from perf.probes import PROBES, append_probe, load_probes, timed_probes
from perf.proving import PASSED, RESULTS_FILE, Proof, steps_into
from perf.running import Runner
from perf.tables import show
from perf.workloads import WORKLOADS

app = typer.Typer(
    help="Measures fuser beside its peers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Workloads = Annotated[
    list[str] | None,
    Argument(help=f"Names or patterns; all by default. There are: {', '.join(WORKLOADS)}."),
]
Contenders = Annotated[
    list[str] | None, Option(help=f"Repeatable; all by default: {', '.join(CONTENDERS)}.")
]


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (FuserError, OSError) as error:
        _refuse(str(error))


@app.command()
@_refusing()
def run(
    workloads: Workloads = None,
    contender: Contenders = None,
    output: Annotated[
        Path | None, Option(help="A JSON file to add to; by default a new one in perf/results.")
    ] = None,
    reuse: Annotated[
        bool, Option(help="Take a peer's stored result for the same GPU and versions.")
    ] = False,
    warm_start: Annotated[
        bool, Option(help="Also time a start from filled caches, and from a saved build.")
    ] = True,
    new_shapes: Annotated[bool, Option(help="Also time the first calls at new lengths.")] = True,
    seconds: Annotated[float, Option(help="The limit for each measurement's process.")] = 1200,
) -> None:
    """Times fuser and its peers on a GPU, and checks every answer."""
    names, contenders = _chosen(workloads, WORKLOADS), _chosen(contender, CONTENDERS)
    device = _gpu()
    output = output or _new_file("run")
    reusable = [*files_at(RESULTS), output] if reuse else []
    taken = Runner(device, output, seconds, warm_start, new_shapes, reusable).run(names, contenders)
    show(results.results_table([each for each in results.load(output) if each.workload in names]))
    print(f"Saved in {output}. The speed-up is over torch.compile at its best.")
    print("The cold and peak ratios are to its reduce-overhead mode.")
    raise typer.Exit(int(not all(each.counts for each in taken)))


@app.command()
@_refusing()
def plan(
    workloads: Workloads = None,
    build: Annotated[
        str | None, Option(metavar="TARGET", help="Plan for this target, not sm90, and build.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    save: Annotated[bool, Option("--save", help="Keep it in perf/results, for the trend.")] = False,
) -> None:
    """Shows what planning gives. It needs no GPU and no weights."""
    if build and build not in TARGETS:
        _refuse(f"there is no target {build!r}. Choose from {', '.join(TARGETS)}.")
    planning = _planning(_chosen(workloads, WORKLOADS), build)
    if as_json:
        print(json.dumps([asdict(each) for each in planning.plans], indent=1))
    else:
        show(plans_table(planning.plans))
    if save:
        planning.save(path := _new_file("plan"))
        print(f"Saved in {path}.", file=sys.stderr)


@app.command()
@_refusing()
def compare(
    before: Annotated[Path, Argument(exists=True, help="A file of results, or a folder of them.")],
    after: Annotated[Path, Argument(exists=True, help="The same, for the code under test.")],
    workloads: Workloads = None,
    contender: Contenders = None,
    tolerance: Annotated[
        float, Option(min=0, help="The share by which a time may grow, beyond its own spread.")
    ] = 0.05,
) -> None:
    """Fails if a result of fuser's is slower beyond the noise, wrong, failed or gone."""
    names, contenders = _chosen(workloads, WORKLOADS), _chosen(contender, CONTENDERS)
    # A new run is saved among the old ones, and must not be its own baseline.
    earlier = [path for path in files_at(before) if not (before.is_dir() and path.samefile(after))]
    old, new = results.history(earlier), results.history(files_at(after))
    if not new:
        _refuse(f"{after} holds no measurements. `python -m perf run --output FILE` takes them.")
    compared = comparing.compare(old, new, tolerance)
    compared = [
        each for each in compared if each.workload in names and each.contender in contenders
    ]
    if not any(each.before for each in compared):
        _refuse(f"{before} holds no results of fuser's for the chosen workloads and contenders.")
    show(comparing.comparisons_table(compared))
    if changes := comparing.changed_versions(compared):
        print(f"The libraries differ too: {', '.join(changes)}.")
    regressed = sum(bool(each.regressions) for each in compared)
    print(f"{regressed} of {len(compared)} results regressed.")
    raise typer.Exit(int(regressed > 0))


@app.command()
@_refusing()
def dashboard(
    workloads: Workloads = None,
    stored: Annotated[
        Path | None,
        Option("--results", exists=True, help="A file or a folder; by default perf/results."),
    ] = None,
    output: Annotated[Path, Option(help="The page to write.")] = Path("dashboard.html"),
) -> None:
    """Writes one page of charts. If nothing is stored, it plans the workloads now."""
    from perf.dashboard import dashboard_page  # only this command needs matplotlib

    names, paths = _chosen(workloads, WORKLOADS), files_at(stored or RESULTS)
    measurements = [each for each in results.history(paths) if each.workload in names]
    plannings = [each.only(names) for each in stored_plannings(paths)]
    plannings = [each for each in plannings if each.plans]
    if not (measurements or plannings):
        plannings = [_planning(names, build=None)]
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(dashboard_page(measurements, plannings))
    print(f"Wrote {output}.")


@app.command()
@_refusing()
def prove(
    output: Annotated[Path, Option(help="A folder. Give the same one again to resume.")],
    seconds: Annotated[float, Option(help="The time limit of this run.")] = 540,
    only: Annotated[
        list[str] | None, Option(help="Steps, by name or pattern, such as 'first:*'. Repeatable.")
    ] = None,
) -> None:
    """Takes the measurements and runs the GPU tests, from where the last run stopped."""
    known = {step.name: step for step in steps_into(output)}
    steps = [known[name] for name in _chosen(only, known)]
    proof = Proof(output, _gpu())
    proof.advance(steps, seconds)
    if measurements := results.load(output / RESULTS_FILE):
        show(results.results_table(measurements))
    show(proof.table(steps))
    raise typer.Exit(int(any(proof.outcome(step) != PASSED for step in steps)))


@app.command()
@_refusing()
def probe(output: Annotated[Path, Option(help="The file of probes to add to.")] = PROBES) -> None:
    """Times fuser's kernels on the probes' problems, for `fit`."""
    device = torch.device(_gpu(), torch.cuda.current_device())
    if provenance.is_simulator(torch.cuda.get_device_name(device)):
        _refuse("the simulator has no times.")
    for each in timed_probes([k for known in load_probes() for k in known.kernels], device):
        append_probe(output, each)
        print(f"{each.name}: {each.us} us")


@app.command()
@_refusing()
def fit(
    target: Annotated[str, Argument(help=f"One of {', '.join(TARGETS)}.")] = "sm90",
    probes: Annotated[Path, Option(exists=True, help="The file of probes.")] = PROBES,
    save: Annotated[bool, Option("--save", help="Make these the target's constants.")] = False,
) -> None:
    """Fits the cost model to the probes. It needs no GPU."""
    known = target_named(target)
    if not (chosen := [each for each in load_probes(probes) if each.target == target]):
        _refuse(f"{probes} has no probes for {target}. `python -m perf probe` takes them.")
    fitted = replace(known, costs=fitting.fit(chosen, known))
    show(fitting.fit_table(chosen, fitted, fitting.left_out_ratios(chosen, known)))
    print("The last three columns are the estimate over the time.", fitted.costs, sep="\n")
    if save:
        fitting.save_fit(fitted)


def _planning(names: list[str], build: str | None) -> Planning:
    stamp, plans = provenance.stamp("cpu"), []
    for name in names:
        print(name, file=sys.stderr)
        with tempfile.TemporaryDirectory() as empty:
            os.environ["FUSER_CACHE_DIR"] = empty  # or a build's time would be the cache's
            plans.append(plan_workload(name, build or "sm90", build=bool(build)))
    return Planning(**stamp, plans=plans)


def _new_file(kind: str) -> Path:
    return RESULTS / f"{datetime.now(UTC):%Y-%m-%d-%H%M%S}-{kind}.json"


def _chosen(patterns: list[str] | None, known: Iterable[str]) -> list[str]:
    """In the order of the patterns."""
    chosen: list[str] = []
    for pattern in patterns or ["*"]:
        matches = [name for name in known if fnmatch(name, pattern)]
        if not matches:
            _refuse(f"there is no {pattern!r}. Choose from {', '.join(known)}.")
        chosen += matches
    return list(dict.fromkeys(chosen))


def _gpu() -> str:
    if not torch.cuda.is_available():
        _refuse(
            "PyTorch sees no GPU, and the interpreter's times would mean nothing. "
            "`python -m perf plan` shows what can be measured without one."
        )
    return "cuda"


def _refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise typer.Exit(2)


if __name__ == "__main__":
    # A child is ended by unwinding, even in a background job, where interrupts are ignored.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    app(prog_name="python -m perf")
