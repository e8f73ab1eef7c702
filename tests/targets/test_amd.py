"""What fuser's kernels compile to on AMD's GPUs."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.codegen.configs import ranked_configs
from fuser.report.plan import Plan
from fuser.runtime.compiler import job_for
from fuser.targets import TARGETS
from tests.precision.test_fp8 import assembly

GFX942 = TARGETS["gfx942"]


def halves(*shapes):
    return [torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes]


def kernel_of(function, inputs):
    (kernel,) = fuser.explain(function, inputs, target="gfx942").schedule.kernels
    return kernel


@pytest.mark.parametrize(("rows", "loads"), [((1 << 20) - 1, "buffer"), (1 << 20, "global")])
def test_buffer_instructions_stop_at_2_gib(rows, loads):
    kernel = kernel_of(lambda x: x.amax(1), halves((rows, 1024)))
    assert set(re.findall(r"\b(buffer|global)_load", assembly(job_for(kernel, GFX942)))) == {loads}


def test_a_small_weight_may_reach_past_2_gib_by_its_strides():
    layer = torch.nn.Linear(64, 64, bias=False, device="meta", dtype=torch.float16)
    assert kernel_of(layer, halves((64, 64))).near
    layer.weight.data = halves((64, 1 << 25))[0][:, :64]
    assert not kernel_of(layer, halves((64, 64))).near


@pytest.mark.slow
def test_each_knob_reaches_the_compiler_and_the_key():
    kernel = kernel_of(F.linear, halves((4096, 4096), (4096, 4096)))
    plain = replace(kernel.config, waves=0, mfma=16, kpack=1)
    changes = {}, {"waves": 3}, {"mfma": 32}, {"kpack": 2}
    kernels = [replace(kernel, config=replace(plain, **change)) for change in changes]
    texts = [assembly(job_for(each, GFX942)) for each in kernels]
    assert len(set(texts)) == len({each.key for each in kernels}) == 4
    shapes = [set(re.findall(r"v_mfma_f32_(\d+x\d+)", text)) for text in texts]
    assert shapes == [{"16x16"}, {"16x16"}, {"32x32"}, {"16x16"}]


@pytest.mark.slow
def test_a_long_epilogue_gets_a_tile_that_leaves_it_registers():
    inputs = halves((8190, 1280), (5120, 1280), (5120,))
    plan = fuser.explain(lambda *xs: F.gelu(F.linear(*xs)), inputs, target="gfx942")
    (step,) = plan.schedule.steps
    assert step.config != kernel_of(F.linear, inputs).config
    # Eight waves on a SIMD leave each 64 registers.
    crowded = Plan(plan.schedule.configured({step.signature: replace(step.config, waves=8)}))
    assert [each.build()[0].spilled_bytes > 0 for each in (plan, crowded)] == [False, True]


def test_a_matrix_instruction_fits_inside_each_part_of_its_tile():
    (step,) = fuser.explain(F.linear, halves((4096, 48), (320, 48)), target="gfx942").schedule.steps
    configs = ranked_configs(step.bundle, GFX942)
    assert {c.mfma for c in configs if c.block_m == 16 or c.block_n in (16, 80)} == {16}
    assert {c.mfma for c in configs if c.block_n == 160} == {16, 32}
    assert {c.kpack for c in configs} == {1, 2}
    assert {c.kpack for c in ranked_configs(step.bundle, TARGETS["gfx950"])} == {1}


def test_a_shallow_tf32_step_is_not_packed():
    """Triton 3.6 fails to compile one that is."""
    x = torch.empty(256, 16, device="meta")
    (step,) = fuser.explain(F.linear, (x, x), target="gfx942", precision="tf32").schedule.steps
    assert {c.kpack for c in ranked_configs(step.bundle, GFX942)} == {1}
