"""Code that eager runs, but that no plan can take, or that PyTorch's fake tensors get wrong."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

import fuser
from fuser.backend.source import PartitionSource
from tests.backend.checking import CLOSE, check, compiled


class Shifted(torch.Tensor):
    """Handling a call twice, or not at all, gives another result."""

    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        if function is torch.sin:
            args = (super().__torch_function__(torch.add, kinds, (args[0], 1)),)
        return super().__torch_function__(function, kinds, args, kwargs or {})


class Shifting(TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        return (
            function(*args, **kwargs or {}) + 1
            if function is torch.sin
            else function(*args, **kwargs or {})
        )


class Tagged(torch.Tensor):
    pass


def two_ways(x, y):
    return torch.sin(x) * 2, torch.sin(y).exp()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.as_subclass(Shifted),
        lambda x: x.as_subclass(Tagged),
        lambda x: TwoTensor(x, x + 1),
    ],
    ids=["function", "plain", "dispatch"],
)
def test_a_subclass_keeps_its_behaviour_and_its_type(wrap):
    fast, x = compiled(two_ways), torch.randn(3)
    for given in (x, wrap(x), x):
        actual, expected = fast(given, x), two_ways(given, x)
        assert list(map(type, actual)) == list(map(type, expected))
        assert all(torch.allclose(*pair) for pair in zip(actual, expected, strict=True))


def test_a_weight_may_be_of_a_subclass():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    model[0].weight = nn.Parameter(model[0].weight.as_subclass(Tagged))
    with torch.no_grad():
        actual = compiled(model)(x)
    assert type(actual) is Tagged and torch.allclose(actual, model(x), **CLOSE)


def test_a_function_mode_handles_each_call_once():
    x = torch.randn(3)
    with Shifting():
        actual, expected = compiled(two_ways)(x, x), two_ways(x, x)
    torch.testing.assert_close(actual, expected)


def with_gaps(x):
    out = torch.empty_strided((3, 4), (9, 1))
    out[:] = x + 1
    return out, out.stride()


def together(pick):
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        y = y + 1
        torch._foreach_add_([y, pick(y)], 1.0)
        torch._foreach_mul_([y[0], y[1]], [y[1], y[0]])
        return y

    return function


def rolled(x):
    x = x.view(2, 3, 1, 2).repeat(1, 1, 2, 2).contiguous(memory_format=torch.channels_last)
    return x.roll(1, 0).as_strided((4, 6), (5, 1)) * 2


def new_leaf(x):
    leaf = torch.ones_like(x.sin()).requires_grad_()
    return leaf.is_leaf, leaf * x.exp()


UNUSUAL = {
    "gaps": with_gaps,
    "foreach on a view": together(lambda y: y[0]),
    "foreach twice": together(lambda y: y),
    "roll": rolled,
    "mixed losses": lambda x: F.huber_loss(x.bfloat16(), x.half().flip(0)).exp(),
    "new leaf": new_leaf,
    "sparse": lambda x: (x.sin().to_sparse() * 2).to_dense().exp(),
    "complex": lambda x: torch.fft.rfft(x.sin()).conj().imag.exp(),
    "reshaped after a change": lambda x: x.sin().add_(1).t_().unsqueeze_(0).exp(),
    "resized out": lambda x: torch.add(x.sin(), 1, out=torch.empty(0)).exp(),
    "meta": lambda x: x.sin() * torch.ones(3, device="meta").exp().numel(),
    "empty": lambda x: (x[:0].sin().sum(0), x[:0].exp()),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_the_result_is_eagers(name):
    check(UNUSUAL[name], lambda: (torch.randn(3, 4),))


@pytest.mark.parametrize("name", ["foreach on a view", "foreach twice"])
def test_so_is_that_of_fuser_compile(name):
    x = torch.randn(3, 4)
    torch.testing.assert_close(fuser.compile(UNUSUAL[name])(x), UNUSUAL[name](x), **CLOSE)


def test_a_result_keeps_the_gaps_between_its_rows():
    assert compiled(with_gaps)(torch.ones(3, 4))[0].stride() == (9, 1)


@torch.library.custom_op("fuser_backend_tests::misdeclared", mutates_args=[])
def misdeclared(x: torch.Tensor) -> torch.Tensor:
    return x.double().t().contiguous().t()


misdeclared.register_fake(torch.empty_like)


REFUSED = {
    "overlapping windows": lambda x: (x + x).unfold(1, 3, 1).add_(1),
    "a wrong fake": lambda x: misdeclared(x).exp(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_partition_that_cannot_be_imported_runs_in_pytorch(name, caplog):
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return REFUSED[name](y)

    with caplog.at_level(logging.INFO, "fuser"):
        check(function, lambda: (torch.randn(3, 4),))
    assert caplog.text.count("a partition runs in PyTorch") == 1


def test_a_fault_in_fuser_is_logged_once_and_pytorch_takes_over(nothing_runs, monkeypatch, caplog):
    monkeypatch.setattr(PartitionSource, "capture", lambda *_: 1 / 0)
    check(torch.sin, lambda: (torch.randn(3),), calls=3)
    (record,) = (record for record in caplog.records if record.name == "fuser.backend")
    assert record.levelname == "WARNING" and "division by zero" in record.message
    caplog.clear()
