import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuser
from tests.running import Planned, relative_error


def groups_of(function, *shapes, **options):
    inputs = [torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes]
    return fuser.explain(function, inputs, **options).to_dict()["groups"]


def test_a_refusal_to_fuse_has_its_reason():
    first, _ = groups_of(lambda a, b: (a @ b).flip(0) + (a @ b), (32, 32), (32, 32))
    reason = "it needs elements that other tiles compute"
    assert first["not_fused"] == [{"op": "aten.add", "reason": reason}]


def test_a_join_that_would_make_a_cycle_is_refused():
    def function(x, w):
        y = x @ w
        return y + (y @ w)[:1]

    inputs = [torch.randn(20, 20), torch.randn(20, 20)]
    planned = Planned(function, inputs)
    assert len(planned.schedule.steps) == 3
    assert relative_error(*planned.run(planned.schedule), function(*inputs)) < 1e-5


def test_a_broadcast_operand_computed_later_still_joins_the_conv():
    def function(x, w, time, projection):
        return F.conv2d(x, w) + F.linear(time, projection)[..., None, None]

    groups = groups_of(function, (2, 32, 8, 8), (32, 32, 1, 1), (2, 64), (32, 64))
    assert [group["ops"] for group in groups] == [["aten.linear"], ["aten.conv2d", "aten.add"]]


def test_a_producer_stores_only_what_its_reader_cannot_cheaply_compute():
    def function(x, w):
        y = (x @ w).float()
        return y * y.pow(2).mean(-1, keepdim=True).rsqrt()

    product, _ = groups_of(function, (64, 64), (64, 512))
    assert product["results"] == ["float16[64, 512]"]


def test_a_large_conv_has_no_prologue_and_a_small_one_does():
    def function(x, w):
        return F.conv2d(x.relu(), w, padding=1)

    assert len(groups_of(function, (1, 16, 8, 8), (16, 16, 3, 3))) == 1
    assert len(groups_of(function, (1, 256, 64, 64), (256, 256, 3, 3))) == 2


@pytest.mark.parametrize(
    "step",
    [lambda x: (x * 1.01).sin(), lambda x: (x.roll(1) + x.roll(-1)) / 2],
    ids=["chain", "stencil"],
)
def test_long_programs_are_cut_into_kernels_of_bounded_size(step):
    def function(x):
        for _ in range(150):
            x = step(x)
        return x

    x = torch.randn(50)
    planned = Planned(function, [x])
    assert max(kernel.source.count("\n") for kernel in planned.schedule.kernels) < 4000
    assert relative_error(*planned.run(planned.schedule), function(x)) < 1e-5


def _convs():
    layers = [nn.Conv2d(a, b, 3, padding=1) for a, b in [(16, 32), (32, 32), (32, 32), (32, 8)]]
    return nn.Sequential(*layers).half().to("meta")


def test_all_conv_weights_are_repacked_in_one_launch():
    groups = groups_of(_convs(), (1, 16, 9, 9))
    assert [(g["template"], g["siblings"]) for g in groups] == [
        ("transpose", 4),
        *[("conv", 1)] * 4,
    ]


def test_frozen_or_channels_last_weights_need_no_repacking():
    channels_last = _convs().to(memory_format=torch.channels_last)
    for groups in (
        groups_of(_convs(), (1, 16, 9, 9), freeze=True),
        groups_of(channels_last, (1, 16, 9, 9)),
    ):
        assert [group["template"] for group in groups] == ["conv"] * 4


def test_a_sibling_that_needs_the_other_waits_for_it():
    def function(x, a, b):
        return x @ b + (x @ a).flip(0)

    assert [group["siblings"] for group in groups_of(function, *[(32, 32)] * 3)] == [1, 1]


def test_a_softmax_over_one_huge_row_is_shared_between_programs():
    assert [g["template"] for g in groups_of(lambda x: x.softmax(0), (1 << 24,))] == [
        "group_norm"
    ] * 2
    assert [g["template"] for g in groups_of(lambda x: x.softmax(1), (4, 50257))] == ["rows"]
