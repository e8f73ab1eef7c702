"""Probes: the measured times of single kernels, to which the cost model is fitted."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fuser.codegen.configs import has_second_launch
from fuser.codegen.templates import TEMPLATES
from fuser.errors import FuserError
from fuser.fusion.cost import total_us
from fuser.runtime.gpu import Gpu
from fuser.runtime.schedule import Generated
from fuser.targets import Target, target_of
from fuser.targets.config import Config
from fuser.tuning.clock import gpu_clock
from fuser.tuning.search import EFFORTS, Search
from fuser.tuning.trial import Trial
from perf.files import ROOT
from perf.models import single
from perf.planning import Exported
from perf.workloads import Case, seeded

PROBES = ROOT / "perf" / "probes.jsonl"

PROBLEMS: dict[str, Callable[..., Case]] = {
    "pointwise": lambda size: (nn.ReLU(), (torch.randn(size),)),
    "matmul": single.residual_matmul,
    "geglu": single.geglu,
    "conv": single.conv_relu,
    "attention": single.attention,
}


@dataclass(frozen=True)
class ProbeKernel:
    """A kernel that ran `count` times, under whichever of the configs was fastest."""

    problem: str
    sizes: tuple[int, ...]
    dtype: str
    configs: tuple[Config, ...]
    count: int = 1

    def step(self, target: str) -> Generated:
        return _heaviest_step(self.problem, self.sizes, self.dtype, target)


@dataclass(frozen=True)
class Probe:
    """One measured time, of kernels that overlap where the GPU can and whose weights are cold."""

    name: str
    target: str
    gpu: str
    # "fuser", or "prototype" for a kernel of the same design that was written by hand.
    of: str
    us: float
    kernels: tuple[ProbeKernel, ...]
    # Whether the time leaves out the launch that adds split-K's parts.
    first_launch_only: bool = False

    def estimate_us(self, target: Target) -> float:
        def estimate(kernel: ProbeKernel, config: Config) -> float:
            bundle = kernel.step(self.target).bundle
            works = [TEMPLATES[config.template].cost(group, config, target) for group in bundle]
            merges = has_second_launch(config) and not self.first_launch_only
            return total_us(bundle, works, config, target, second_launch=merges)

        return sum(k.count * min(estimate(k, config) for config in k.configs) for k in self.kernels)


def load_probes(path: Path = PROBES) -> list[Probe]:
    def kernel(sizes: list[int], configs: list[dict[str, Any]], **rest: Any) -> ProbeKernel:
        return ProbeKernel(sizes=tuple(sizes), configs=tuple(Config(**c) for c in configs), **rest)

    def probe(kernels: list[dict[str, Any]], **rest: Any) -> Probe:
        return Probe(kernels=tuple(kernel(**each) for each in kernels), **rest)

    try:
        return [probe(**json.loads(line)) for line in path.read_text().splitlines() if line.strip()]
    except (ValueError, TypeError) as error:
        raise FuserError(f"{path} cannot be read as probes: {error}") from error


def append_probe(path: Path, probe: Probe) -> None:
    with path.open("a") as file:
        print(json.dumps(probe, default=_changed_fields, separators=(",", ":")), file=file)


def timed_probes(kernels: list[ProbeKernel], device: torch.device) -> Iterator[Probe]:
    """fuser's own kernels for these problems, under each config that quick tuning might time."""
    backend = Gpu(device, target := target_of(device))
    gpu, effort = torch.cuda.get_device_name(device), EFFORTS["quick"]
    with backend.building():
        for kernel in dict.fromkeys(replace(each, configs=(), count=1) for each in kernels):
            search = Search(kernel.step(target.name), target, effort, libraries=False)
            steps = [search.step, *map(search.rendered, search.rivals)]
            backend.prepare(each for step in steps for each in step.kernels)
            trial = Trial(search.step.bundle, backend)
            for step in steps:
                try:
                    trial.verify(step)
                except FuserError:  # it does not fit the card, as the tuner would find too
                    continue
                name = f"{kernel.problem} {'x'.join(map(str, kernel.sizes))}, {step.config}"
                us = round(gpu_clock(step, trial.benchmark(step)), 2)
                timed = replace(kernel, configs=(step.config,))
                yield Probe(name, target.name, gpu, "fuser", us, (timed,))


@functools.cache
def _heaviest_step(problem: str, sizes: tuple[int, ...], dtype: str, target: str) -> Generated:
    case = seeded(functools.partial(PROBLEMS[problem], *sizes), "meta", getattr(torch, dtype))
    if dtype == "float32" and problem != "pointwise":
        # In a model, the kernel before has rounded the operand to TF32.
        case[0].register_forward_pre_hook(lambda _, inputs: (inputs[0].softmax(1), *inputs[1:]))
    steps = Exported(case).plan(target, freeze=True).schedule.generated
    return max(steps, key=lambda step: sum(group.flops for group in step.bundle))


def _changed_fields(record: Any) -> dict[str, Any]:
    values = {each: getattr(record, each.name) for each in fields(record)}
    return {each.name: value for each, value in values.items() if value != each.default}
