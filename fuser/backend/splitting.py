"""Cuts a graph where one plan must end."""

from collections.abc import Iterator

import torch

from fuser.backend.steps import CPU, Kind, Step, steps_in, upstream
from fuser.backend.survey import Survey


def runs_of(survey: Survey) -> Iterator[list[Step] | Step]:
    """The runs of steps that one plan can serve, and between them each step that none can."""
    returned = {id(step.example) for step in steps_in(survey.results) if step.is_tensor}
    has_gpu = any(s.is_tensor and s.example.is_cuda for s in (*survey.inputs, *survey.steps))
    for_the_cpu = _work_for_the_cpu(survey) if has_gpu else set()
    run: list[Step] = []
    device: torch.device | None = None
    exposed: set[int] = set()
    for step in survey.steps:
        is_fused = step.kind is Kind.FUSED
        is_eager = step.kind is Kind.EAGER or step in for_the_cpu
        moves = is_fused and device and step.device and step.device != device
        # The caller may hook a result, or differentiate by it, so autograd must see its readers.
        read = (id(x.example) for x in step.operands if x.storage not in step.writes)
        is_recorded = step.learns or any(step.writes.values())
        if is_eager or moves or (is_recorded and not exposed.isdisjoint(read)):
            yield from run if has_gpu and not device else [run]
            run, device, exposed = [], None, set()
        if is_eager:
            yield step
            continue
        run.append(step)
        device = device or (step.device if is_fused else None)
        if step.learns and id(step.example) in returned:
            exposed.add(id(step.example))
    yield from run if has_gpu and not device else [run]


def _work_for_the_cpu(survey: Survey) -> set[Step]:
    """What PyTorch does beside a GPU's work: the interpreter is only for checking.

    A GPU's plan takes on the arithmetic of CPU scalars only if it would not have to send them back.
    """
    on_cpu = {s for s in survey.steps if s.kind is Kind.FUSED and s.device in (None, CPU)}
    in_pytorch = [
        *(s for s in survey.steps if s.kind in (Kind.EAGER, Kind.LATE)),
        *(s for s in on_cpu if s.device or s.writes or not all(x.is_tensor for x in s.operands)),
    ]
    through = on_cpu.union(s for s in survey.steps if s.kind is not Kind.FUSED)
    return on_cpu & upstream([*in_pytorch, *steps_in(survey.results)], through)
