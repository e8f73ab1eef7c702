"""The workloads at their full size, on the `meta` device."""

import pytest

from fuser.targets import TARGETS
from perf.planning import Exported, build_plan
from perf.workloads import WORKLOADS

# Where no untuned kernel of the eight models with stored figures may spill, frozen or not.
WITHOUT_SPILLS = "sm90", "gfx942", "gfx950"
# The smallest that has matmuls, convolutions, attention and norms.
ALWAYS_BUILT = [("tiny_classifier", target) for target in ("sm80", *WITHOUT_SPILLS)]


LARGE = ("sdxl_unet", "v_diffusion_tf32", "mobilebert_tf32")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in LARGE))
        for name, each in WORKLOADS.items()
        if each.peer_launches
    ],
)
def test_it_plans_tightly_with_no_fallbacks(name):
    exported = Exported(WORKLOADS[name].build("meta"))
    for freeze in (False, True):
        plan = exported.plan("sm90", freeze=freeze).to_dict()
        assert plan["fallbacks"] == []
        assert plan["launches"] < WORKLOADS[name].peer_launches
        assert plan["arena_bytes"] <= 1.3 * plan["peak_live_bytes"]
    assert plan["launches"] <= WORKLOADS[name].target_launches


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * each.large)
        for name, each in WORKLOADS.items()
        if not each.peer_launches
    ],
)
def test_one_with_no_stored_figures_plans_with_no_fallbacks(name):
    exported = Exported(WORKLOADS[name].build("meta"))
    for freeze in (False, True):
        assert exported.plan("sm90", freeze=freeze).to_dict()["fallbacks"] == []


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[pytest.mark.slow] * ((name, target) not in ALWAYS_BUILT))
        for name, each in WORKLOADS.items()
        for target in (TARGETS if each.peer_launches else ["sm90"])
    ],
)
def test_every_kernel_builds_and_contracts_on_tensor_cores(name, target):
    exported = Exported(WORKLOADS[name].build("meta"))
    is_held_to_more = target in WITHOUT_SPILLS and WORKLOADS[name].peer_launches
    for freeze in (False, True) if is_held_to_more else (False,):
        built = build_plan(exported.plan(target, freeze=freeze))
        assert built.contracting > 0 or WORKLOADS[name].is_fusion
        assert built.off_tensor_cores == []
        assert not (is_held_to_more and built.spilling)
