"""`fuser run`, `fuser check`, `fuser bench` and `fuser build`."""

import statistics
from pathlib import Path

import torch
from rich.filesize import decimal
from torch import Tensor

from fuser.cli.arrays import load_inputs, numbered, save_results, seeded_inputs
from fuser.cli.request import BAD_INPUT, CHECK_FAILED, DONE, Request, notify
from fuser.cli.subject import Subject
from fuser.cli.subjects import open_subjects
from fuser.errors import FuserError
from fuser.frontends.checks import Verdict
from fuser.frontends.saved import is_saved_build
from fuser.ir.scalar import type_name
from fuser.replacing import require_not_inputs
from fuser.report.reproducer import reproducer_files
from fuser.report.timing import burst_times_ms, kernel_times

_MOST_SHOWN = 8


@torch.no_grad()
def run_programs(request: Request, device_name: str | None, output: Path | None) -> int:
    """Returns the exit status. One test function's fault does not stop the others."""
    device, subjects = _device(device_name), open_subjects(request, tests=True)
    if output:
        _require_folder(output)
        require_not_inputs([output], subjects[0].files)
    if len(subjects) == 1:
        return _run(subjects[0], device, output)
    if output:
        raise FuserError("--output takes one function's results", remedy="Name it with --entry.")
    statuses = []
    for subject in subjects:
        try:
            statuses.append(_run(subject, device, None))
        except FuserError as error:
            notify(f"error: {error}")
            statuses.append(BAD_INPUT)
    passed, failed, refused = map(statuses.count, (DONE, CHECK_FAILED, BAD_INPUT))
    print(f"{len(subjects)} functions: {passed} passed, {failed} failed, {refused} could not run")
    return max(statuses)


def check_programs(request: Request, device_name: str | None, reproducer: Path | None) -> int:
    """Returns the exit status. It stops at the first function that departs."""
    device = _device(device_name)
    for subject in open_subjects(request, tests=True):
        if reproducer:
            require_not_inputs(reproducer_files(reproducer), subject.files)
        report = subject.report(_inputs(subject), device, reproducer)
        print(_heading(subject, device), report, sep="\n")
        if not report.ok:
            return CHECK_FAILED
    return DONE


@torch.no_grad()
def bench_program(request: Request, device_name: str | None) -> None:
    device, (subject,) = _device(device_name), open_subjects(request)
    call = subject.prepared(_inputs(subject), device)
    call()
    times = burst_times_ms(call, device)
    print(_heading(subject, device))
    spread = f"{min(times):.3f} to {max(times):.3f} over {len(times)} bursts"
    print(f"  {statistics.median(times):.3f} ms a call ({spread})")
    if device.type != "cuda":
        notify("kernels are timed one by one only on a GPU")
        return
    for kernel in kernel_times(call):
        print(f"  {kernel.microseconds:10.1f} us  {kernel.launches:4} x {kernel.name}")


def build_program(request: Request, device_name: str | None, output: Path) -> None:
    _require_folder(output)
    device, (subject,) = _device(device_name), open_subjects(request)
    if not is_saved_build(output):  # a build may be tuned again onto itself
        require_not_inputs([output], subject.files)
    arguments = subject.arguments
    inputs = load_inputs(request.inputs, arguments) if request.inputs else seeded_inputs(arguments)
    compiled = subject.built(inputs, device)
    compiled.save(output)
    if device.type != "cuda":
        notify("nothing is tuned on the CPU, so a GPU will rebuild it from its graph")
    size, weights = decimal(output.stat().st_size), ", with random weights" * subject.random_weights
    print(f"wrote {output} ({size}): {subject.name} on {device}{weights}")


def _require_folder(output: Path) -> None:
    if not output.parent.is_dir():
        raise FuserError("its folder does not exist", place=str(output))


def _run(subject: Subject, device: torch.device, output: Path | None) -> int:
    outcome = subject.outcome(_inputs(subject), device)
    names = subject.result_names or numbered(len(outcome.results))
    results = dict(zip(names, outcome.results, strict=True))
    if output:
        save_results(output, results)
    print(_heading(subject, device))
    for name, tensor in results.items():
        print(f"  {name}: {type_name(tensor.dtype)}{list(tensor.shape)}  {_summary(tensor)}")
    precision = subject.request.precision
    for verdict in outcome.verdicts:
        print(f"  {verdict.origin.place}: {verdict.origin.op} {_told(verdict, precision)}")
    return DONE if all(verdict.passed(precision) for verdict in outcome.verdicts) else CHECK_FAILED


def _device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise FuserError("PyTorch sees no GPU", remedy="Pass --device cpu to use the interpreter.")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def _inputs(subject: Subject) -> list[Tensor]:
    if subject.request.inputs:
        return load_inputs(subject.request.inputs, subject.arguments)
    inputs = seeded_inputs(subject.arguments)
    if inputs:
        notify("the inputs are seeded; pass --inputs IN.npz to give your own")
    return inputs


def _heading(subject: Subject, device: torch.device) -> str:
    made_up = {
        "seeded inputs": subject.arguments and not subject.request.inputs,
        "random weights": subject.random_weights,
    }
    caveats = " and ".join(what for what, applies in made_up.items() if applies)
    return f"{subject.name} on {device}" + f", with {caveats}" * bool(caveats)


def _summary(tensor: Tensor) -> str:
    if tensor.numel() <= _MOST_SHOWN:
        shown = (f"{x:.6g}" if isinstance(x, float) else str(x) for x in tensor.flatten().tolist())
        return " ".join(shown)
    values = tensor.double()
    return f"min {values.min():.6g}, mean {values.mean():.6g}, max {values.max():.6g}"


def _told(verdict: Verdict, precision: str | None) -> str:
    if not verdict.misses:
        return "passed"
    error = f"relative error {verdict.relative_error:.2g}"
    if verdict.passed(precision):
        return f"passed, but only within the floor of {verdict.floor(precision):g}: {error}"
    return f"FAILED: {verdict.misses} of {verdict.count} elements are off, {error}"
