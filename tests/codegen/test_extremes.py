"""Compiled arithmetic is the source's, on values at which a shortcut would show.

Only a GPU, or its simulator, contracts products or flushes denormals.
"""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.runtime.compiler import job_for
from fuser.targets import TARGETS
from fuser.targets.config import Config
from tests.precision.test_fp8 import assembly
from tests.running import FLOORS, Planned

FP32 = torch.finfo(torch.float32)
DENORMAL = FP32.tiny / 64
sdpa = F.scaled_dot_product_attention


def assert_as_in_eager(function, inputs, device, *configs, rtol=1e-4, atol=0, **options):
    """Under the untuned configs, and with each of `configs` for the last step."""
    planned = Planned(function, [x.to(device) for x in inputs], **options)
    expected = function(*inputs)
    for result in planned.run(planned.schedule, *map(planned.under, configs)):
        torch.testing.assert_close(
            result, expected, rtol=rtol, atol=atol, equal_nan=True, check_device=False
        )
    return [step.config.template for step in planned.schedule.steps]


def masks(length, dtype=torch.float32):
    """Rows that hide nothing, all, some and all but one: by the lowest float, -1e9 and -inf."""
    hidden = torch.arange(length) < torch.tensor([0, length, length // 2, length - 1])[:, None]
    fills = torch.finfo(dtype).min, -1e9, -math.inf
    return torch.cat([torch.where(hidden, fill, 0.0) for fill in fills]).to(dtype)


def test_a_product_is_rounded_before_it_is_added(device):
    def function(a, b, c, d):
        differences = [a * b - c * d, a * b + c * -d, (a * a - c * c).sqrt(), (a * 0.1 - 1).floor()]
        return torch.stack(differences)

    a, b = torch.randn(2, 200) * 1e6
    a[:100] = torch.arange(100) * 10.0
    assert_as_in_eager(function, [a, b, a.clone(), b.clone()], device, rtol=0)


def test_a_product_less_its_own_extreme_is_zero(device):
    def function(x):
        y = x * 0.3
        return (y.amax(1, keepdim=True) - y).sqrt() + (y - y.amin(0, keepdim=True)).sqrt()

    assert_as_in_eager(function, [torch.randn(9, 50) * 1e20], device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_softmax_of_masked_and_huge_rows(dtype, device):
    def function(x, mask):
        scores = (x + mask) * 128**-0.5
        return torch.stack([scores.softmax(-1), scores.log_softmax(-1).exp()])

    x = torch.randn(2, 12, 70) * torch.tensor([1, 1e30])[:, None, None]
    inputs, looped = [x.to(dtype), masks(70, dtype)], Config("rows", 4, 32)
    assert_as_in_eager(function, inputs, device, looped, rtol=0, atol=FLOORS[dtype])


ATTENTIONS = {
    "scaled_after_the_mask": lambda q, k, v, mask: ((q @ k.mT + mask) * 0.3).softmax(-1) @ v,
    "scaled_before_the_mask": lambda q, k, v, mask: (q @ k.mT * 0.3 + mask).softmax(-1) @ v,
    "scaled_only": lambda q, k, v, _: (q @ k.mT * 0.3).softmax(-1) @ v,
    "sdpa": sdpa,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_over_masked_rows_and_huge_scores(name, device):
    """Whole numbers times a power of two, so that every product is exact."""
    q, k, v = (torch.randint(-3, 4, (1, 9, length, 16)).float() for length in (12, 40, 40))
    q[0, 6], k[0, 6] = q[0, 6].abs() + 1, -k[0, 6].abs() - 1
    q *= 2.0 ** torch.tensor([-140, 0, 16, 22, 30, 100, 100, 20, 21])[:, None, None]
    inputs, looped = [q, k, v, masks(40)], Config("attention", 16, 16, warps=2)
    templates = assert_as_in_eager(ATTENTIONS[name], inputs, device, looped, atol=1e-5)
    assert templates == ["attention"]


def test_half_precision_attention_over_the_largest_scores(device):
    q, k, v = (torch.randint(-3, 4, (1, 4, 40, 16)).half() for _ in "qkv")
    scales = 2.0 ** torch.tensor([4, 10, 12, 14]).half()[:, None, None]
    planned = Planned(sdpa, [x.to(device) for x in (q * scales, k * scales, v)])
    expected = sdpa((q * scales).double(), (k * scales).double(), v.double(), scale=0.25)
    (result,) = planned.run(planned.under(Config("attention", 16, 16, warps=2)))
    torch.testing.assert_close(result.cpu().double(), expected, rtol=2e-3, atol=2e-3)


def rows_of_every_scale(width):
    """Constant, far from zero, tiny, denormal and huge; then with an infinity and with a NaN."""
    x = torch.randint(-8, 9, (7, width)).float()
    x[0], x[1] = 2.0**40, x[1] + 4096
    x[2:5] *= torch.tensor([2.0**-68, DENORMAL, 2.0**55])[:, None]
    x[5, 3], x[6, 3] = math.inf, math.nan
    return x


def test_norms_of_rows_of_every_scale(device):
    def function(x):
        centred = x - x.mean(-1, keepdim=True)
        written = centred / ((centred * centred).mean(-1, keepdim=True) + 1e-5).sqrt()
        return torch.stack([F.layer_norm(x, (64,)), written, F.rms_norm(x, (64,), eps=DENORMAL)])

    looped = Config("rows", 4, 32)
    assert_as_in_eager(function, [rows_of_every_scale(64)], device, looped, atol=2e-4)


def test_reductions_keep_denormals(device):
    def function(x):
        return torch.stack([x.sum(1), x.mean(1), x.amax(1), x.amin(1)])

    x = rows_of_every_scale(256).view(7, 64, 4)
    split = Config("group_norm", 8, 16, split=3)
    assert_as_in_eager(function, [x], device, split, rtol=1e-6)


def test_partial_moments_far_from_zero(device):
    def function(x, weight, bias):
        return F.group_norm(F.conv2d(x, weight, bias), 2)

    x, weight = (torch.randint(-2, 3, s).float() for s in [(1, 16, 16, 8), (32, 16, 1, 1)])
    weight[16:] = 0
    bias = torch.tensor([4096.0, 2.0**40]).repeat_interleave(16)
    planned = Planned(function, [each.to(device) for each in (x, weight, bias)])
    assert planned.schedule.steps[-1].config.template == "normalise"
    expected = function(x.double(), weight.double(), bias.double())
    (result,) = planned.run(planned.schedule)
    torch.testing.assert_close(result.cpu().double(), expected, rtol=0, atol=2e-4)


def test_products_without_tensor_cores_keep_denormals_and_infinities(device):
    x, weight = rows_of_every_scale(32), torch.randint(1, 4, (16, 32)).float()
    assert_as_in_eager(F.linear, [x, weight], device, Config("matvec", 1, 8, 16), rtol=1e-6)

    def depthwise(x, weight):
        return F.conv1d(x, weight, groups=7)

    inputs = [x[None], weight[:7, None, :3].contiguous()]
    assert assert_as_in_eager(depthwise, inputs, device, rtol=1e-6) == ["depthwise"]


def test_activations_saturate(device):
    def function(x):
        gelus = [F.gelu(x), F.gelu(x, approximate="tanh")]
        return torch.stack([*gelus, F.silu(x), F.softplus(x), F.mish(x), F.logsigmoid(x), F.elu(x)])

    sizes = torch.tensor([0, DENORMAL, 1e-20, 1e-4, 1, 4, 20, 88, 104, 1e4, 1e20, FP32.max / 4])
    assert_as_in_eager(function, [torch.cat([sizes, -sizes])], device, atol=1e-6)


def test_a_gate_of_huge_values(device):
    def function(x, weight):
        value, gate = F.linear(x, weight).chunk(2, -1)
        return value * F.gelu(gate)

    x, weight = torch.randint(-3, 4, (4, 16)).float(), torch.randint(-3, 4, (32, 16)).float()
    x *= torch.tensor([DENORMAL, 16, 2.0**40, 2.0**100])[:, None]
    assert assert_as_in_eager(function, [x, weight], device) == ["matmul"]


def fused_multiply_adds(function, shapes, target):
    inputs = [torch.empty(shape, device="meta") for shape in shapes]
    (kernel,) = fuser.explain(function, inputs, target=target).schedule.kernels
    code = assembly(job_for(kernel, TARGETS[target]))
    return len(re.findall(r"\bfma\.rn\.f32|\bv_(?:pk_)?fmac?_f32", code))


@pytest.mark.parametrize("target", ["sm80", "gfx942"])
def test_only_the_inside_of_an_op_is_contracted(target):
    assert not fused_multiply_adds(lambda a, b, c: a * b + c, [(64,)] * 3, target)
    assert fused_multiply_adds(torch.addcmul, [(64,)] * 3, target)
    assert fused_multiply_adds(lambda x, w: F.conv1d(x, w, groups=8), [(8, 9), (8, 1, 3)], target)


def test_a_product_in_true_fp32_is_contracted():
    assert fused_multiply_adds(torch.matmul, [(16, 16)] * 2, "sm80") >= 16
