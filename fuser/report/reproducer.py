"""Writes one step as a folder that runs without the model: its kernels, tensors and a script."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fuser.codegen.kernels import Kernel
from fuser.codegen.stage import ENVIRONMENT
from fuser.fusion.group import Group
from fuser.ir.nodes import Node
from fuser.runtime.backend import Action, Backend
from fuser.runtime.binding import launches_of, strided_copy
from fuser.runtime.compiler import job_for
from fuser.runtime.schedule import Generated
from fuser.targets import Target

_CPU = torch.device("cpu")


def reproducer_files(folder: Path) -> list[Path]:
    """The files in `folder` that writing a reproducer there may replace."""
    return [folder / "run.py", folder / "tensors.pt", *folder.glob("kernel*.py")]


def write_reproducer(
    folder: Path,
    step: Generated,
    target: Target,
    tensors: Mapping[Node, Tensor],
    expected: Mapping[Node, Tensor],
    allowed: float,
) -> None:
    copies = {n: strided_copy(tensors[n], _CPU) for group in step.bundle for n in group.tensors}
    for node in expected:
        copies[node].zero_()
    counts = zip(step.bundle, step.rendering.scratch, strict=True)
    scratch = {
        group: torch.zeros(count, dtype=torch.float32, device=_CPU) for group, count in counts
    }
    recorder = _Recorder(_CPU, target)

    def flag(_: Group) -> Tensor:
        return recorder.host_flags(1)

    launches_of(step, recorder, copies, scratch.__getitem__, flag)
    folder.mkdir(parents=True, exist_ok=True)
    outputs = [(copies[node], value.cpu().clone()) for node, value in expected.items()]
    torch.save((recorder.arguments, outputs), folder / "tensors.pt")
    for number, kernel in enumerate(step.kernels):
        (folder / f"kernel{number}.py").write_text(kernel.source + "\n", encoding="utf-8")
    script = ENVIRONMENT.get_template("reproducer.py.jinja").render(
        launches=[(kernel, job_for(kernel, target).options) for kernel in step.kernels],
        on_gpu=any(tensor.is_cuda for tensor in tensors.values()),
        allowed=allowed,
    )
    (folder / "run.py").write_text(script + "\n", encoding="utf-8")


class _Recorder(Backend):
    """A backend that launches nothing, and keeps each launch's arguments."""

    def __init__(self, device: torch.device, target: Target) -> None:
        super().__init__(device, target)
        self.arguments: list[list[Tensor]] = []

    def launch(self, kernel: Kernel, tensors: Sequence[Tensor]) -> Action:
        self.arguments.append(list(tensors))
        return self.chain(())

    def chain(self, launches: Sequence[Action]) -> Action:
        return lambda: None
