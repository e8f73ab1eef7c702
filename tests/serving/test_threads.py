import copy
import functools
import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuser
from fuser.guards.inventory import Wrapper
from tests.api.models import Adapted, Counter, assert_agrees, network

THREADS = 8
# A thread that has not finished by then is waiting for something that it should not need.
PATIENCE = 60


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def at_once(work):
    start = threading.Barrier(THREADS)

    def started(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(started, range(THREADS)))


@pytest.mark.parametrize("shapes", [1, 4])
def test_first_calls_race_each_other_and_the_eager_model(shapes, captures, device):
    model = network().to(device)
    fast = fuser.compile(model, tune="off", dynamic=False)

    def work(number):
        for x in torch.randn(3, 2 + number % shapes, 8, device=device):
            assert_agrees(fast, model, x)

    at_once(work)
    assert len(captures) == shapes


def test_sizes_that_are_new_to_every_thread(device):
    model = network().to(device)
    fast = fuser.compile(model, tune="off")
    at_once(lambda number: assert_agrees(fast, model, torch.randn(2 + number, 8, device=device)))


def test_two_compiled_modules_share_a_layer_while_a_third_is_explained(device):
    shared = Adapted().to(device)
    models = [nn.Sequential(shared, shared, last) for last in (nn.Tanh(), nn.Hardswish())]
    compiled = [fuser.compile(model, tune="off") for model in models]

    def work(number):
        x = torch.randn(3, 8, device=device)
        if number == 0:
            assert fuser.explain(shared, (x,)).launches
        assert_agrees(compiled[number % 2], models[number % 2], x)

    at_once(work)


def test_each_thread_has_its_own_modes(device):
    model = Adapted().to(device)
    fast = fuser.compile(model, tune="off")
    modes = torch.enable_grad, torch.no_grad, torch.inference_mode

    def work(number):
        with modes[number % 3](), torch.autocast(device.type, torch.float16, number % 2 == 1):
            for x in torch.randn(4, 3, 8, device=device):
                actual, expected = fast(x), model(x)
                assert actual.requires_grad == expected.requires_grad
                torch.testing.assert_close(actual, expected, rtol=4e-3, atol=4e-3)

    at_once(work)


def test_each_call_sees_a_buffer_as_the_call_before_left_it(device):
    model = Counter().to(device)
    compiled = [fuser.compile(model, tune="off") for _ in range(2)]
    one = torch.ones(4, device=device)
    results = at_once(lambda n: [compiled[n % 2](one[: 1 if n % 3 else 4]) for _ in range(4)])
    totals = sorted(int(result[0]) // 2 for each in results for result in each)
    assert totals == list(range(1, 4 * THREADS + 1))


def test_while_a_model_changes_each_call_is_of_one_of_its_states(device):
    model, x = Adapted().to(device).requires_grad_(False), torch.randn(3, 8, device=device)
    fast, twin = fuser.compile(model, (x,), tune="off"), copy.deepcopy(model)
    edits = [
        ("scale", 2.0),
        ("up", nn.Linear(2, 8).to(device)),
        ("base", nn.Linear(8, 8, bias=False).to(device)),
        ("scale", -1.0),
    ]
    states, made = [twin(x)], [0]
    for edit in edits:
        setattr(twin, *edit)
        states.append(twin(x))

    def call():
        earliest, result = made[0], fast(x)
        possible = states[earliest : made[0] + 2]
        assert any(torch.allclose(result, state, atol=1e-4) for state in possible)

    def work(number):
        for edit in edits:
            if number == 0:
                setattr(model, *edit)
                made[0] += 1
            call()

    at_once(work)
    call()


def test_an_index_out_of_range_is_the_error_of_the_call_that_gave_it():
    fast, table = fuser.compile(F.embedding, dynamic=False), torch.randn(10, 4)

    def work(number):
        ids = torch.tensor([1, 10] if number % 2 else [1, 2, 3])
        for _ in range(20):
            if number % 2:
                with pytest.raises(fuser.FuserError, match="out of range"):
                    fast(ids, table)
            else:
                assert torch.equal(fast(ids, table), table[ids])

    at_once(work)


class Interruption(Wrapper):
    """Once it is armed, the next trace of `model` ends only when another thread has done a job."""

    def __init__(self, model):
        self.job, self._other = None, ThreadPoolExecutor(1)
        self._other.submit(int).result()
        model.register_forward_hook(self)

    def _wrapped(self):
        """The guards see nothing of it."""

    def __call__(self, *_):
        job, self.job = self.job, None
        if job:
            observer = sys.gettrace()
            sys.settrace(None)
            self.result = self._other.submit(job).result(PATIENCE)
            sys.settrace(observer)


def test_a_trace_holds_up_neither_the_plans_that_exist_nor_the_model(device):
    model, x = network().to(device), torch.randn(5, 8, device=device)
    interruption = Interruption(model)
    fast = fuser.compile(model, (x,), tune="off")
    interruption.job = lambda: assert_agrees(fast, model, x)
    assert_agrees(fast, model, x[:2])
    assert len(interruption.result) == len(x)


EDITS = {
    "in place": lambda model: model[3].bias.data.add_(1),
    "parameter": lambda model: setattr(model[3], "bias", nn.Parameter(model[3].bias + 1)),
    "attribute": lambda model: setattr(model[0], "scale", 3.0),
    "submodule": lambda model: model.__setitem__(2, nn.Tanh()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_made_during_a_trace_is_neither_lost_nor_missed(edit):
    model, x = network(), torch.randn(5, 8)
    expected = copy.deepcopy(model)
    EDITS[edit](expected)
    Interruption(model).job = functools.partial(EDITS[edit], model)
    fast = fuser.compile(model, (x,))
    assert_agrees(model, expected, x)
    assert_agrees(fast, expected, x)
    model[3].bias = expected[3].bias = nn.Parameter(torch.randn(3))
    assert_agrees(fast, expected, x)


def test_a_change_made_and_undone_during_a_trace_is_not_kept():
    model, x = Adapted(), torch.randn(5, 8)
    Interruption(model.up).job = lambda: setattr(model, "scale", 0.0)
    Interruption(model).job = lambda: setattr(model, "scale", 0.5)
    assert_agrees(fuser.compile(model, (x,)), model, x)


def test_a_trace_leaves_other_threads_their_random_numbers_and_their_voices(caplog, capsys):
    def job():
        logging.getLogger("server").warning("logged")
        print("printed", file=sys.stderr)
        warnings.warn("warned", stacklevel=1)
        return torch.rand(3), torch.backends.cudnn.fp32_precision

    model, x = Adapted(), torch.randn(5, 8)
    interruption, state = Interruption(model), torch.get_rng_state()
    interruption.job = job
    with pytest.warns(match="warned"), torch.backends.cudnn.flags(True, fp32_precision="tf32"):
        fuser.compile(model, (x,))
    drawn, precision = interruption.result
    following = torch.rand(3)
    torch.set_rng_state(state)
    torch.testing.assert_close((drawn, following), (torch.rand(3), torch.rand(3)))
    assert precision == "tf32" and "logged" in caplog.text and "printed" in capsys.readouterr().err


def test_a_model_that_never_settles_is_followed_while_other_threads_run():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.counts = {"calls": 0}

        def forward(self, x):
            self.counts["calls"] += 1
            return x * self.counts["calls"]

    fast = fuser.compile(Counting())
    with ThreadPoolExecutor(1) as thread:
        assert [each.item() for each in thread.map(fast, torch.ones(3, 1))] == [1, 2, 3]
