"""Runs a real plan a step at a time, and holds each step to the float64 reference."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fuser.frontends.checks import PRECISION_FLOORS
from fuser.ir.nodes import Node
from fuser.ir.reference import evaluate, evaluate_nodes
from fuser.ir.scalar import FP8
from fuser.passes.precision import apply_precision
from fuser.report.findings import Finding, Report
from fuser.report.reproducer import write_reproducer
from fuser.runtime.comparison import Limits
from fuser.runtime.schedule import Generated
from fuser.specialise.entry import Entry


@torch.no_grad()
def check_plan(entry: Entry, tensors: Sequence[Tensor], folder: Path | None) -> Report:
    """Neither the arguments nor the model are changed."""
    backend, findings, reproducer = entry.specialisation.backend, [], None
    arguments = [tensor.to(backend.device) for tensor in (*tensors, *entry.hidden)]
    groups = entry.specialisation.plan.to_dict()["groups"]
    with backend.building():
        steps = entry.executable.step_by_step(arguments)
        for described, (step, values) in zip(groups, steps, strict=True):
            if not isinstance(step, Generated):
                continue
            expected, error, allowed = _judged_step(step, values)
            ops = tuple(dict.fromkeys(described["ops"]))
            findings.append(Finding(described["name"], ops, described["place"], error, allowed))
            if not findings[-1].ok and reproducer is None and not step.config.library:
                reproducer = folder or Path(tempfile.mkdtemp(prefix="fuser-reproducer-"))
                write_reproducer(reproducer, step, backend.target, values, expected, allowed)
    whole = Finding("results", (), "", *_judged_call(entry, tensors, arguments))
    return Report(tuple(findings), whole, reproducer)


def _judged_step(
    step: Generated, values: Mapping[Node, Tensor]
) -> tuple[dict[Node, Tensor], float, float]:
    """What the step should have written; and the error of its worst output, with its limit."""
    expected: dict[Node, Tensor] = {}
    judged = []
    for group in step.bundle:
        outputs, known = list(group.outputs), {node: values[node] for node in group.inputs}
        exact = evaluate_nodes(outputs, known, floats=torch.float64)
        results = [values[node] for node in outputs]
        judged += _judged(results, exact, evaluate_nodes(outputs, known), Limits.of_group(group))
        expected |= {node: value.to(node.dtype) for node, value in zip(outputs, exact, strict=True)}
    return expected, *_worst(judged)


def _judged_call(
    entry: Entry, tensors: Sequence[Tensor], arguments: Sequence[Tensor]
) -> tuple[float, float]:
    graph, schedule = entry.specialisation.capture.graph, entry.executable.schedule
    limits = Limits.of((*graph, *schedule.graph))
    if any(node.dtype in FP8 for node in schedule.graph):
        limits = replace(limits, floor=PRECISION_FLOORS["fp8"])
    with _same_random_numbers():
        results = entry.run(tensors)
    with _same_random_numbers():
        exact = evaluate(graph, arguments, entry.weights, float64=True)
    with _same_random_numbers():
        eager = evaluate(apply_precision(graph, schedule.precision), arguments, entry.weights)
    if schedule.precision.fp16 and not all(each.isfinite().all() for each in eager):
        with _same_random_numbers():  # only the program's own overflows are excused
            eager = evaluate(graph, arguments, entry.weights)
    return _worst(_judged(results, exact, eager, limits))


def _judged(
    results: Sequence[Tensor], exact: Sequence[Tensor], eager: Sequence[Tensor], limits: Limits
) -> list[tuple[float, float]]:
    """Each error, with its limit: twice that of `eager`, which rounds at each op, or the floor."""
    judged = []
    for result, wide, rounded in zip(results, exact, eager, strict=True):
        if result.is_complex():
            result, wide, rounded = map(torch.view_as_real, (result, wide, rounded))
        truth = wide.to(result.device, result.dtype)
        own, peer = (limits.error(each.to(result.device), truth) for each in (result, rounded))
        if not math.isfinite(peer):  # in its own types the program overflows, so either will do
            as_eager = limits.error(result, rounded.to(result.device))
            own, peer = own if math.isfinite(own) else as_eager, 0
        judged.append((own, max(limits.floor, 2 * peer)))
    return judged


def _worst(judged: Sequence[tuple[float, float]]) -> tuple[float, float]:
    def severity(pair: tuple[float, float]) -> tuple[bool, float]:
        error, allowed = pair
        return not error <= allowed, error

    return max(judged, key=severity, default=(0, 0))


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """For the fallbacks that draw them. The generators are left as they were."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        yield
