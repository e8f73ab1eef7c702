"""What makes U-Nets fast: each fusion's launches, and its values under several configs."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuser
from fuser.codegen.configs import has_second_launch, ranked_configs
from fuser.report.plan import Plan
from fuser.runtime.schedule import Generated
from fuser.targets.config import Config
from tests.running import FLOORS, Planned, relative_error
from tests.sampling import quick


def conv(x, w):
    return F.conv2d(x, w, padding=w.shape[-1] // 2)


def templates(schedule):
    return [step.config.template for step in schedule.steps]


def variants(planned):
    """The untuned schedule, and one for each of the other families of config that it has."""
    schedule, target = planned.schedule, planned.backend.target
    families = [
        lambda c: c.split > 1 and not c.counted,
        lambda c: c.counted,
        lambda c: c.block_n & (c.block_n - 1) or c.template == "normalise",
    ]
    yield schedule
    for wanted in families:
        configs = {}
        for step in schedule.steps:
            usable = (
                c for c in ranked_configs(step.bundle, target) if c.template == step.config.template
            )
            configs[step.signature] = next(filter(wanted, usable), step.config)
        yield schedule.configured(configs)


def check(function, shapes, device, expected_templates, **options):
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    planned = Planned(function, inputs, **options)
    assert templates(planned.schedule) == expected_templates
    expected = function(*(x.double() for x in inputs))
    for result in planned.run(*variants(planned)):
        assert relative_error(result, expected) < FLOORS[torch.float32]
    return planned.schedule


@pytest.mark.parametrize(
    ("channels", "groups", "image"),
    [(70, 7, (8, 24)), (128, 1, (16, 8)), (192, 3, (8, 8)), (24, 1, (8, 16)), (20, 20, (8, 8))],
)
@pytest.mark.slow_on_cpu
def test_a_conv_writes_the_moments_that_its_norm_merges(channels, groups, image, device):
    def function(x, w, time, gain):
        y = conv(x, w) + time[..., None, None] + 50
        return F.silu(F.group_norm(y, groups, gain))

    shapes = [(2, 16, *image), (channels, 16, 3, 3), (2, channels), (channels,)]
    check(function, shapes, device, ["conv", "normalise"])


@pytest.mark.parametrize(
    ("channels", "groups", "block"), [(70, 7, (64, 1)), (192, 1, (64, 16))], ids=str
)
@pytest.mark.parametrize("dtype", quick([torch.float32, torch.float16], torch.float32), ids=str)
def test_a_tile_holds_several_blocks_of_moments(channels, groups, block, dtype, device):
    """The last tile has too few each way. A wide bias and a residual each change its layout."""

    def function(x, w, bias, skip):
        return F.group_norm(F.conv2d(x, w, bias) + skip.permute(0, 3, 1, 2), groups)

    shapes = [(3, 16, 8, 8), (channels, 16, 1, 1), (channels,)]
    tiles = [(128, 32, 16, 4), (128, 80, 16, 8), (128, 128, 16, 4), (256, 64, 16, 8)]
    for skip in [(1, 1, 1, 1), (3, 8, 8, channels)]:
        inputs = [torch.randn(shape).to(device, dtype) + 0.5 for shape in (*shapes, skip)]
        planned = Planned(function, inputs)
        step = planned.schedule.steps[0]
        assert step.bundle[0].block == block
        configs = ({step.signature: Config("matmul", *tile)} for tile in tiles)
        expected = function(*(x.double() for x in inputs))
        for result in planned.run(*map(planned.schedule.configured, configs)):
            assert relative_error(result, expected) < FLOORS[dtype]


def test_a_small_images_moments_neither_pin_its_tile_nor_starve_its_merge():
    shapes = [(2, 1024, 8, 8), (1024, 1024, 3, 3)]
    inputs = [torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes]
    schedule = fuser.explain(lambda x, w: F.group_norm(conv(x, w), 1), inputs).schedule
    bundle, target = schedule.steps[0].bundle, schedule.target
    configs = ranked_configs(bundle, target)
    assert {(128, 128), (128, 160), (64, 64)} <= {(c.block_m, c.block_n) for c in configs}
    _, merge = Generated.of(bundle, next(filter(has_second_launch, configs)), target).kernels
    assert merge.programs >= 128


def test_a_group_may_straddle_a_concatenation_that_costs_no_launch(device):
    def function(x, a, tokens, b, shortcut):
        from_tokens = F.linear(tokens, b).mT.unflatten(2, (8, 16))
        joined = torch.cat([conv(x, a), from_tokens + 1], 1)
        return F.group_norm(joined, 4) + conv(joined, shortcut).sum(1, keepdim=True) / 50

    shapes = [(2, 16, 8, 16), (24, 16, 1, 1), (2, 128, 20), (16, 20), (2048, 40, 3, 3)]
    inputs = [torch.empty(shape, dtype=torch.float16) for shape in shapes]
    assert "pointwise" not in templates(Planned(function, inputs).schedule)
    shapes[-1] = (16, 40, 1, 1)
    check(function, shapes, device, ["conv", "matmul", "conv", "normalise"])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("first", "launches"), [(8, 2), (7, 3)])
def test_producers_write_their_slices_of_a_concatenation(axis, first, launches, device):
    def function(x, a, y, b):
        left, right = (x @ a).relu(), (y @ b).mT
        return torch.cat([left, right], axis) if axis else torch.cat([left.mT, right.mT])

    inputs = [torch.randn(s, device=device) for s in [(21, 30), (30, first), (9, 17), (17, 21)]]
    planned = Planned(function, inputs)
    assert Plan(planned.schedule).launches == launches
    torch.testing.assert_close(*planned.run(planned.schedule), function(*inputs))


@pytest.mark.slow_on_cpu
def test_a_shortcut_is_summed_into_the_last_conv(device):
    def function(h, w, bias, x, shortcut, its_bias):
        return (F.conv2d(x, shortcut, its_bias) + F.conv2d(h, w, bias, padding=1)).relu()

    shapes = [(2, 20, 5, 7), (80, 20, 3, 3), (80,), (2, 50, 5, 7), (80, 50, 1, 1), (80,)]
    check(function, shapes, device, ["conv"])


def test_a_cast_that_the_program_spells_keeps_a_shortcut_apart():
    def function(x, a, y, b):
        return conv(x, a).half().float() + conv(y, b)

    inputs = [torch.randn(s) for s in [(1, 16, 4, 4), (16, 16, 1, 1)] * 2]
    assert templates(Planned(function, inputs).schedule) == ["conv", "conv"]


@pytest.mark.parametrize("image", quick([(3, 5), (8, 8)], (3, 5)))
def test_frozen_upsampling_does_four_ninths_of_the_work(image, device):
    layers = nn.Upsample(scale_factor=2), nn.Conv2d(16, 24, 3, padding=1), nn.GroupNorm(4, 24)
    model = (
        nn.Sequential(*layers).to(device, memory_format=torch.channels_last).requires_grad_(False)
    )
    x = torch.randn(2, 16, *image, device=device)
    live, frozen = (Planned(model, [x], freeze=freeze) for freeze in (False, True))
    flops = [sum(g["flops"] for g in Plan(p.schedule).to_dict()["groups"]) for p in (live, frozen)]
    assert flops[1] * 9 == flops[0] * 4
    assert len(frozen.schedule.steps) == len(live.schedule.steps) == 2
    results = itertools.chain(live.run(live.schedule), frozen.run(*variants(frozen)))
    results, expected = list(results), model.double()(x.double())
    assert max(relative_error(result, expected) for result in results) < FLOORS[torch.float32]


@pytest.mark.parametrize("width", [16, 40])
@pytest.mark.slow_on_cpu
def test_a_short_attention_can_compute_its_own_queries(width, device):
    def function(x, w, bias, k, v):
        q = F.linear(x, w / 8, bias).unflatten(-1, (3, width)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v)

    shapes = [(2, 37, 70), (3 * width, 70), (3 * width,), *[(2, 3, 21, width)] * 2]
    check(function, shapes, device, ["matmul", "attention"])
    check(function, shapes, device, ["attention"], own_queries=True)
