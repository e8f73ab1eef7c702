"""Once a size has varied, others reuse the trace and the kernels, and are still right."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import BertConfig, BertModel

import fuser
from fuser.api.compiled import prepare as prepare_call
from tests.running import relative_error


def attention(x, keep):
    heads = x.unflatten(-1, (2, 16)).transpose(1, 2)
    scores = heads @ heads.mT / x.shape[1] ** 0.5
    return scores.masked_fill(keep[:, None, None] < -1, -1e4).softmax(-1) @ heads


def decode(query, new, past):
    keys = torch.cat([past, new], 2)
    return F.scaled_dot_product_attention(query, keys, keys), keys


def shifted(x):
    steps = torch.arange(x.shape[1], device=x.device)
    return x.flip(1).roll(1, 1) * steps / x.shape[1] + x[:, -1:] + x[:, x.shape[1] // 2, None]


def changed_in_place(x):
    x[1:].mul_(2)
    return x.t().reshape(-1).cumsum(0)


def image():
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, 1, 1)
    return nn.Sequential(*layers, nn.MaxPool2d(2, 1), nn.AdaptiveAvgPool2d(1))


def mlp():
    return nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24), nn.LayerNorm(24))


def under_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        rounded = x @ torch.eye(x.shape[1], device=x.device)
    return rounded.float() - x.bfloat16().float() + x


# For each, what makes the model, and the shapes of its arguments for two numbers.
CASES = {
    "mlp": (mlp, lambda a, b: [(a % 4 + 2, b, 24)]),
    "attention": (lambda: attention, lambda a, b: [(2, b, 32), (2, b)]),
    "decode": (lambda: decode, lambda a, b: [(1, 2, 1, 16), (1, 2, 1, 16), (1, 2, b, 16)]),
    "image": (image, lambda a, b: [(1, 3, a % 20 + 6, b % 20 + 6)]),
    "statistics": (lambda: lambda x: (x.var(1), x.mean(0), x.softmax(1)), lambda a, b: [(a, b)]),
    "product": (lambda: lambda x, y: x.t() @ y, lambda a, b: [(b, a), (b, 20)]),
    "shifted": (lambda: shifted, lambda a, b: [(3, b)]),
    "in_place": (lambda: changed_in_place, lambda a, b: [(a, 5)]),
    "fallback": (
        lambda: lambda x: torch.fft.irfft(torch.fft.rfft(x * 2), x.shape[1]),
        lambda a, b: [(3, b)],
    ),
    "autocast": (lambda: under_autocast, lambda a, b: [(4, b)]),
}


def assert_same(fast, model, inputs):
    copies = [x.clone() for x in inputs]
    results, expected = fast(*inputs), model(*copies)
    torch.testing.assert_close((results, inputs), (expected, copies), rtol=1e-4, atol=1e-4)
    if isinstance(results, torch.Tensor):
        assert results.is_contiguous() == expected.is_contiguous()


@pytest.mark.parametrize("count", [6, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_any_run_of_sizes_is_right(name, count, device, built, captures):
    make, shapes = CASES[name]
    model = make().to(device) if isinstance(make(), nn.Module) else make()
    fast, draw = fuser.compile(model, tune="off"), random.Random(count)
    for _ in range(count):
        sizes = (draw.choice([16, 32, 64, *range(3, 70, 7), draw.randrange(2, 90)]) for _ in "ab")
        assert_same(fast, model, [torch.randn(shape, device=device) for shape in shapes(*sizes)])
    assert len(captures) <= 2 + count // 6


@torch.no_grad()
def test_bert_needs_no_trace_and_no_kernel_from_its_third_length_on(built, captures):
    model = BertModel(BertConfig(vocab_size=100, num_hidden_layers=2)).half().eval()
    fast = fuser.compile(model, tune="off")

    def prepare(length):
        tokens = torch.ones(1, length, dtype=torch.long)
        prepare_call(fast, ((tokens,), {"attention_mask": tokens}))

    prepare(128), prepare(256)
    before = len(built), len(captures)
    for length in (100, 64, 2, 12, 37, 512, 511, 384, 16):
        prepare(length)
    assert (len(built), len(captures)) == before


@torch.no_grad()
def test_a_new_size_equals_a_fresh_compile_and_passes_the_check(device):
    model = mlp().to(device)
    fast = fuser.compile(model)
    for rows in (8, 16, 45):
        result = fast(x := torch.randn(rows, 24, device=device))
    assert all(step.config.varying for step in fast.plan.schedule.generated)
    assert relative_error(result, fuser.compile(model)(x)) < 1e-6
    assert fuser.check(fast, (x,)).ok


def test_with_dynamic_off_each_size_has_kernels_of_its_own(captures):
    fast = fuser.compile(torch.neg, dynamic=False)
    for size in (5, 6, 7):
        fast(torch.ones(size))
    assert len(captures) == 3 and not fast.plan.schedule.kernels[0].numbers


def test_a_size_far_from_all_others_gets_tiles_of_its_own(built):
    fast = fuser.compile(nn.Linear(512, 512).half(), tune="off")
    for rows in (2, 3, 1 << 16):
        prepare_call(fast, ((torch.empty(rows, 512, dtype=torch.half),), {}))
    assert fast.plan.schedule.steps[0].config.block_m >= 128


def by_parity(x):
    return x + 1 if len(x) % 2 else x - 1


def by_type(x):
    return x * len(x) if isinstance(x.shape[0], int) else x


def by_table(x):
    return x * {n: n + 0.5 for n in range(20)}[x.shape[0]]


def checked(x):
    torch._check(x.shape[0] < 10)
    return x * 2


@pytest.mark.parametrize(
    "function",
    [
        by_parity,
        by_type,
        by_table,
        lambda x: x * 3 if x.shape[0] > 8 else x,
        lambda x: x * 3 if x.shape[0] == x.shape[1] else x,
        lambda x: x[:6].squeeze() + x[-4:, :1].sum(),
        lambda x: sum(row for row in x),
        lambda x: (x * 2, x.shape, x.numel()),
        lambda x: torch.stack([part.sum(0) for part in x.split(4)]),
        lambda x: x * int(x.shape[0] / 3) + max(x.shape[0], 8),
        lambda x: x[x.shape[0] // 2, None] + x[None, x.shape[0] - 1, ..., x.shape[0] % 7],
        lambda x: x / len(x),
        lambda x: x * len(str(x.shape[0])),
    ],
)
def test_python_that_looks_at_a_size_is_followed(function):
    fast = fuser.compile(function)
    for size in (4, 6, 7, 9, 12, 1, 5, 2, 11):
        x = torch.randn(size, 7)
        torch.testing.assert_close(fast(x), function(x))


def test_a_size_that_the_model_refuses_is_refused():
    fast = fuser.compile(checked)
    for size in (4, 6, 7):
        fast(torch.ones(size))
    with pytest.raises(fuser.FuserError):
        fast(torch.ones(10))
    add = fuser.compile(torch.add)
    for size in (4, 6, 7):
        add(torch.ones(size), torch.ones(size))
    with pytest.raises(fuser.FuserError):
        add(torch.ones(8), torch.ones(9))
    assert add(torch.ones(8), torch.ones(1)).tolist() == [2] * 8


def test_strides_and_empty_tensors_may_come_with_any_size():
    def function(x):
        flat = x.reshape(-1)
        flat.add_(1)  # which changes x only if it is contiguous
        return flat * 2

    fast = fuser.compile(function)
    layouts = [
        lambda n: torch.ones(n, 6),
        lambda n: torch.ones(6, n).t(),
        lambda n: torch.ones(n, 9)[:, :6],
    ]
    for size in (3, 4, 5, 0, 6):
        for layout in layouts:
            ours, theirs = layout(size), layout(size)
            torch.testing.assert_close((fast(ours), ours), (function(theirs), theirs))


def test_a_program_with_open_sizes_reuses_its_kernels(tmp_path, built):
    (path := tmp_path / "double.mlir").write_text("""
        func.func @main(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
          %y = stablehlo.add %x, %x : tensor<?x8xf32>
          return %y : tensor<?x8xf32>
        }""")
    fast, counts = fuser.compile(path, tune="off"), []
    for rows in (16, 32, 5, 77, 64):
        assert torch.equal(fast(x := torch.randn(rows, 8)), 2 * x)
        counts.append(len(built))
    assert len(set(counts[1:])) == 1
