import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.codegen.configs import ranked_configs
from fuser.targets import INTERPRETER, TARGETS
from tests.fusions import FUSIONS
from tests.running import Planned


def ranked(function, *shapes, target="sm90", dtype=torch.float16):
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    (step,) = fuser.explain(function, inputs, target=target).schedule.steps
    return ranked_configs(step.bundle, TARGETS[target])


@pytest.mark.parametrize("name", FUSIONS)
def test_every_fusion_has_configs_on_every_target(name):
    fusion = FUSIONS[name]
    (step,) = Planned(fusion.function, fusion.inputs(), **fusion.choices).schedule.steps
    for target in (*TARGETS.values(), INTERPRETER):
        configs = ranked_configs(step.bundle, target)
        assert configs and len(set(configs)) == len(configs)


def test_tiles_follow_the_size_of_the_problem():
    large, small, deep = (
        ranked(F.linear, (m, k), (n, k))[0]
        for m, n, k in [(8192, 8192, 4096), (384, 128, 128), (32, 256, 32768)]
    )
    assert min(large.block_m, large.block_n) >= 128 and large.split == 1
    assert small.block_m * small.block_n <= 32 * 32 and small.block_k == 128
    assert deep.split > 1


def test_a_width_of_320_gets_tiles_of_two_parts():
    assert ranked(F.linear, (8192, 1280), (320, 1280))[0].block_n == 160


def test_amd_has_its_own_knobs_and_less_shared_memory():
    shapes = (4096, 4096), (4096, 4096)
    amd, nvidia = ranked(F.linear, *shapes, target="gfx942"), ranked(F.linear, *shapes)
    assert {config.mfma for config in amd} == {16, 32} and any(config.waves for config in amd)
    assert not any(config.mfma or config.waves for config in nvidia)
    assert all(c.stages * (c.block_m + c.block_n) * c.block_k * 2 <= 64 << 10 for c in amd)


def test_a_long_reduction_is_shared_between_programs_and_a_short_one_is_not():
    def norm(x):
        return F.group_norm(x.permute(0, 3, 1, 2), 32)

    assert ranked(norm, (2, 128, 128, 320))[0].template == "group_norm"
    assert ranked(norm, (2, 8, 8, 1280))[0].template == "rows"
    assert ranked(torch.sum, (1 << 24,))[0].template == "group_norm"


@pytest.mark.parametrize("target", TARGETS)
def test_a_costly_prologue_under_a_fixed_tile_still_has_a_config(target):
    def function(x, skip, w):
        joined = torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skip], 1)
        return F.group_norm(F.conv2d(joined, w, padding=1), 1)

    inputs = [torch.empty(s, device="meta") for s in [(1, 8, 8, 8), (1, 9, 16, 16), (8, 17, 3, 3)]]
    plan = fuser.explain(function, inputs, target=target, precision="tf32")
    assert [group["template"] for group in plan.to_dict()["groups"]][-2:] == ["conv", "normalise"]
