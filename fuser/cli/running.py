"""`fuser run`, `fuser check`, `fuser bench` and `fuser build`."""

import statistics
from pathlib import Path

import torch
from rich.filesize import decimal
from torch import Tensor

from fuser.cli.arrays import load_inputs, numbered, save_results, seeded_inputs
from fuser.cli.model_file import ModelFile
from fuser.cli.opening import open_models
from fuser.cli.request import BAD_INPUT, CHECK_FAILED, DONE, Request, notify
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
    device, models = _device(device_name), open_models(request, tests=True)
    if output:
        _require_folder(output)
        require_not_inputs([output], models[0].files)
    if len(models) == 1:
        return _run(models[0], device, output)
    if output:
        raise FuserError("--output takes one function's results", remedy="Name it with --entry.")
    statuses = []
    for model in models:
        try:
            statuses.append(_run(model, device, None))
        except FuserError as error:
            notify(f"error: {error}")
            statuses.append(BAD_INPUT)
    passed, failed, refused = map(statuses.count, (DONE, CHECK_FAILED, BAD_INPUT))
    print(f"{len(models)} functions: {passed} passed, {failed} failed, {refused} could not run")
    return max(statuses)


def check_programs(request: Request, device_name: str | None, reproducer: Path | None) -> int:
    """Returns the exit status. It stops at the first function that departs."""
    device = _device(device_name)
    for model in open_models(request, tests=True):
        if reproducer:
            require_not_inputs(reproducer_files(reproducer), model.files)
        report = model.report(_inputs(model), device, reproducer)
        print(_heading(model, device), report, sep="\n")
        if not report.ok:
            return CHECK_FAILED
    return DONE


@torch.no_grad()
def bench_program(request: Request, device_name: str | None) -> None:
    device, (model,) = _device(device_name), open_models(request)
    call = model.prepared(_inputs(model), device)
    call()
    times = burst_times_ms(call, device)
    print(_heading(model, device))
    spread = f"{min(times):.3f} to {max(times):.3f} over {len(times)} bursts"
    print(f"  {statistics.median(times):.3f} ms a call ({spread})")
    if device.type != "cuda":
        notify("kernels are timed one by one only on a GPU")
        return
    for kernel in kernel_times(call):
        print(f"  {kernel.microseconds:10.1f} us  {kernel.launches:4} x {kernel.name}")


def build_program(request: Request, device_name: str | None, output: Path) -> None:
    _require_folder(output)
    device, (model,) = _device(device_name), open_models(request)
    if not is_saved_build(output):  # a build may be tuned again onto itself
        require_not_inputs([output], model.files)
    arguments = model.arguments
    inputs = load_inputs(request.inputs, arguments) if request.inputs else seeded_inputs(arguments)
    compiled = model.built(inputs, device)
    compiled.save(output)
    if device.type != "cuda":
        notify("nothing is tuned on the CPU, so a GPU will rebuild it from its graph")
    size, weights = decimal(output.stat().st_size), ", with random weights" * model.random_weights
    print(f"wrote {output} ({size}): {model.name} on {device}{weights}")


def _require_folder(output: Path) -> None:
    if not output.parent.is_dir():
        raise FuserError("its folder does not exist", place=str(output))


def _run(model: ModelFile, device: torch.device, output: Path | None) -> int:
    outcome = model.outcome(_inputs(model), device)
    names = model.result_names or numbered(len(outcome.results))
    results = dict(zip(names, outcome.results, strict=True))
    if output:
        save_results(output, results)
    print(_heading(model, device))
    for name, tensor in results.items():
        print(f"  {name}: {type_name(tensor.dtype)}{list(tensor.shape)}  {_summary(tensor)}")
    precision = model.request.precision
    for verdict in outcome.verdicts:
        print(f"  {verdict.origin.place}: {verdict.origin.op} {_described(verdict, precision)}")
    return DONE if all(verdict.passed(precision) for verdict in outcome.verdicts) else CHECK_FAILED


def _device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise FuserError("PyTorch sees no GPU", remedy="Pass --device cpu to use the interpreter.")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def _inputs(model: ModelFile) -> list[Tensor]:
    if model.request.inputs:
        return load_inputs(model.request.inputs, model.arguments)
    inputs = seeded_inputs(model.arguments)
    if inputs:
        notify("the inputs are seeded; pass --inputs IN.npz to give your own")
    return inputs


def _heading(model: ModelFile, device: torch.device) -> str:
    made_up = {
        "seeded inputs": model.arguments and not model.request.inputs,
        "random weights": model.random_weights,
    }
    caveats = " and ".join(what for what, applies in made_up.items() if applies)
    return f"{model.name} on {device}" + f", with {caveats}" * bool(caveats)


def _summary(tensor: Tensor) -> str:
    if tensor.numel() <= _MOST_SHOWN:
        shown = (f"{x:.6g}" if isinstance(x, float) else str(x) for x in tensor.flatten().tolist())
        return " ".join(shown)
    values = tensor.double()
    return f"min {values.min():.6g}, mean {values.mean():.6g}, max {values.max():.6g}"


def _described(verdict: Verdict, precision: str | None) -> str:
    if not verdict.misses:
        return "passed"
    error = f"relative error {verdict.relative_error:.2g}"
    if verdict.passed(precision):
        return f"passed, but only within the floor of {verdict.floor(precision):g}: {error}"
    return f"FAILED: {verdict.misses} of {verdict.count} elements are off, {error}"
