"""Changes between calls that Dynamo's own guards miss, and their neighbours."""

import contextlib
import contextvars
import functools
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.backend.checking import CLOSE, Holder, handed_over


def other(self, x, shift=1):
    return x - 5


def layer():
    class Base(nn.Module):
        def forward(self, x):
            return self.scaled(self.shifted(x))

        def shifted(self, x, shift=1):
            return x + shift

        @classmethod
        def scaled(cls, x):
            return x * 2

    return type("Layer", (Base,), {})()


def on_layer(change):
    def story():
        model = nn.Sequential(layer())
        return model, lambda: change(model[0])

    return story


def reading(read, change):
    return lambda: (lambda x: x * read(), change)


def missing_key():
    table = {}

    def function(x):
        try:
            return x * table["gain"]
        except KeyError:
            return x + 1

    return function, lambda: table.update(gain=3)


def missing_attribute():
    def body(model, x):
        try:
            return x * model.gain
        except AttributeError:
            return x + 1

    model = Holder(body)
    return model, lambda: setattr(model, "gain", 3)


def context_variable():
    gain = contextvars.ContextVar("gain", default=1.0)
    return (lambda x: x * gain.get()), lambda: gain.set(5.0) and None


def drawing(make):
    return lambda: reading(make(), lambda: None)()


def new_shape():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Holder(lambda _, x: x / x.shape[1]))
    return model, lambda: setattr(model[0].weight, "data", torch.ones(7, 4))


def set_gain():
    return mock.patch.dict(os.environ, GAIN="5")


STORIES = {
    "method's code": on_layer(lambda m: setattr(type(m).shifted, "__code__", other.__code__)),
    "method's defaults": on_layer(lambda m: setattr(type(m).shifted, "__defaults__", (9,))),
    "forward replaced": on_layer(lambda m: setattr(type(m).__base__, "forward", other)),
    "method overridden": on_layer(lambda m: setattr(type(m), "shifted", other)),
    "class method": on_layer(lambda m: setattr(type(m), "scaled", classmethod(other))),
    "__call__": on_layer(lambda m: setattr(type(m), "__call__", other)),
    "class": on_layer(
        lambda m: setattr(m, "__class__", type("New", (type(m),), {"scaled": other}))
    ),
    "hook": on_layer(lambda m: m.register_forward_hook(lambda _, args, y: y * 2)),
    "global hook": on_layer(
        lambda _: nn.modules.module.register_module_forward_pre_hook(lambda _, args: args[0] + 1)
    ),
    "environ.get": reading(lambda: float(os.environ.get("GAIN", "2")), set_gain),
    "getenv": reading(lambda: float(os.getenv("GAIN", "2")), set_gain),
    "in environ": reading(lambda: 2 + ("GAIN" in os.environ), set_gain),
    "missing key": missing_key,
    "missing attribute": missing_attribute,
    "context variable": context_variable,
    "new shape": new_shape,
    "function": lambda: (lambda x: F.gelu(x), lambda: mock.patch.object(F, "gelu", torch.tanh)),
    "inner function": lambda: (F.relu, lambda: mock.patch.object(torch, "relu", torch.tanh)),
    "tensor method": lambda: (
        lambda x: x.sin(),
        lambda: mock.patch.object(torch.Tensor, "sin", lambda x: x.tanh()),
    ),
    "random": drawing(lambda: lambda: random.random()),
    "own generator": drawing(lambda: random.Random(3).random),
    "numpy": drawing(lambda: lambda: torch.from_numpy(np.random.rand(4))),
    "iterator": drawing(lambda: iter([2.0, 3.0, 4.0]).__next__),
    "cache": drawing(lambda: functools.cache(lambda: torch.randn(4))),
}


@pytest.mark.parametrize("name", STORIES)
@torch.no_grad()
def test_a_change_between_calls_is_seen(name):
    def wrap_error(compiler):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, change = STORIES[name]()
        run, x = compiler(model), torch.randn(2, 4)
        before = run(x), run(x)
        with change() or contextlib.nullcontext():
            return *before, run(x)

    torch.testing.assert_close(wrap_error(handed_over), wrap_error(lambda model: model), **CLOSE)


def test_a_class_that_counts_needs_no_new_compile(runs):
    model = layer()
    fast = handed_over(model)
    for count in range(3):
        type(model).count = count
        fast(torch.ones(2))
    assert len(runs) == 3 and len(set(runs)) == 1
