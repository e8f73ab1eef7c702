"""Random chains of layers that take any size. A tile is borrowed only where it can compute."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuser
from fuser.runtime.interpreter import Interpreter
from fuser.specialise import devices
from tests.fuzz.configs import random_backend
from tests.running import relative_error

WIDTH = 16


class Layer(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def on_tokens(function, *parts):
    def forward(x, *parts):
        return function(x.flatten(2).mT, *parts).mT.unflatten(2, x.shape[2:])

    return Layer(forward, *parts)


def linear(width=WIDTH):
    return nn.Linear(WIDTH, width)


def conv(*arguments, **options):
    return nn.Conv2d(WIDTH, WIDTH, *arguments, **options)


def summed_in_fours(x):
    return F.pad(x, (0, -x.shape[3] % 4)).unflatten(3, (-1, 4)).sum(4)


def attention(tokens, *parts, **options):
    heads = (part(tokens).unflatten(2, (2, -1)).transpose(1, 2) for part in parts)
    return F.scaled_dot_product_attention(*heads, **options).transpose(1, 2).flatten(2)


# Each takes an image of any size, and gives one with as many channels.
LAYERS = (
    lambda: conv(1),
    lambda: conv(3, 1, 1),
    lambda: conv(3, 2, 1),
    lambda: conv(3, 1, 1, groups=WIDTH),
    lambda: nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2),
    lambda: nn.Sequential(conv(3, 1, 1), nn.GroupNorm(4, WIDTH), nn.SiLU()),
    lambda: nn.GroupNorm(2, WIDTH),
    lambda: nn.Sequential(conv(1), nn.BatchNorm2d(WIDTH), nn.ReLU()),
    lambda: nn.MaxPool2d(3, 2, 1),
    lambda: nn.AvgPool2d(2, ceil_mode=True),
    lambda: nn.AdaptiveAvgPool2d((2, 3)),
    lambda: nn.Upsample(scale_factor=2),
    lambda: nn.Upsample((5, 6), mode="bilinear"),
    lambda: Layer(summed_in_fours),
    lambda: Layer(lambda x, a, b: a(x) + b(x), conv(3, 1, 1), conv(1)),
    lambda: Layer(lambda x, a: x * a(x.mean((2, 3), keepdim=True)).sigmoid(), conv(1)),
    lambda: Layer(lambda x, a: torch.cat([x, a(x)], 3), conv(1)),
    lambda: Layer(lambda x: x - x.amax(2, keepdim=True) + x.mean((0, 3), keepdim=True)),
    lambda: Layer(lambda x: x.softmax(3) + x.log_softmax(0)),
    lambda: Layer(lambda x: x + x.var((1, 3), keepdim=True)),
    lambda: Layer(lambda x: (x @ x.mT / x.shape[3]).tanh()),
    lambda: Layer(lambda x: (x.mT @ x / 8).softmax(3)),
    lambda: Layer(lambda x: x.cumsum(2).transpose(2, 3) / 4),
    lambda: on_tokens(lambda x, a, norm: norm(x + a(x)), linear(), nn.LayerNorm(WIDTH)),
    lambda: on_tokens(lambda x, a: F.glu(a(x)), linear(2 * WIDTH)),
    lambda: on_tokens(attention, linear(), linear(), linear()),
    lambda: on_tokens(lambda *a: attention(*a, is_causal=True), linear(), linear(), linear()),
)


def assert_right_at_each(model, shapes, fast):
    for shape in shapes:
        x = torch.randn(shape)
        assert relative_error(fast(x), model(x)) < 1e-4, f"at {shape}"


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 3)) for n in range(50)]
)
@torch.no_grad()
def test_a_random_chain_is_right_at_random_sizes(seed, built, monkeypatch):
    draw = random.Random(seed)
    target = random_backend(torch.device("cpu"), draw).target
    monkeypatch.setattr(devices, "target_of", lambda _: target)
    monkeypatch.setattr(devices, "Gpu", Interpreter)
    model = nn.Sequential(*(make() for make in draw.sample(LAYERS, draw.randint(1, 3)))).eval()
    sides = (*range(1, 10), 8, 12, 16)
    shapes = [(draw.choice((1, 2, 2, 3)), WIDTH, *draw.choices(sides, k=2)) for _ in range(6)]
    assert_right_at_each(model, shapes, fuser.compile(model, tune="off", freeze=seed % 3 == 0))


@pytest.mark.parametrize("model", [summed_in_fours, nn.AdaptiveAvgPool2d((2, 3))])
def test_a_reduction_that_is_pooled_at_one_size_and_swept_at_another(model):
    shapes = [(1, 2, 6, 8), (1, 2, 7, 5), (1, 2, 6, 7), (1, 2, 40, 60)]
    assert_right_at_each(model, shapes, fuser.compile(model))
