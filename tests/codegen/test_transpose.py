"""Filters that are not frozen are repacked on every call, in wide accesses, just before use."""

import re

import pytest
import torch
from torch import nn

import fuser
from fuser.fusion import partition
from fuser.runtime.compiler import job_for
from fuser.targets import TARGETS
from perf.planning import Exported
from perf.workloads import WORKLOADS
from tests.precision.test_fp8 import assembly
from tests.running import FLOORS, Planned, relative_error

CASES = {
    "3x3": (lambda: nn.Conv2d(24, 50, 3), torch.float16, "transpose"),
    "4x4_grouped": (lambda: nn.Conv2d(32, 6, 4, groups=2), torch.bfloat16, "transpose"),
    "1d": (lambda: nn.Conv1d(12, 7, 5), torch.float32, "transpose"),
    "ragged_channels": (lambda: nn.Conv2d(20, 7, 3), torch.float16, "pointwise"),
    "many_taps": (lambda: nn.Conv2d(8, 7, 5), torch.float16, "pointwise"),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_values(name, device):
    make, dtype, template = CASES[name]
    model = make().to(device, dtype)
    x = torch.randn(2, model.in_channels, *[6] * len(model.kernel_size)).to(device, dtype)
    planned = Planned(model, [x])
    assert planned.schedule.steps[0].config.template == template
    (result,) = planned.run(planned.schedule)
    assert relative_error(result, model.double()(x.double())) < FLOORS[dtype]


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@torch.no_grad()
def test_siblings_are_rounded_on_the_way_and_follow_their_weights(precision, device, monkeypatch):
    monkeypatch.setattr(partition, "_SMALL_FLOPS", 0)  # a small convolution rounds as it loads
    layers = [nn.Conv2d(16, 16, taps, padding="same") for taps in (3, (1, 5), 3)]
    model, x = nn.Sequential(*layers).to(device), torch.randn(1, 16, 5, 5, device=device)
    fast = fuser.compile(model, tune="off", precision=precision)
    for _ in range(2):
        assert relative_error(fast(x), model(x)) < FLOORS[torch.float16]
        layers[2].weight.data += 0.05
    launched = [(group["template"], group["siblings"]) for group in fast.plan.to_dict()["groups"]]
    assert ("transpose", 3) in launched


def plan_of(layers, channels, target):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Conv2d(channels, channels, 3, 1, 1) for _ in range(layers)))
        return fuser.explain(model.half(), (torch.empty(1, channels, 8, 8).half(),), target=target)


@pytest.mark.parametrize(
    ("target", "access", "wide"),
    [
        ("sm90", r"(?:ld|st)\.(?:global|shared)\S*", ".v4.b32"),
        ("gfx942", r"(?:buffer|global)_(?:load|store)\w*|ds_\w+", "dwordx4"),
    ],
)
def test_every_access_moves_16_bytes_and_none_is_to_shared_memory(target, access, wide):
    job = job_for(plan_of(1, 64, target).schedule.kernels[0], TARGETS[target])
    accesses = re.findall(access, assembly(job))
    assert len(accesses) == 18 and all(each.endswith(wide) for each in accesses)


def test_few_copies_are_alive_at_once():
    """Each of these filters takes 10.1 MiB."""
    plan = plan_of(6, 768, "sm90").to_dict()
    copies = [group["siblings"] for group in plan["groups"] if group["template"] == "transpose"]
    assert copies == [2, 2, 2] and plan["arena_bytes"] < 24 << 20


@pytest.mark.slow
def test_stable_diffusion_needs_no_large_arena_for_its_filters():
    plan = Exported(WORKLOADS["sd15_unet"].build("meta")).plan("sm90", freeze=False)
    assert plan.to_dict()["arena_bytes"] < 300 << 20
