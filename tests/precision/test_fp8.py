import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from triton.backends.compiler import GPUTarget

import fuser
from fuser.codegen.configs import ranked_configs
from fuser.fusion.large_tiles import persistent_configs, specialised_configs
from fuser.ir.nodes import Contract
from fuser.ir.scalar import FP8
from fuser.runtime.compiler import Compiler, job_for
from fuser.runtime.interpreter import Interpreter, interpret
from fuser.runtime.schedule import Generated
from fuser.specialise.options import Options
from fuser.specialise.source import source_of
from fuser.targets import TARGETS
from fuser.tuning.trial import Trial
from perf.workloads import WORKLOADS, seeded
from tests.running import backend_for, relative_error
from tests.sampling import quick

WIDTH, TOKENS = 256, 1100
IN_FP8 = {"freeze": True, "precision": "fp8"}


class FeedForward(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, bias=bias)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias), nn.Linear(2 * WIDTH, WIDTH, bias)

    def forward(self, x):
        value, gate = self.up(self.norm(x)).chunk(2, -1)
        return self.down(value * F.gelu(gate))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.feed_forward = nn.LayerNorm(WIDTH), FeedForward()
        self.to_q, self.to_k, self.to_v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        h = self.norm(x)
        heads = (f(h).unflatten(-1, (4, -1)) for f in (self.to_q, self.to_k, self.to_v))
        attended = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in heads))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def case(make, device="cpu", dtype=torch.float16, shape=(1, TOKENS, WIDTH)):
    return seeded(lambda: (make(), (torch.randn(shape),)), str(device), dtype)


def normed(width=WIDTH, columns=2 * WIDTH):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, columns))


def fp8_matmuls(schedule):
    return [n for n in schedule.graph if isinstance(n, Contract) and n.source.dtype in FP8]


def fp8_steps(schedule):
    steps = schedule.generated
    return [s for s in steps if any(n.dtype in FP8 for g in s.bundle for n in g.tensors)]


def worst_row(result, expected):
    result, expected = result.float(), expected.float()
    return ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.fixture
def device(device, monkeypatch):
    if backend_for(device).target.fp8 is None:
        pytest.skip("this GPU has no fp8")
    # Checking each access is for small cases, and a matmul in fp8 is never small.
    monkeypatch.delenv("FUSER_CHECK_MEMORY")
    return device


@pytest.mark.parametrize(
    "dtype", quick([torch.float16, torch.bfloat16, torch.float32], torch.float16), ids=str
)
def test_a_block_is_close_to_fp16(dtype, device):
    model, (x,) = case(Block, device, dtype)
    fast = fuser.compile(model, tune="off", **IN_FP8)
    result = fast(x)
    assert result.dtype == dtype
    assert (
        1e-2 < relative_error(result, fuser.compile(model, tune="off", precision="fp16")(x)) < 5e-2
    )
    # Q, K and V, both halves of the gate, and the matmul after it.
    assert len(fp8_matmuls(fast.plan.schedule)) == 6


def test_check_accepts_it(device):
    assert fuser.check(*case(FeedForward, device), tune="off", **IN_FP8).ok


def test_zero_rows_and_zero_channels_give_zeros(device):
    model, (x,) = case(lambda: FeedForward(bias=False), device)
    x[0, 5], model.down.weight[7], model.up.weight[9] = 0, 0, 0
    result = fuser.compile(model, tune="off", **IN_FP8)(x)
    assert not result[0, 5].any() and not result[..., 7].any()
    assert relative_error(result, model(x)) < 8e-2


def test_each_row_and_each_channel_has_its_own_scale(device):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True))

    model, (x,) = case(lambda: Scaled(WIDTH, 2 * WIDTH, bias=False), device, torch.bfloat16)
    x[0, 3] *= 1e8
    x[0, 4] *= 1e-8
    x[0, 5, 17] = 3000
    gains = torch.logspace(-8, 8, 2 * WIDTH, device=device)
    model.weight *= gains[:, None]
    fast = fuser.compile(model, tune="off", **IN_FP8)
    assert worst_row(fast(x) / gains, model(x) / gains) < 6e-2
    assert fp8_matmuls(fast.plan.schedule)


def test_a_row_that_attains_its_bound_is_not_clipped(device):
    model, (x,) = case(lambda: FeedForward(bias=False), device)
    x[0, 2, 11] = 1000
    model.up.weight[[0, 2 * WIDTH]] = model.norm(x[0, 1]) / 8
    assert worst_row(fuser.compile(model, tune="off", **IN_FP8)(x), model(x)) < 0.15


def test_nan_and_inf_spoil_their_own_rows_only(device):
    model, (x,) = case(FeedForward, device)
    fast = fuser.compile(model, tune="off", **IN_FP8)
    expected = fast(x)
    x[0, 1, 3], x[0, 2, 4], x[0, 3, 5] = torch.nan, torch.inf, -torch.inf
    expected[0, 1:4] = torch.nan
    torch.testing.assert_close(fast(x), expected, rtol=0, atol=0, equal_nan=True)


def test_refresh_quantises_again(device):
    model, (x,) = case(FeedForward, device)
    fast = fuser.compile(model, (x,), tune="off", **IN_FP8)
    model.up.weight *= 30
    fast.refresh()
    assert relative_error(fast(x), model(x)) < 8e-2


@pytest.mark.parametrize("target", ["sm89", "sm90", "sm100", "gfx942", "gfx950"])
def test_it_costs_no_launch_and_keeps_siblings_and_gates(target):
    model, inputs = case(Block, "meta")
    plan, half = (fuser.explain(model, inputs, target=target, **each) for each in (IN_FP8, {}))
    assert plan.launches <= half.launches
    assert {n.source.dtype for n in fp8_matmuls(plan.schedule)} == {TARGETS[target].fp8}
    steps = [s for s in fp8_steps(plan.schedule) if s.bundle[0].contractions]
    assert any(len(step.bundle) == 3 for step in steps)
    assert any(len(step.bundle[0].contractions) == 2 for step in steps)
    for step in steps:
        if step.bundle[0].contractions[0].source.dtype in FP8:
            assert min(c.block_k for c in ranked_configs(step.bundle, TARGETS[target])) >= 32


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        pytest.param(lambda: nn.Linear(512, 512), (4096, 512), id="no producer"),
        pytest.param(
            lambda: nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)),
            (4096, 512),
            id="no norm",
        ),
        pytest.param(
            lambda: nn.Sequential(nn.GroupNorm(4, 64), nn.Linear(512, 512)),
            (64, 64, 512),
            id="a norm over other axes",
        ),
        pytest.param(normed, (64, WIDTH), id="small"),
        pytest.param(lambda: normed(300), (4096, 300), id="unaligned rows"),
    ],
)
def test_other_matmuls_stay_as_they_are(make, shape):
    assert not fp8_matmuls(fuser.explain(*case(make, "meta", shape=shape), **IN_FP8).schedule)


def test_an_rms_norm_quantises_too():
    model, inputs = case(lambda: nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 512)), "meta")
    plan = fuser.explain(model, inputs, **IN_FP8)
    assert plan.launches == 2 and fp8_matmuls(plan.schedule)


def test_it_needs_frozen_weights():
    with pytest.raises(fuser.FuserError, match="freeze=True"):
        fuser.compile(*case(normed), precision="fp8")


def test_it_needs_a_target_that_has_it():
    with pytest.raises(fuser.FuserError, match="sm80 has no fp8"):
        fuser.explain(*case(normed, "meta"), target="sm80", **IN_FP8)
    assert replace(TARGETS["sm89"], architecture=86).fp8 is None


@triton.jit
def copy(source, result):
    at = tl.arange(0, 1 << 16)
    tl.store(result + at, tl.load(source + at).to(result.dtype.element_ty))


@pytest.mark.parametrize("dtype", sorted(FP8, key=str), ids=str)
def test_the_interpreter_rounds_to_nearest_even_and_saturates(dtype):
    every_half = torch.arange(1 << 16).to(torch.int16).view(torch.float16).float()
    rounded, back = torch.empty(1 << 16, dtype=dtype), torch.empty(1 << 16)
    interpret(copy, 1, [every_half, rounded], [None, None])
    interpret(copy, 1, [rounded, back], [None, None])
    largest = torch.finfo(dtype).max
    beyond = every_half.abs() > largest
    expected = torch.where(beyond, every_half.sign() * largest, every_half.to(dtype).float())
    torch.testing.assert_close(back, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", quick(["sm90", "gfx942"], "sm90"))
def test_the_tuner_accepts_its_groups(target, monkeypatch):
    monkeypatch.delenv("FUSER_CHECK_MEMORY")
    schedule = fuser.explain(*case(FeedForward, "meta"), target=target, **IN_FP8).schedule
    backend = Interpreter(torch.device("cpu"), schedule.target)
    steps = fp8_steps(schedule)
    assert len(steps) == 3
    for step in steps:
        # The interpreter pays for each tile.
        config = replace(step.config, block_m=512, block_n=256, split=1)
        Trial(step.bundle, backend).verify(Generated.of(step.bundle, config, schedule.target))


@pytest.mark.slow
@pytest.mark.parametrize("offer", [persistent_configs, specialised_configs])
def test_large_tiles_take_it(offer):
    target, inputs = TARGETS["sm90"], case(FeedForward, "meta", shape=(16384, WIDTH))
    with Compiler(target) as compiler:
        for step in fp8_steps(fuser.explain(*inputs, **IN_FP8).schedule)[1:]:
            (kernel,) = Generated.of(step.bundle, next(offer(step.bundle, target)), target).kernels
            assert compiler.submit(kernel).result().tensor_cores


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("sm90", r"wgmma\.mma\S*\.e4m3\.e4m3"),
        ("sm89", r"mma\.sync\S*\.e4m3\.e4m3"),
        ("gfx942", r"v_mfma\S*_fp8_fp8"),
        pytest.param("sm100", r"tcgen05\.mma\S*f8f6f4", marks=pytest.mark.slow),
        pytest.param("gfx950", r"v_mfma\S*(_fp8_fp8|_f8f6f4)", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_it_builds_to_fp8_tensor_core_instructions(target, instruction):
    # Neither size is a multiple of a tile's, so that loads are masked.
    model, inputs = case(lambda: normed(656, 1280), "meta", shape=(4000, 656))
    plan = fuser.explain(model, inputs, target=target, **IN_FP8)
    norm, matmul = (job_for(kernel, TARGETS[target]) for kernel in plan.schedule.kernels)
    assert not re.search(instruction, assembly(norm))
    assert re.search(instruction, assembly(matmul))


def assembly(job):
    compiled = triton.compile(job.ast_source(), target=GPUTarget(*job.target), options=job.options)
    return compiled.asm["ptx" if job.target[0] == "cuda" else "amdgcn"]


@pytest.mark.slow
def test_sdxl_has_no_more_launches():
    model, inputs = WORKLOADS["sdxl_unet"].build("meta")
    source = source_of(model)
    capture = source.capture((inputs, {}))
    half, quantised = (
        fuser.Plan(Options("off", True, precision).schedule(source, capture, TARGETS["sm90"]))
        for precision in (None, "fp8")
    )
    assert quantised.launches <= half.launches
    matmuls = [n for n in half.schedule.graph if isinstance(n, Contract) and not n.convolution]
    share = sum(n.flops for n in fp8_matmuls(quantised.schedule)) / sum(n.flops for n in matmuls)
    assert share > 0.8
