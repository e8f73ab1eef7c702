"""A compiled call does what the eager call would, whatever the model's Python does."""

import contextlib
import contextvars
import copy
import functools
import logging
import os
import random
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.guards.observer import Observer

CALLS = 0


class Stateful(nn.Module):
    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.body(self, x)


def history(m, x):
    m.past.append(x * 1)
    return sum(m.past)


def late_branch(m, x):
    m.steps += 1
    return x * (2 if m.steps > 2 else 1)


def stored(m, x):
    m.kept = x.softmax(-1)
    return m.kept * 2


def running_sum(m, x):
    m.kept = x if m.kept is None else m.kept + x
    return x + m.kept


def first_argument(m, x):
    if m.kept is None:
        m.kept = x * 2
    return x + m.kept


def only_at_first(m, x):
    was_first, m.is_first = m.is_first, False
    return x * (3 if was_first else 1)


def counted_in_an_array(m, x):
    m.counts[0] += 1
    return x * float(m.counts[0])


def seeded(m, x):
    torch.manual_seed(0)
    return x + torch.rand(3)


IMPURE = {
    "history": lambda: Stateful(history, past=[]),
    "late branch": lambda: Stateful(late_branch, steps=0),
    "stored": lambda: Stateful(stored, kept=torch.zeros(3)),
    "running sum": lambda: Stateful(running_sum, kept=None),
    "first argument": lambda: Stateful(first_argument, kept=None),
    "only at first": lambda: Stateful(only_at_first, is_first=True),
    "array": lambda: Stateful(counted_in_an_array, counts=np.zeros(1)),
    "seeded": lambda: Stateful(seeded),
    "random": lambda: Stateful(lambda m, x: x + random.random()),
    "numpy": lambda: Stateful(lambda m, x: x + float(np.random.rand())),
    "own generator": lambda: Stateful(lambda m, x: x + m.rng.random(), rng=random.Random(1)),
    "iterator": lambda: Stateful(lambda m, x: x * next(m.scales), scales=iter(range(9))),
    "value": lambda: Stateful(lambda m, x: x if x.sum() > 0 else -x),
}


def story(model, call):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    return [(call(x), getattr(model, "kept", None)) for x in torch.arange(-6.0, 6).view(4, 3)]


@pytest.mark.parametrize("name", IMPURE)
def test_an_impure_call_is_not_one_plan_and_the_attempt_changes_nothing(name):
    model, twin, x = IMPURE[name](), IMPURE[name](), torch.ones(3)
    before = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
    for attempt in (fuser.compile(model, fullgraph=True), lambda x: fuser.explain(model, (x,))):
        with pytest.raises(fuser.FuserError):
            attempt(x)
    assert before == (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist())
    torch.testing.assert_close(story(model, model), story(twin, twin))


@pytest.mark.parametrize(
    "name",
    [n if n in ("stored", "random") else pytest.param(n, marks=pytest.mark.slow) for n in IMPURE],
)
def test_an_impure_call_is_handed_over_and_that_is_said_once(name, caplog):
    model, twin = IMPURE[name](), IMPURE[name]()
    with caplog.at_level(logging.INFO, "fuser"):
        torch.testing.assert_close(story(model, fuser.compile(model)), story(twin, twin))
    assert caplog.text.count("handed over") == 1


def counted_in_a_global(x):
    global CALLS
    CALLS += 1
    return x


def keeps_its_argument(x):
    keeps_its_argument.last = x
    return x + 1


def catches_everything(x):
    with contextlib.suppress(BaseException):
        return x * time.time()
    return x


def imports_a_clock(x):
    import datetime

    return x * datetime.datetime.now().second


GAIN, LOCAL = contextvars.ContextVar("gain", default=1.0), threading.local()


@pytest.mark.parametrize(
    "function",
    [
        counted_in_a_global,
        keeps_its_argument,
        catches_everything,
        imports_a_clock,
        lambda x: x * time.time(),
        lambda x: x * GAIN.get(),
        lambda x: x * getattr(LOCAL, "gain", 1),
        lambda x: print("called") or x,
        lambda x: x * sys.stdout.write("called"),
        lambda x: threading.Thread(target=print).start() or x,
        lambda x: x if x.grad is None else x.grad,
        lambda x: x * torch.rand(3, generator=torch.Generator()),
        lambda x: x * x.data_ptr(),
        lambda x: x * len(os.listdir()),
        lambda x: x * len(list(os.environ)),
    ],
)
def test_what_no_guard_can_see_is_not_one_plan(function, capsys):
    with pytest.raises(fuser.FuserError):
        fuser.compile(function, fullgraph=True)(torch.ones(3))
    assert (CALLS, capsys.readouterr().out) == (0, "")


def test_other_objects_finalisers_are_no_part_of_a_trace():
    class Garbage:
        def __del__(self):
            time.time()

    def function(x):
        return x + len([[] for _ in range(10_000)])  # enough for the collector to start

    fast = fuser.compile(function, fullgraph=True)
    with mock.patch.object(Observer, "observing", autospec=True, side_effect=leaving(Garbage)):
        assert fast(torch.zeros(())) == 10_000


def leaving(kind, observing=Observer.observing):
    def observed(observer):
        garbage = kind()
        garbage.cycle = garbage
        return observing(observer)

    return observed


def test_a_checkpoint_is_one_plan():
    fast = fuser.compile(lambda x: checkpoint(torch.neg, x, use_reentrant=False), fullgraph=True)
    assert fast(torch.ones(())) == -1


def test_a_line_that_does_not_run_does_no_harm():
    def function(x, noisy=False):
        if noisy:
            return x + np.random.rand() + time.time()
        return -x

    assert fuser.compile(function, fullgraph=True)(torch.ones(())) == -1


def cached(m, x):
    if m.kept is None:
        m.kept = {"table": torch.arange(3.0) * m.gain}
    return x + m.kept["table"]


def noted(m, x):
    m.kept = tuple(x.shape)
    return -x


@functools.lru_cache
def table(length):
    return torch.arange(float(length))


@pytest.mark.parametrize("body", [cached, noted, lambda m, x: x + table(len(x))])
def test_what_a_first_call_sets_up_is_set_up_and_the_call_is_one_plan(body):
    model = Stateful(body, kept=None, gain=nn.Parameter(torch.tensor(2.0), requires_grad=False))
    twin, fast = copy.deepcopy(model), fuser.compile(model, fullgraph=True)
    torch.testing.assert_close(story(model, fast), story(twin, twin))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_weight_norm_is_one_plan():
    model, x = nn.utils.weight_norm(nn.Linear(3, 3)), torch.randn(3)
    fast = fuser.compile(model, (x,), fullgraph=True)
    model.weight_g += 1
    torch.testing.assert_close(fast(x), model(x))


STOPPED = threading.Event()


class Shifting(nn.Module):
    def forward(self, x):
        x = -x if STOPPED.is_set() else x
        return self.shift(F.gelu(x)) * float(os.environ.get("FUSER_TEST_GAIN", "1"))

    def shift(self, x, by=1):
        return x + by if torch.is_grad_enabled() else x - by


class Doubled(Shifting):
    def forward(self, x):
        return super().forward(x) * 2


@contextlib.contextmanager
def swapped(owner, name, value):
    old = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old)


CHANGES = {
    "code": lambda m: swapped(Shifting.shift, "__code__", (lambda self, x, by: x * 7).__code__),
    "defaults": lambda m: swapped(Shifting.shift, "__defaults__", (5,)),
    "class": lambda m: swapped(m, "__class__", Doubled),
    "function": lambda m: swapped(F, "gelu", torch.tanh),
    "method": lambda m: mock.patch.object(torch.Tensor, "__add__", torch.Tensor.mul),
    "environment": lambda m: mock.patch.dict(os.environ, FUSER_TEST_GAIN="5"),
    "event": lambda m: swapped(STOPPED, "_flag", True),
    "grad mode": lambda m: torch.no_grad(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_all_that_the_trace_read_is_guarded(change, captures):
    model, x = Shifting(), torch.randn(3)
    fast = fuser.compile(model, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(before := fast(x), model(x))
        with CHANGES[change](model):
            torch.testing.assert_close(after := fast(x), model(x))
        assert not torch.allclose(before, after)
    assert len(captures) == 2


def test_what_the_trace_did_not_read_costs_no_trace(captures, monkeypatch):
    model, x = Shifting(), torch.randn(3)
    fast = fuser.compile(model, (x,))
    model.request = 7
    monkeypatch.setenv("FUSER_TEST_OTHER", "1")
    torch.testing.assert_close(fast(x), model(x))
    assert len(captures) == 1


def test_which_arguments_are_the_same_tensor(tmp_path):
    fast, x = fuser.compile(lambda q, k: q * 2 if q is k else q + k * 5), torch.ones(())
    assert [fast(x, x), fast(x, x + 0), fast(x, x)] == [2, 6, 2]
    with pytest.raises(fuser.FuserError, match="passed twice"):
        fast.save(tmp_path / "model.fuser")
    fuser.compile(torch.sub, (x, x)).save(tmp_path / "model.fuser")
    assert fuser.load(tmp_path / "model.fuser")(x, x * 3) == -2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * {"7": 5.0}.get(f"{x.shape[0]}", 1.0),
        lambda x: x * (5 if "7" in str(x.shape) else 1),
        lambda x: x * (5 if isinstance(x.shape[0], int) and x.shape[0] > 6 else 1),
        lambda x: x * (5 if type(x.shape[0]) is int and x.shape[0] > 6 else 1),
        lambda x: sum(part.sum(0) for part in x.chunk(3)),
    ],
)
def test_a_symbolic_trace_is_not_reused_for_a_size_that_python_tells_apart(function):
    fast = fuser.compile(function, fullgraph=True)
    for x in map(torch.ones, (3, 6, 7, 0)):
        torch.testing.assert_close(fast(x), function(x))


def test_a_subclass_a_function_mode_and_overlapping_arguments_are_handed_over():
    class Loud(torch.Tensor):
        pass

    class Cosines(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **kwargs or {})

    fast, x = fuser.compile(lambda x: torch.sin(x)), torch.zeros(4)
    assert fast(x).sum() == 0 and type(fast(x.as_subclass(Loud))) is Loud
    with Cosines():
        assert fast(x).sum() == 4
    fuser.compile(lambda a, b: a.add_(1) + b.add_(1))(x[:3], x[1:])
    assert x.tolist() == [1, 2, 2, 1]


def test_explain_check_and_save_say_that_they_need_one_plan(tmp_path):
    model, x = IMPURE["late branch"](), torch.ones(3)
    fast = fuser.compile(model, (x,))
    for use in fuser.explain, fuser.check, lambda *_: fast.save(tmp_path / "model.fuser"):
        with pytest.raises(fuser.FuserError, match=r"steps: .* one plan"):
            use(model, (x,))


def test_after_a_hand_over_weights_stay_frozen_and_backward_raises():
    layer, x = nn.Linear(3, 3), torch.randn(3)
    model = Stateful(lambda m, x: m.layer(x) if x.sum() > -99 else x, layer=layer)
    fast = fuser.compile(model, (x,), freeze=True)
    expected = model(x)
    layer.bias.data += 1
    torch.testing.assert_close(fast(x), expected)
    fast.refresh()
    torch.testing.assert_close(result := fast(x), model(x))
    assert fast.plan in fast.plans
    with pytest.raises(fuser.FuserError, match="for inference"):
        result.sum().backward()


def test_a_scatter_into_overlapping_windows_is_left_to_pytorch():
    def function(x):
        return (x * 2).unfold(0, 3, 1).select_scatter(x[:3] + 9, 0, 1) + 1

    x = torch.arange(6.0)
    torch.testing.assert_close(fuser.compile(function)(x), function(x))
