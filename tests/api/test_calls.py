import copy
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import fuser
from fuser.runtime.executable import Executable
from fuser.specialise import cache, table
from perf.workloads import tf32
from tests.api.models import Adapted, Counter, assert_agrees, network


def test_a_later_call_never_overwrites_a_result(device):
    weight = torch.randn(4, device=device)

    def function(x):
        return x + 1, (x * 2)[1:], x[:2], weight[1:]

    fast, x = fuser.compile(function), torch.randn(4, device=device)
    first = fast(x)
    kept = [result.clone() for result in first]
    for result in fast(-x):
        result.zero_()
    torch.testing.assert_close(first, kept, rtol=0, atol=0)


def test_inputs_and_buffers_change_once_a_call_and_never_in_compiling(device):
    model = Counter().to(device)

    def function(x):
        return model(x.mul_(2))

    x = torch.ones(4, device=device)
    fast = fuser.compile(function, (x,), tune="full")
    assert (x[0], model.total[0]) == (1, 0)
    assert (fast(x)[0], x[0], model.total[0]) == (4, 2, 2)
    assert (fast(x)[0], x[0], model.total[0]) == (12, 4, 6)


LAYOUTS = {
    "dense": lambda: torch.arange(24.0).view(4, 6),
    "transposed": lambda: torch.arange(24.0).view(6, 4).t(),
    "offset": lambda: torch.arange(25.0)[1:].view(4, 6),
    "stepped": lambda: torch.arange(48.0).view(4, 12)[:, ::2],
    "cropped": lambda: torch.arange(32.0).view(4, 8)[:, :6],
}


@pytest.mark.parametrize(
    "function",
    [lambda x: x.reshape(-1).add_(1) * 2, lambda x: x.contiguous().mul_(3) + x],
    ids=["reshape", "contiguous"],
)
def test_an_input_changes_only_where_its_strides_make_eager_change_it(function):
    fast = fuser.compile(function)
    for name, make in LAYOUTS.items():
        ours, eager = make(), make()
        assert torch.equal(fast(ours), function(eager)), name
        assert torch.equal(ours, eager), name


def test_results_have_the_strides_that_eager_gives_them():
    fast = fuser.compile(torch.sin)
    for make in LAYOUTS.values():
        assert assert_agrees(fast, torch.sin, make()).stride() == make().sin().stride()


def test_each_shape_type_and_python_argument_gets_a_plan_and_keeps_it(captures):
    def function(x, gain=1, *, part=slice(None)):
        return 1 / (x[part] * (gain if np.isscalar(gain) else float(gain[0])))

    x, array = torch.arange(1, 5), np.ones(1)
    calls = [
        *(((other,), {}) for other in (x, x[:3], x.half())),
        *(((x, gain), {}) for gain in (2, 2.0, True, 0.0, -0.0, np.float32(3), array, [4])),
        ((x,), {"part": slice(1, 3)}),
    ]
    fast = fuser.compile(function)
    for args, kwargs in calls + copy.deepcopy(calls):
        assert_agrees(fast, function, *args, **kwargs)
    assert len(captures) == len(calls)
    array[0] = 9
    assert_agrees(fast, function, x, array)


@contextmanager
def scaled(model):
    model[0].scale = 2.0
    yield
    model[0].scale = 0.5


@contextmanager
def training(model):
    model.train()
    yield
    model.eval()


def doubled(module, arguments, result):
    return result * 2


STATES = {
    "attribute": scaled,
    "train": training,
    "autocast": lambda model: torch.autocast("cpu"),
}


@pytest.mark.parametrize("state", STATES)
def test_a_state_seen_before_compiles_nothing(state, captures):
    model, x = network(), torch.randn(5, 8)
    fast = fuser.compile(model)
    for _ in range(3):
        outside = assert_agrees(fast, model, x)
        with STATES[state](model), torch.no_grad():
            inside = fast(x)
            torch.testing.assert_close(inside, model(x), rtol=0.03, atol=0.03)
        assert not torch.equal(inside.float(), outside)
    assert len(captures) == 2


def test_a_hook_seen_before_compiles_nothing(captures):
    model, x = network(), torch.randn(5, 8)
    fast = fuser.compile(model)
    for _ in range(3):
        assert_agrees(fast, model, x)
        with model[0].register_forward_hook(doubled):
            assert_agrees(fast, model, x)
    assert len(captures) == 2


def test_a_global_hook_is_noticed():
    model, x = nn.Linear(3, 3), torch.randn(3)
    fast = fuser.compile(model, (x,))
    with nn.modules.module.register_module_forward_hook(doubled), torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
        torch.testing.assert_close(fast.forward(x), model.forward(x))


def test_grad_and_inference_modes_share_a_plan(captures):
    model, x = network(), torch.randn(5, 8)
    fast = fuser.compile(model)
    for mode in (torch.inference_mode, torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(fast(x + 1), model(x + 1))
    assert len(captures) == 1


def test_the_tf32_switches_each_get_a_plan(captures):
    fast, x = fuser.compile(torch.mm), torch.randn(4, 4)
    for allowed in (False, True, False, True):
        with tf32(allowed):
            fast(x, x)
    assert len(captures) == 2


def test_the_plan_is_that_of_the_latest_call():
    fast = fuser.compile(torch.neg)
    for size in (3, 5, 3):
        fast(torch.ones(size))
        assert fast.plan.to_dict()["groups"][0]["results"] == [f"float32[{size}]"]


def test_old_plans_do_not_pile_up(captures, monkeypatch):
    def executables():
        gc.collect()
        return sum(type(each) is Executable for each in gc.get_objects())

    monkeypatch.setattr(table, "MOST_COMPILED", 4)
    monkeypatch.setattr(cache, "MOST_BOUND", 2)
    fast, before = fuser.compile(torch.neg, dynamic=False), executables()
    for size in (1, 2, 1, 3, 1, 4, 1, 5, 1, 6):
        assert_agrees(fast, torch.neg, torch.ones(size))
    assert (executables() - before, len(captures)) == (2, 6)
    assert_agrees(fast, torch.neg, torch.ones(4))
    assert len(captures) == 6
    assert_agrees(fast, torch.neg, torch.ones(2))
    assert len(captures) == 7


def test_threads_get_their_own_results_while_others_compile(captures, device):
    model = network().to(device)
    inputs = [torch.randn(2 + n % 3, 8, device=device) for n in range(24)]
    expected, fast = list(map(model, inputs)), fuser.compile(model, tune="off")
    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(list(threads.map(fast, inputs)), expected)
    assert len(captures) == 2


def test_threads_lose_none_of_each_others_changes(device):
    model = Counter().to(device)
    fast = fuser.compile(model)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(fast, torch.ones(60, 4, device=device)))
    finally:
        sys.setswitchinterval(interval)
    assert model.total.tolist() == [60] * 4


@pytest.mark.parametrize("learnable", ["weights", "input"])
def test_backward_raises_and_leaves_no_gradient(learnable):
    model, x = network().requires_grad_(False), torch.randn(5, 8)
    fast = fuser.compile(model, (x,))
    (model if learnable == "weights" else x).requires_grad_()
    with pytest.raises(fuser.FuserError, match="for inference"):
        fast(x).sum().backward()
    assert all(tensor.grad is None for tensor in (x, *model.parameters()))


def test_no_one_weight_can_be_given_a_partial_gradient():
    model, x = network(), torch.randn(5, 8)
    fast = fuser.compile(model)
    for weight in model.parameters():
        with pytest.raises(fuser.FuserError, match="for inference"):
            (fast(x).sum() + weight.square().sum()).backward(inputs=[weight])


def test_backward_through_a_changed_argument_raises():
    x = torch.randn(4, requires_grad=True)
    y = x * 2
    fuser.compile(lambda y: y.mul_(3))(y)
    with pytest.raises(fuser.FuserError, match="for inference"):
        y.sum().backward()


def test_a_detached_result_can_train_what_follows():
    model, head = network(), nn.Linear(3, 1)
    head(fuser.compile(model)(torch.randn(5, 8)).detach()).sum().backward()
    assert head.weight.grad is not None


def test_a_compiled_module_can_be_part_of_another(captures):
    inner, x = Adapted(), torch.randn(2, 8)
    outer = nn.Sequential(fuser.compile(inner), nn.Tanh())
    fast = fuser.compile(outer)
    assert_agrees(fast, outer, x)
    assert_agrees(fast, outer, x)
    assert len(captures) == 2
    inner.scale = 3.0
    assert_agrees(fast, outer, x)


OTHER_TRITON_CODE = """
import torch, triton, triton.language as tl, fuser
from triton.backends.compiler import GPUTarget

@triton.jit
def total(x_ptr):
    tl.store(x_ptr, tl.sum(tl.load(x_ptr + tl.arange(0, 16)), 0))

fast = fuser.compile(lambda x: x.softmax(-1) @ x)
for size in (4, 5):
    fast(torch.randn(size, size))
source = triton.compiler.ASTSource(total, {"x_ptr": "*fp32"})
print(len(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]))
"""


def test_other_triton_code_still_compiles_and_the_notice_is_given_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    (script := tmp_path / "script.py").write_text(OTHER_TRITON_CODE)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert int(done.stdout) > 0
    assert done.stderr.count("for checking, not speed") == 1
