"""Which target a card gets, from what PyTorch says of it."""

from types import SimpleNamespace

import pytest
import torch
from triton.backends.amd.compiler import HIPOptions

import fuser
from fuser.errors import FuserError
from fuser.frontends.aten import capture
from fuser.fusion.choices import Choices
from fuser.passes.precision import Precision
from fuser.report.plan import Plan
from fuser.runtime.compiler import Compiler
from fuser.runtime.libraries.offers import library_configs
from fuser.runtime.schedule import make_schedule
from fuser.targets import TARGETS, target_of
from perf.planning import build_plan
from tests.fusions import FUSIONS
from tests.search_space import PROBLEMS, covering_steps

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
UNLISTED = "gfx90a", "gfx1100", "gfx1151", "gfx1201"


@pytest.fixture
def card(monkeypatch):
    """The target of an AMD card by its name, or of an NVIDIA card by its capability."""

    def target(name="", major=9, minor=4):
        properties = SimpleNamespace(
            name="the card",
            gcnArchName=name,
            major=major,
            minor=minor,
            multi_processor_count=110,
            shared_memory_per_block_optin=90 << 10,
        )
        with monkeypatch.context() as patch:
            patch.setattr(torch.version, "hip", "7.2" if name else None)
            patch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
            return target_of(torch.device("cuda"))

    return target


@pytest.mark.parametrize(
    ("name", "shared_kib", "fp8", "tf32"),
    [
        ("gfx90a", 64, None, "bf16x3"),
        ("gfx942", 64, FNUZ, "tf32"),
        ("gfx950", 160, FN, "bf16x3"),
        ("gfx1101", 64, None, "bf16x3"),
        ("gfx1151", 64, None, "bf16x3"),
        ("gfx1201", 64, FN, "bf16x3"),
    ],
)
def test_an_amd_card(card, name, shared_kib, fp8, tf32):
    target = card(f"{name}:sramecc+:xnack-")
    assert (target.backend, target.architecture, target.processors) == ("hip", name, 110)
    assert (target.shared_bytes, target.fp8, target.tf32) == (shared_kib << 10, fp8, tf32)
    assert target.warp_size == HIPOptions(arch=name).warp_size
    assert not target.can_overlap


@pytest.mark.parametrize(
    ("major", "minor", "like", "fp8"),
    [(8, 6, "sm89", None), (10, 3, "sm100", FN), (12, 0, "sm89", FN)],
)
def test_an_nvidia_card_that_is_not_listed(card, major, minor, like, fp8):
    target = card(major=major, minor=minor)
    assert (target.architecture, target.shared_bytes) == (10 * major + minor, 90 << 10)
    assert (target.matrix_rows, target.fp8) == (TARGETS[like].matrix_rows, fp8)


@pytest.mark.parametrize("name", ["gfx906", "gfx1030", "gfx1250", "sm75"])
def test_a_card_without_kernels_is_refused_by_name(card, name):
    with pytest.raises(FuserError, match=f"the card is {name}"):
        card(major=7, minor=5) if name == "sm75" else card(name)


def schedule_for(target, function, inputs, **choices):
    graph, tf32 = capture(function, tuple(inputs), {}).graph, Precision(True, True)
    return make_schedule(graph, target, tf32, set(), Choices(**choices))


@pytest.mark.parametrize("name", ["gfx942", "gfx950", *UNLISTED])
def test_nothing_of_nvidias_is_offered_on_amd(card, name):
    large = torch.empty(4096, 4096, dtype=torch.float16, device="meta")
    (step,) = fuser.explain(torch.matmul, (large, large)).schedule.steps
    assert library_configs(step.bundle, TARGETS["sm90"])
    assert not library_configs(step.bundle, card(name))
    problem = PROBLEMS["matmul"]
    for step in covering_steps(schedule_for(card(name), problem.function, problem.inputs("meta"))):
        for kernel in step.kernels:
            assert not any(word in kernel.source for word in ("cuda", "nvidia", "gluon", "_desc"))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TARGETS, *UNLISTED])
def test_every_value_in_the_search_space_builds(card, name):
    target = TARGETS.get(name) or card(name)
    with Compiler(target) as compiler:
        for problem in PROBLEMS.values():
            for step in covering_steps(
                schedule_for(target, problem.function, problem.inputs("meta"))
            ):
                binaries = [compiler.submit(kernel).result() for kernel in step.kernels]
                multiplies = step.config.template in ("matmul", "conv", "persistent", "attention")
                assert binaries[0].tensor_cores == multiplies, step.config


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gfx942", "gfx950", *UNLISTED])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_fusion_builds_to_amds_matrix_instructions(card, name, dtype):
    for label, fusion in FUSIONS.items():
        inputs, choices = fusion.inputs(dtype), fusion.choices
        built = build_plan(Plan(schedule_for(card(name), fusion.function, inputs, **choices)))
        assert built.off_tensor_cores == [], label
