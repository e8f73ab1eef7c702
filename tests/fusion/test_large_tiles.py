"""Which contractions are offered the kernels that load through descriptors, and when."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.codegen.configs import ranked_configs
from fuser.fusion.geometry import ceil_div
from fuser.fusion.large_tiles import specialised_configs
from fuser.fusion.operands import terms_of
from fuser.targets import TARGETS
from fuser.tuning.search import EFFORTS, Search
from tests.large_products import U_NET, conv, drawn, heaviest, normed_conv

LARGE = {"persistent", "specialised"}
MATRICES, IMAGES = [(512, 256), (256, 256)], [(2, 32, 32, 64), (128, 3, 3, 64)]


def step_of(function, shapes, dtype=torch.float16, target="sm90"):
    return heaviest(fuser.explain(function, drawn(shapes, dtype, "meta"), target=target).schedule)


def measured(name, effort, target="sm90"):
    step = step_of(*U_NET[name], target=target)
    search = Search(step, TARGETS[target], EFFORTS[effort], libraries=True)
    return LARGE & {config.template for config in search.rivals}


@pytest.mark.parametrize("name", ["linear", "geglu", "siblings"])
def test_quick_tuning_measures_descriptors_and_only_full_tuning_measures_gluon(name):
    assert step_of(*U_NET[name]).config.template not in LARGE
    assert measured(name, "quick") == {"persistent"}
    assert measured(name, "full") == LARGE


def test_a_padded_convolution_never_gives_tl_dot_a_block_of_four_axes():
    assert measured("shortcut", "full") == {"specialised"}


@pytest.mark.parametrize(
    ("target", "offered"), [("sm80", set()), ("gfx942", set()), ("sm100", {"persistent"})]
)
def test_other_gpus_are_offered_what_they_can_run(target, offered):
    assert measured("linear", "full", target) == offered


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: F.linear(x[:, 4:132], w[:, :128]), MATRICES),
        (F.linear, [(512, 100), (256, 100)]),
        (lambda x, w: F.linear(x[:, ::2], w[:, :128]), MATRICES),
        (lambda x, w: F.linear(x.flip(0), w), MATRICES),
        (lambda x, w: F.linear(x[:1].expand(512, -1), w), MATRICES),
        (lambda x, w: F.linear(F.pad(x, (0, 0, 8, 0)), w), MATRICES),
        (torch.matmul, MATRICES),
        (F.linear, [(512, 256), (256,)]),
        (lambda x, w: x @ w.mT, [(2, 512, 256), (2, 256, 256)]),
        (lambda x, w: conv(x, w, stride=2), IMAGES),
        (lambda x, w: conv(x, w, groups=2), [IMAGES[0], (128, 3, 3, 32)]),
        (lambda x, w: conv(F.pad(x, (0, 0, 1, 1, 1, 1), value=1.0), w), IMAGES),
    ],
)
def test_what_a_descriptor_cannot_read_is_declined(function, shapes):
    (group,) = step_of(function, shapes).bundle
    assert terms_of(group) == ()


def test_true_fp32_is_declined():
    assert terms_of(*step_of(F.linear, MATRICES).bundle)
    assert not terms_of(*step_of(F.linear, MATRICES, torch.float32).bundle)


def test_moments_need_patches_whose_rows_are_consecutive():
    def offered(width):
        step = step_of(normed_conv(32), [(8, 64, width, 64), (320, 3, 3, 64), (320,)])
        assert step.bundle[0].block
        return list(specialised_configs(step.bundle, TARGETS["sm90"]))

    assert offered(64) and not offered(96)


def test_no_warp_group_writes_the_moments_of_rows_past_the_end():
    step = step_of(normed_conv(32), [(65, 8, 16, 64), (320, 3, 3, 64), (320,)])
    assert {config.block_m for config in specialised_configs(step.bundle, TARGETS["sm90"])} == {128}


def test_persistent_siblings_share_the_processors():
    step, target = step_of(*U_NET["siblings"]), TARGETS["sm90"]
    configs = [config for config in ranked_configs(step.bundle, target) if config.rounds > 1]
    assert configs
    for config in configs:
        tiles = ceil_div(2048, config.block_m) * ceil_div(1280, config.block_n)
        assert 3 * ceil_div(tiles, config.rounds) <= target.processors
