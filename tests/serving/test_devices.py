"""Streams and GPUs. Those of one plan on one GPU are in tests/gpu/test_replay.py."""

import copy

import pytest
import torch

import fuser
from perf.accuracy import relative_error
from tests.api.models import Adapted, Counter
from tests.gpu.test_replay import DELAY_CYCLES
from tests.serving.test_threads import THREADS, at_once

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    return [torch.device("cuda", index) for index in range(2)]


@pytest.fixture
def model():
    return Adapted().requires_grad_(False)


def assert_right(result, model, x):
    assert result.device == x.device and relative_error(result, model(x)) < 1e-5


def test_plans_that_share_an_arena_run_on_streams_of_their_own(model):
    fast = fuser.compile(model.cuda(), tune="off")
    inputs = [torch.randn(4**size, 8, device="cuda") for size in range(THREADS)]
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(DELAY_CYCLES)
            return [fast(inputs[number]) for _ in range(3)]

    results = at_once(work)
    torch.cuda.synchronize()
    for each, x in zip(results, inputs, strict=True):
        for result in each:
            assert_right(result, model, x)


def test_a_buffer_is_changed_in_the_order_of_the_calls_whatever_their_streams():
    fast, one = fuser.compile(Counter().cuda(), tune="off"), torch.ones(4, device="cuda")
    fast(one)
    torch.cuda.synchronize()
    results = []
    for delay in DELAY_CYCLES, 0, DELAY_CYCLES, 0:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            results.append(fast(one))
    torch.cuda.synchronize()
    assert [result[0].item() for result in results] == [4, 6, 8, 10]


@pytest.mark.parametrize("tune", ["off", "quick"])
def test_modules_on_two_gpus_take_turns_whichever_is_current(model, gpus, tune):
    models = [copy.deepcopy(model).to(gpu) for gpu in gpus]
    compiled = [fuser.compile(each, tune=tune) for each in models]
    for current in (*gpus, *gpus):
        with torch.cuda.device(current):
            for fast, each, gpu in zip(compiled, models, gpus, strict=True):
                x = torch.randn(40, 8, device=gpu)
                assert_right(fast(x), each, x)
                assert torch.cuda.current_device() == current.index


def test_threads_call_modules_on_two_gpus_at_once(model, gpus):
    models = [copy.deepcopy(model).to(gpu) for gpu in gpus]
    compiled = [fuser.compile(each, tune="off") for each in models]

    def work(number):
        for x in torch.randn(10, 2 + number, 8, device=gpus[number % 2]):
            assert_right(compiled[number % 2](x), models[number % 2], x)

    at_once(work)


def test_one_compiled_module_follows_its_model_to_another_gpu(model, gpus):
    fast = fuser.compile(model, tune="off")
    for gpu in (*gpus, *gpus):
        model.to(gpu)
        for x in torch.randn(2, 5, 8, device=gpu):
            assert_right(fast(x), model, x)


def test_a_call_follows_the_current_stream_of_its_own_gpu(model, gpus):
    x, late = torch.randn(2, 5, 8, device=gpus[1])
    fast = fuser.compile(model.to(gpus[1]), (x,), tune="off")
    fast(x)
    torch.cuda.synchronize(gpus[1])
    with torch.cuda.stream(torch.cuda.Stream(gpus[1])):
        torch.cuda._sleep(DELAY_CYCLES)
        late.copy_(x)
        with torch.cuda.device(gpus[0]):
            result = fast(late)
    torch.cuda.synchronize(gpus[1])
    assert_right(result, model, x)
