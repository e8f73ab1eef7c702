"""Libraries are called as on a GPU, through PyTorch. Their rival is the untuned kernel alone."""

import logging
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fuser.fusion import partition
from fuser.report.plan import Plan
from fuser.runtime.backend import LibraryCall
from fuser.runtime.executable import Executable
from fuser.runtime.libraries import offers
from fuser.runtime.libraries.call import switched
from fuser.tuning import search, tuner
from fuser.tuning.clock import gpu_clock
from tests.running import FLOORS, Planned, relative_error


@pytest.fixture(autouse=True)
def small_sizes_and_one_rival(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(offers, "LEAST_FLOPS", 1)
    monkeypatch.setattr(search, "ranked_configs", lambda *_: [])
    monkeypatch.setitem(search.EFFORTS, "quick", replace(search.EFFORTS["quick"], least_gain=0))


def planned_on(device, function, shapes, dtype=torch.float16, **options):
    if torch.version.hip and device.type == "cuda":
        pytest.skip("only NVIDIA's libraries are candidates")
    inputs = [(torch.randn(s) / s[-1] ** 0.25).to(device, dtype) for s in shapes]
    return Planned(function, inputs, **options)


def tuned(planned, favourite=None, effort="quick", **options):
    """The favourite library, or any, is the fastest. On a GPU each is also recorded and timed."""

    def clock(candidate, repetitions):
        if planned.backend.device.type == "cuda":
            gpu_clock(candidate, repetitions)
        config = candidate.config
        return 1 if config.library and favourite in (None, config.template) else 2

    with planned.backend.building():
        made = tuner.Tuner(planned.backend, "card", effort, clock, **options)
        return made.tuned(planned.schedule)


def library_steps(schedule):
    groups = Plan(schedule).to_dict()["groups"]
    return [(g["template"], g["launches"]) for g in groups if g["config"]["library"]]


def offered(planned):
    steps, target = planned.schedule.generated, planned.backend.target
    return [c.template for step in steps for c in offers.library_configs(step.bundle, target)]


def assert_right(planned, schedule, function, floor):
    (results,) = planned.run(schedule)
    expected = function(*(x.cpu().double() for x in planned.inputs))
    pairs = zip(*(r if isinstance(r, tuple) else (r,) for r in (results, expected)), strict=True)
    for result, exact in pairs:
        assert relative_error(result, exact) < floor


def geglu(x, w, b):
    value, gate = F.linear(x, w, b).chunk(2, -1)
    return value * F.gelu(gate)


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def attend(q, k, v, **options):
    out = F.scaled_dot_product_attention(heads(q), heads(k), heads(v), **options)
    return out.transpose(1, 2).flatten(2)


def conv(*options):
    return lambda x, w: F.conv2d(x, w, None, *options)


LINEAR, IMAGE, TOKENS = [(2, 24, 32), (48, 32), (48,)], (2, 16, 4, 6), [(2, 32, 128)] * 3
FILTER = [IMAGE, (8, 16, 3, 3)]
# Each function and its shapes, with the library and the launches that it should then take.
CASES = {
    "bare": (F.linear, LINEAR[:2], "cublas", 1),
    "bias": (F.linear, LINEAR, "cublas", 1),
    "residual": (lambda x, w, b, r: F.linear(x, w, b) + r, [*LINEAR, (2, 24, 48)], "cublas", 2),
    "kept and used": (lambda *xs: (y := F.linear(*xs), y.sum(-1)), LINEAR, "cublas", 2),
    "norm": (lambda *xs: F.layer_norm(F.linear(*xs), (48,)), LINEAR, "cublas", 2),
    "prologue": (lambda x, w, b: F.linear(x.relu(), w, b), LINEAR, "cublas", 2),
    "gated": (geglu, LINEAR, "cublas", 3),
    "siblings": (lambda x, a, b: (x @ a, x @ b), [(24, 32), (32, 16), (32, 48)], "cublas", 2),
    "slices": (lambda x, w: x[8:, 16:] @ w[:, 8:], [(32, 48), (32, 40)], "cublas", 1),
    "every other column": (lambda x, w: x[:, ::2] @ w, [(24, 64), (32, 16)], "cublas", 2),
    "batched": (lambda a, b: a.mT @ b, [(3, 32, 24), (3, 32, 16)], "cublas", 1),
    "one tap": (F.conv2d, [IMAGE, (24, 16, 1, 1), (24,)], "cublas", 1),
    "padded": (conv(1, 1), FILTER, "cudnn", 1),
    "strided": (conv(2, 1), FILTER, "cudnn", 1),
    "dilated": (conv(1, (2, 1), (2, 1)), FILTER, "cudnn", 1),
    "one row of taps": (conv(1, (0, 2)), [(1, 16, 4, 6), (24, 16, 1, 5)], "cudnn", 1),
    "patches": (conv(2), [IMAGE, (24, 16, 2, 2)], "cudnn", 1),
    "conv and bias": (lambda *xs: F.conv2d(*xs, padding=1).relu(), [*FILTER, (8,)], "cudnn", 2),
    "shortcut": (
        lambda x, a, b, skip, c: F.conv2d(x, a, b, padding=1) + F.conv2d(skip, c, b),
        [*FILTER, (8,), IMAGE, (8, 16, 1, 1)],
        "cudnn",
        3,
    ),
    "attention": (attend, TOKENS, "sdpa_flash", 2),
    "causal": (lambda *xs: attend(*xs, is_causal=True, scale=0.3), TOKENS, "sdpa_flash", 2),
    "few keys": (attend, [(2, 32, 128), (2, 7, 128), (2, 7, 128)], "sdpa_flash", 2),
}


@pytest.mark.parametrize("case", CASES)
def test_a_library_that_wins_is_labelled_counted_and_right(case, device):
    function, shapes, library, launches = CASES[case]
    planned = planned_on(device, function, shapes)
    schedule = tuned(planned, library)
    assert library_steps(schedule) == [(library, launches)]
    assert f" {library}" in str(Plan(schedule))
    assert_right(planned, schedule, function, FLOORS[torch.float16])


def test_cudnns_attention_is_right_or_is_dropped(device):
    planned = planned_on(device, attend, TOKENS)
    assert offered(planned) == ["sdpa_cudnn", "sdpa_flash"]
    assert_right(planned, tuned(planned, "sdpa_cudnn"), attend, FLOORS[torch.float16])


def test_a_unet_block_is_right_with_every_library_that_it_can_take(device):
    def block(x, skip, a, b, bias):
        up = F.conv2d(F.interpolate(x, scale_factor=2), a, bias, padding=1)
        joined = F.silu(F.group_norm(torch.cat([up, skip], 1), 4))
        return F.group_norm(F.conv2d(joined, b, bias, padding=1) + up, 4)

    shapes = [(1, 16, 2, 4), (1, 16, 4, 8), (16, 16, 3, 3), (16, 32, 3, 3), (16,)]
    planned = planned_on(device, block, shapes)
    schedule = tuned(planned)
    assert [library for library, _ in library_steps(schedule)] == ["cudnn", "cudnn"]
    assert_right(planned, schedule, block, FLOORS[torch.float16])


def test_a_result_may_lie_inside_a_concatenation(device, monkeypatch):
    monkeypatch.setattr(partition, "_SMALL_FLOPS", 0)  # a small reader would join the parts itself

    def joined(x, y, a, b, w):
        return F.conv2d(torch.cat([F.conv2d(x, a, padding=1), F.conv2d(y, b)], 1), w, padding=1)

    shapes = [IMAGE, IMAGE, (16, 16, 3, 3), (16, 16, 1, 1), (8, 32, 3, 3)]
    planned = planned_on(device, joined, shapes)
    schedule = tuned(planned)
    assert len(schedule.layout.aliases) == 2
    # cuBLAS writes rows that lie apart. cuDNN's result has to be copied.
    assert library_steps(schedule) == [("cudnn", 2), ("cublas", 1), ("cudnn", 1)]
    assert_right(planned, schedule, joined, FLOORS[torch.float16])


def test_equal_steps_share_a_choice_and_keep_their_own_weights(device):
    layers = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(32, 32), nn.Tanh())))
    planned = planned_on(device, layers.to(device, torch.bfloat16), [(24, 32)], torch.bfloat16)
    (result,) = planned.run(schedule := tuned(planned))
    assert library_steps(schedule) == [("cublas", 2)] * 4
    assert relative_error(result, layers(*planned.inputs)) < FLOORS[torch.bfloat16]


def by_hand(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


DECLINED = {
    "a mask": (lambda q, k, v, m: attend(q, k, v, attn_mask=m), [*TOKENS, (32, 32)]),
    "empty rows that are NaN": (by_hand, TOKENS),
    "an oblong diagonal": (
        lambda *xs: attend(*xs, is_causal=True),
        [(2, 16, 128), *TOKENS[1:]],
    ),
    "heads that would be padded": (attend, [(2, 32, 40)] * 3),
    "a product that is kept wide": (lambda a, b: a.float() @ b.float(), [(24, 32), (32, 16)]),
    "a product scaled before it is rounded": (
        lambda c, a, b: torch.addmm(c, a, b, alpha=1e-3),
        [(16,), (24, 32), (32, 16)],
    ),
    "groups": (conv(1, 1, 1, 2), [IMAGE, (32, 8, 3, 3)]),
    "uneven padding": (lambda x, w: F.conv2d(F.pad(x, (0, 1, 0, 1)), w), FILTER),
    "padding with ones": (lambda x, w: F.conv2d(F.pad(x, (1,) * 4, value=1.0), w), FILTER),
}


@pytest.mark.parametrize("case", DECLINED)
def test_what_a_library_would_do_differently_is_not_offered(case):
    assert not offered(planned_on(torch.device("cpu"), *DECLINED[case]))


def test_only_the_tuner_chooses_one_and_only_if_it_may(device, monkeypatch):
    planned = planned_on(device, F.linear, LINEAR)
    assert not library_steps(planned.schedule) + library_steps(tuned(planned, effort="off"))
    assert library_steps(tuned(planned))
    assert not library_steps(tuned(planned, libraries=False))  # whatever was recorded
    monkeypatch.setattr(offers, "LEAST_FLOPS", 1 << 30)
    assert not offered(planned)


def fail(*_, **__):
    raise RuntimeError("no algorithm")


@pytest.mark.parametrize("fault", [fail, lambda *_, out: out.zero_()])
def test_a_call_that_fails_or_is_wrong_is_dropped(fault, device, monkeypatch, caplog):
    planned = planned_on(device, F.linear, LINEAR)
    monkeypatch.setattr(torch, "addmm", fault)
    with caplog.at_level(logging.INFO, "fuser"):
        assert not library_steps(tuned(planned))
    assert "dropped cublas" in caplog.text


@pytest.mark.parametrize("tf32", [False, True])
def test_the_plan_decides_on_tf32_and_the_switch_is_put_back(tf32, device, monkeypatch):
    planned = planned_on(device, F.linear, LINEAR, torch.float32, tf32=tf32)
    matmul, addmm, seen = torch.backends.cuda.matmul, torch.addmm, set()
    monkeypatch.setattr(
        torch, "addmm", lambda *xs, out: (seen.add(matmul.fp32_precision), addmm(*xs, out=out))
    )
    with switched(matmul, {"fp32_precision": (contrary := "ieee" if tf32 else "tf32")}):
        schedule = tuned(planned)
        assert library_steps(schedule) == [("cublas", 1)]
        assert_right(planned, schedule, F.linear, 3e-3 if tf32 else FLOORS[torch.float32])
        assert (seen, matmul.fp32_precision) == ({"tf32" if tf32 else "ieee"}, contrary)


def test_halves_are_summed_in_fp32_and_autocast_has_no_say(device, monkeypatch):
    planned = planned_on(device, F.linear, LINEAR[:2])
    matmul, mm, seen = torch.backends.cuda.matmul, torch.mm, set()

    def watched(*operands, out):
        narrow = matmul.allow_fp16_accumulation or matmul.allow_fp16_reduced_precision_reduction
        seen.add(narrow or torch.is_autocast_enabled(device.type))
        mm(*operands, out=out)

    monkeypatch.setattr(torch, "mm", watched)
    with torch.autocast(device.type, torch.bfloat16):
        planned.run(tuned(planned))
    assert seen == {False} and matmul.allow_fp16_reduced_precision_reduction


def test_only_a_kernel_that_follows_a_kernel_overlaps(device, monkeypatch):
    backend = planned_on(device, F.linear, LINEAR).backend
    monkeypatch.setattr(backend, "overlapping", str.upper)
    call = LibraryCall(fail)
    assert backend.overlapped(["a", "b", call, "c", "d"]) == ["B", call, "c", "D"]


def test_every_call_gives_the_same_bits_while_other_graphs_come_and_go(device):
    def layer(x, w, b):
        q = F.linear(x, w, b).relu()
        return F.linear(attend(q, q, q), w).tanh()

    planned = planned_on(device, layer, [(2, 32, 128), (128, 128), (128,)])
    schedule, capture = replace(tuned(planned), overlapped=True), planned.capture
    assert len(library_steps(schedule)) == 3
    with planned.backend.building():
        gone, kept = (
            Executable(schedule, planned.backend, capture.weights, capture.result_strides)
            for _ in range(2)
        )
    (first,) = gone(planned.inputs)
    assert torch.equal(first, *kept(planned.inputs))
    del gone
    torch.cuda.empty_cache()
    assert all(torch.equal(first, *kept(planned.inputs)) for _ in range(3))
