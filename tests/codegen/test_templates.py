"""Each fusion is one group, and is right under small, ragged, two-part and split tiles."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.fusion.choices import Choices
from fuser.report.plan import Plan
from fuser.targets import TARGETS
from fuser.targets.config import Config
from tests.fusions import FUSIONS
from tests.running import FLOORS, Planned, relative_error
from tests.sampling import quick


def contraction_configs(template):
    return [
        Config(template, 16, 16, 16, 2, 2),
        Config(template, 32, 48, 32, 4, 3),
        Config(template, 64, 160, 256, 4, 1),
        Config(template, 32, 32, 16, 4, 2, split=4),
        Config(template, 16, 80, 32, 4, 2, split=2, counted=True),
        Config(template, 16, 80, 32, 4, 2, split=2),
    ]


def whole_row_configs(template):
    return [
        Config(template, 16, 64, 16, 4, 2),
        Config(template, 32, 64, 256, 4, 1),
        Config(template, 16, 64, 64, 4, 1, split=3, counted=True),
        Config(template, 16, 64, 16, 4, 2, split=2),
    ]


ROWS = [Config("rows", 1, 1024), Config("rows", 4, 32), Config("rows", 16, 128)]
CONFIGS = {
    "matmul": contraction_configs("matmul"),
    "conv": [*contraction_configs("conv"), Config("matmul", 32, 32, 64, split=2)],
    "row_epilogue": whole_row_configs("matmul"),
    "chain": whole_row_configs("chain"),
    "matvec": [
        Config("matmul", 16, 16, 32),
        Config("matvec", 1, 2, 256),
        Config("matvec", 1, 32, 16),
    ],
    "depthwise": [Config("depthwise", 16, 16), Config("depthwise", 64, 64)],
    "rows": ROWS,
    "group_norm": [
        Config("group_norm", 8, 32, split=3),
        Config("group_norm", 32, 128, split=8),
        Config("group_norm", 64, 16, split=1),
        *ROWS[1:],
    ],
    "attention": [Config("attention", 16, 16, warps=2), Config("attention", 64, 32, stages=2)],
    "pointwise": [Config("pointwise", 4, 16), Config("pointwise", 1, 512)],
}


def schedules(planned, template):
    gated = len(planned.schedule.steps[-1].bundle[0].contractions) > 1
    return [planned.under(c) for c in CONFIGS[template] if c.split == 1 or not gated]


@pytest.mark.parametrize("name", FUSIONS)
def test_a_fusion_is_one_kernel(name):
    fusion = FUSIONS[name]
    planned = Planned(fusion.function, fusion.inputs(torch.float16), **fusion.choices)
    (step,) = planned.schedule.steps
    assert len(step.bundle) == 1
    assert step.config.template in {config.template for config in CONFIGS[fusion.template]}
    for schedule in schedules(planned, fusion.template):
        config = schedule.steps[0].config
        in_two_launches = config.template == "group_norm" or (
            config.split > 1 and not config.counted
        )
        assert Plan(schedule).launches == 1 + in_two_launches


@pytest.mark.parametrize(
    "name",
    quick(
        FUSIONS,
        "geglu",
        "matmul_layer_norm",
        "vectors_matrix",
        "feed_forward",
        "conv_strided_dilated",
        "depthwise",
        "layer_norm",
        "group_norm",
        "masked_attention",
        "gather",
    ),
)
def test_values_under_each_config(name, device):
    fusion = FUSIONS[name]
    inputs = fusion.inputs(torch.float32, device)
    expected = fusion.function(*(x.cpu().double() for x in inputs))
    planned = Planned(fusion.function, inputs, **fusion.choices)
    chosen = [planned.schedule, *schedules(planned, fusion.template)]
    # True fp32 stages whole tiles in shared memory, and the deepest would not fit a GPU's.
    chosen = [s for s in chosen if device.type == "cpu" or s.steps[0].config.block_k <= 64]
    for schedule, result in zip(chosen, planned.run(*chosen), strict=True):
        assert relative_error(result, expected) < FLOORS[torch.float32], schedule.steps[0].config


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name",
    quick(FUSIONS, "geglu", "conv_transposed", "rms_norm", "attention_40", "pools_and_concat"),
)
def test_values_in_half_precision(name, dtype, device):
    fusion = FUSIONS[name]
    inputs = fusion.inputs(dtype, device)
    expected = fusion.function(*(x.cpu().double() for x in inputs))
    planned = Planned(fusion.function, inputs, **fusion.choices)
    chosen = schedules(planned, fusion.template)
    for result in planned.run(*(chosen[-1:] if device.type == "cpu" else chosen)):
        assert result.dtype == dtype
        assert relative_error(result, expected) < FLOORS[dtype]


@pytest.mark.parametrize(
    "name",
    quick(
        ["matmul", "conv_block", "layer_norm", "group_norm", "one_query"], "layer_norm", "one_query"
    ),
)
def test_values_in_float64(name, device):
    fusion = FUSIONS[name]
    inputs = fusion.inputs(torch.float64, device)
    planned = Planned(fusion.function, inputs)
    products = [step for step in planned.schedule.steps if step.config.template == "depthwise"]
    configs = {step.signature: Config("depthwise", 64, 64) for step in products}
    (result,) = planned.run(planned.schedule.configured(configs))
    assert relative_error(result, fusion.function(*inputs)) < FLOORS[torch.float64]


@pytest.mark.parametrize("name", quick(["matmul", "conv_block", "attention_40"], "attention_40"))
def test_tf32_rounds_its_operands_and_no_more(name, device):
    fusion = FUSIONS[name]
    inputs = fusion.inputs(torch.float32, device)
    planned = Planned(fusion.function, inputs, tf32=True)
    (result,) = planned.run(planned.schedule)
    assert 1e-5 < relative_error(result, fusion.function(*(x.double() for x in inputs))) < 1e-3


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64], ids=str)
def test_integers_wrap_and_bools_select(dtype, device):
    def function(a, b):
        product = a @ b
        return product, torch.where(product > 3, product, 1).sum(0), (a != 7).all(1), a.amax(0)

    inputs = [torch.randint(0, 100, shape, dtype=dtype) for shape in [(19, 33), (33, 21)]]
    planned = Planned(function, [x.to(device) for x in inputs])
    (results,) = planned.run(planned.schedule)
    torch.testing.assert_close([r.cpu() for r in results], function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("split", "counted", "launches"), [(1, False, 1), (3, False, 2), (3, True, 1)]
)
def test_siblings_of_two_shapes_share_a_launch(split, counted, launches, device):
    def function(x, q, k, v):
        return F.linear(x, q).relu(), F.linear(x, v) * 2, F.linear(x, k).relu()

    inputs = [torch.randn(s, device=device) for s in [(21, 100), (40, 100), (40, 100), (9, 100)]]
    planned = Planned(function, inputs)
    schedule = planned.under(Config("matmul", 16, 16, 16, split=split, counted=counted))
    assert Plan(schedule).launches == launches
    expected = function(*(x.double() for x in inputs))
    assert max(map(relative_error, *planned.run(schedule), expected)) < FLOORS[torch.float32]


@pytest.mark.parametrize("target", quick(TARGETS, "sm90"))
def test_every_template_builds_for_every_target(target):
    names = ["geglu", "conv_block", "depthwise", "layer_norm", "attention_40", "gather"]
    counts = [len(FUSIONS[name].shapes) for name in names]

    def everything(*inputs):
        remaining = iter(inputs)
        arguments = ([next(remaining) for _ in range(count)] for count in counts)
        results = [FUSIONS[name].function(*own) for name, own in zip(names, arguments, strict=True)]
        image, a, b = remaining
        return *results, F.group_norm(image.permute(0, 3, 1, 2), 8), a @ b

    inputs = [x for name in names for x in FUSIONS[name].inputs(torch.float16, "meta")]
    inputs.append(torch.empty(2, 96, 96, 80, dtype=torch.bfloat16, device="meta"))
    inputs += [torch.empty(shape, device="meta") for shape in [(32, 16384), (16384, 32)]]
    builds = fuser.explain(everything, inputs, target=target, precision="tf32").build()
    assert {build.template for build in builds} == set(CONFIGS) - {
        "row_epilogue",
        "chain",
        "matvec",
    }
    for build in builds:
        multiplies = build.template in ("matmul", "conv", "attention")
        assert build.tensor_cores == (multiplies and not build.name.endswith("_merge")), build


@pytest.mark.parametrize("target", ["sm80", "sm90"])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(1, 2048), (48, 2048)]),
        (F.linear, [(48, 2048), (1, 2048)]),
        (lambda x, w: x.relu().expand(32, -1) @ w, [(1, 2048), (2048, 48)]),
    ],
)
@pytest.mark.slow_on_cpu
def test_a_long_vector_can_be_a_tile_of_a_dot(function, shapes, target, device):
    inputs = [torch.randn(shape, dtype=torch.float16, device=device) for shape in shapes]
    planned = Planned(function, inputs)
    config = Config("matmul", 16, 16, 256, warps=2, stages=5)
    (actual,) = planned.run(planned.under(config))
    assert relative_error(actual, function(*(x.double() for x in inputs))) < FLOORS[torch.float16]
    planned.schedule = fuser.explain(function, inputs, target=target).schedule
    (build,) = Plan(planned.under(config)).build()
    assert build.tensor_cores


@pytest.mark.parametrize("target", quick(["sm90", "gfx942"], "sm90"))
@pytest.mark.parametrize(
    "name", quick(["matmul_layer_norm", "feed_forward", "vectors_matrix"], "feed_forward")
)
def test_the_forms_that_only_the_tuner_picks_build(name, target):
    fusion = FUSIONS[name]
    planned = Planned(fusion.function, fusion.inputs(torch.float16), **fusion.choices)
    planned.schedule = replace(planned.schedule, target=TARGETS[target])
    (build,) = Plan(planned.under(CONFIGS[fusion.template][2])).build()
    assert build.tensor_cores == (build.template != "matvec")


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
@pytest.mark.parametrize("split", [1, 2])
def test_a_carried_norm_needs_no_launch(norm, split, device):
    def function(x, first, gain, second):
        y = norm(F.linear(x, first) + 100, (320,), gain)
        return F.linear(y, second) + y

    shapes = [(21, 40), (320, 40), (320,), (320, 320)]
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    planned = Planned(function, inputs, carried_norms=True)
    first, second = planned.schedule.steps
    configs = {
        first.signature: Config("matmul", 16, 64, 16, split=split, counted=True),
        second.signature: Config("matmul", 32, 128, 64, split=split),
    }
    (result,) = planned.run(planned.schedule.configured(configs))
    assert relative_error(result, function(*(x.double() for x in inputs))) < FLOORS[torch.float32]
    assert len(planned.plan(Choices()).steps) == 3


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.int8, torch.uint8], ids=str)
@pytest.mark.slow_on_cpu
def test_a_split_reduction_keeps_its_type(dtype, device):
    def function(x):
        total = x.var((1, 3)) if x.is_floating_point() else x.sum((1, 3), dtype=dtype)
        return x.amax((1, 3)) + x.amin((1, 3)) + (x > 99).any(3).any(1) + total

    x = (torch.rand(2, 75, 5, 6, dtype=torch.float64) * 2.0**40).to(torch.int64).to(dtype)
    planned = Planned(function, [x.to(device)])
    split = Config("group_norm", 8, 16, split=3)
    schedule = planned.schedule.configured(
        {s.signature: split for s in planned.schedule.steps if s.bundle[0].reductions}
    )
    torch.testing.assert_close(planned.run(schedule)[0].cpu(), function(x), rtol=1e-12, atol=0)
