import logging
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.backend import plans
from tests.backend.checking import CLOSE, check, compiled, ops_in_pytorch
from tests.frontends.aten.checking import assert_same
from tests.hazards import CASES

# The one left out is about a GPU's grid, and is slow in the interpreter.
HAZARDS = [
    pytest.param(name, marks=[pytest.mark.slow] if number % 4 else [])
    for number, name in enumerate(CASES)
    if name != "bmm_batch_70000"
]
LOOSE = {"rtol": 3e-2, "atol": 3e-2}


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4), nn.LayerNorm(4)).to(device)


@pytest.mark.slow
def test_it_is_found_with_no_import_of_fuser(nothing_runs):
    script = """
import sys, torch
fast = torch.compile(lambda x: x.sin() + 1, backend="fuser")
assert torch.allclose(fast(torch.ones(3)), torch.ones(3).sin() + 1)
print(sys.modules["fuser.backend"].plans()[0].launches)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_forward_pass_runs_on_fusers_kernels(mode, device, runs):
    model, x = mlp(device), torch.randn(5, 8, device=device)
    with mode():
        fast = check(model, lambda: (x,))
        runs.clear()
        working = {"addmm", "gelu", "layer_norm"}
        assert working <= ops_in_pytorch(lambda: model(x))
        assert not working & ops_in_pytorch(lambda: fast(x))
    assert runs == plans()[-1:]
    assert runs[0].to_dict()["fallbacks"] == []


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        check(model, lambda: (torch.randn(3, 4),))


def test_each_side_of_a_graph_break_is_compiled(device, runs):
    def branching(x):
        y = x.sin()
        return y.exp() if y.sum() > 0 else y.cos()

    fast = compiled(branching, options={"tune": "off"})
    for x in (torch.rand(6, device=device), -torch.rand(6, device=device)):
        torch.testing.assert_close(fast(x), branching(x), **CLOSE)
    assert len(runs) == 4 and len(set(runs)) == 3


@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_matches_eager(name, runs):
    (model, inputs), (eager, eager_inputs) = CASES[name](), CASES[name]()
    tolerance = 1e-2 if inputs[0].dtype == torch.float16 else 1e-3
    limits = {"rtol": tolerance, "atol": tolerance}
    assert_same(compiled(model, fullgraph=True)(*inputs), eager(*eager_inputs), **limits)
    assert_same(inputs, eager_inputs, **limits)
    assert [plan.to_dict()["fallbacks"] for plan in runs] == [[]]


def test_autocast_around_the_call(device):
    model, x = mlp(device), torch.randn(5, 8, device=device)
    fast = compiled(model)
    for enabled in (True, False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled), torch.no_grad():
            torch.testing.assert_close(fast(x), model(x), **(LOOSE if enabled else CLOSE))


def test_changes_of_mode_inside_a_graph_do_not_split_it(device, runs):
    def mixed(x, w):
        with torch.autocast(device.type, torch.bfloat16):
            low = x @ w
            with torch.autocast(device.type, enabled=False), torch.no_grad():
                high = x @ w
            return low, high, F.linear(high, w)

    with torch.no_grad():
        make = lambda: (torch.randn(4, 8, device=device), torch.rand(8, 8, device=device) / 4)  # noqa: E731
        check(mixed, make, calls=1, close=LOOSE, options={"tune": "off"})
    assert len(runs) == 1


def test_a_graph_may_leave_the_grad_mode_changed():
    def switching(x):
        y = x.sin()
        torch.set_grad_enabled(False)
        return y, x.cos()

    with torch.enable_grad():
        y, z = compiled(switching)(torch.randn(3, requires_grad=True))
        assert (y.requires_grad, z.requires_grad, torch.is_grad_enabled()) == (True, False, False)


def test_inference_mode_inside_a_graph(runs):
    def partly(x):
        with torch.inference_mode():
            y = x.sin()
        return y, x.cos()

    y, z = check(partly, lambda: (torch.randn(3, requires_grad=True),))(torch.randn(3))
    assert (y.is_inference(), z.is_inference(), torch.is_grad_enabled()) == (True, False, True)
    assert runs


@torch.library.custom_op("fuser_backend_tests::shift_", mutates_args=["x"])
def shift_(x: torch.Tensor) -> None:
    x.add_(1)


def custom_op(x):
    y = x.sin()
    shift_(y)
    return y.exp()


def reshaped_in_place(x):
    y = x.sin()
    row = y[0]
    y.t_()
    return y.exp(), row + 1


def asserting(x):
    y = x.sin()
    torch._assert_async((y < 2).all())
    return y.exp()


def random_ops(x):
    first, _, third = torch.rand_like(x.sin() + x), torch.randn(7), F.dropout(x.sin(), 0.5)
    return third.exp() + first


BETWEEN_PLANS = {
    "item": lambda x: (x * x.sin().sum().item()).exp(),
    "tolist": lambda x: (x.exp() * (x.sin() > 0).sum(0).tolist()[1], 3),
    "nonzero": lambda x: (x.sin() > 0).nonzero().exp(),
    "mask": lambda x: (y := x[x.sin() > 0]).exp() / y.shape[0],
    "unique": lambda x: x.sin().round().unique().exp(),
    "cond": lambda x: torch.cond(x.sin().sum() > 0, torch.tanh, torch.cos, (x,)).exp(),
    "vmap": lambda x: torch.vmap(torch.dot)(x.sin(), x).exp(),
    "grad": lambda x: torch.func.grad(lambda y: y.cos().sum())(x.sin()).exp(),
    "custom op": custom_op,
    "t_": reshaped_in_place,
    "assert": asserting,
    "as_strided": lambda x: x.sin().as_strided((2, 2), (1, 7), 3).exp(),
    "random": random_ops,
}


@pytest.mark.parametrize("name", BETWEEN_PLANS)
def test_what_no_plan_can_hold_runs_between_two(name, device, runs, caplog):
    with caplog.at_level(logging.INFO, "fuser"):
        make = lambda: (torch.randn(4, 5, device=device),)  # noqa: E731
        check(BETWEEN_PLANS[name], make, fullgraph=True, options={"tune": "off"})
    fused = {op for plan in runs for group in plan.to_dict()["groups"] for op in group["ops"]}
    assert fused >= {"aten.sin", "aten.exp"}
    assert "runs in PyTorch" in caplog.text


def test_a_shape_that_depends_on_values_may_change_from_call_to_call():
    fast = compiled(BETWEEN_PLANS["mask"], fullgraph=True)
    for count in (3, 1, 0, 5, 4):
        x = torch.where(torch.arange(6) < count, 1.0, -1.0)
        torch.testing.assert_close(fast(x), BETWEEN_PLANS["mask"](x), **CLOSE)


def replaced_row(x, step):
    y = x.sin()
    y[step] = 2
    y[:, step].add_(x[:, 0])
    return y


@pytest.mark.parametrize(
    "function",
    [lambda x, step: x.sin() * x[step, step], replaced_row, lambda x, step: x.sin().sum(step % 2)],
)
def test_a_scalar_on_the_cpu_may_be_an_index_or_an_axis(function, device):
    fast, x = compiled(function), torch.randn(4, 4, device=device)
    for step in torch.tensor([1, 2, -1]):
        torch.testing.assert_close(fast(x, step), function(x, step), **CLOSE)


def test_wrappers_that_change_no_value_do_not_split_a_graph(runs):
    def wrapped(x):
        y = checkpoint(lambda t: t.sin() * 2, x, use_reentrant=False)
        with sdpa_kernel(SDPBackend.MATH):
            y = F.scaled_dot_product_attention(y, y, y)
        return F.dropout(y, 0.5, training=False).exp()

    check(wrapped, lambda: (torch.randn(1, 2, 4, 8),), calls=1, fullgraph=True)
    assert len(runs) == 1


def test_numpy_code_is_compiled_too(runs):
    def spread(a):
        return np.sin(a).sum(0) * np.float32(2)

    a = np.arange(6.0).reshape(2, 3)
    np.testing.assert_allclose(compiled(spread)(a), spread(a))
    assert runs


def test_a_global_hook_runs_once_for_each_module():
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, y: y * 2):
        model, x = mlp(), torch.randn(3, 8)
        torch.testing.assert_close(compiled(lambda x: model(x))(x), model(x), **CLOSE)


def test_eight_threads_get_their_own_answers():
    model, xs = mlp().requires_grad_(False), torch.randn(16, 3, 8).unbind()
    fast = compiled(model)
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(fast, xs)), list(map(model, xs)), **CLOSE)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_torchs_modes_are_taken(mode):
    check(torch.sin, lambda: (torch.randn(3),), mode=mode)


def test_options_reach_the_plan(runs):
    with torch.no_grad():
        check(mlp(), lambda: (torch.randn(32, 8),), close=LOOSE, options={"precision": "fp16"})
    assert runs[0].schedule.precision.fp16


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ({"mode": "fastest"}, "no mode 'fastest'.*\n.*'max-autotune'"),
        ({"options": {"epilogue_fusion": True}}, "no option 'epilogue_fusion'.*\n.*'tune'"),
        ({"options": {"precision": "fp8"}}, "needs frozen weights"),
        ({"options": {"tune": "hard"}}, "tune='hard' is not supported"),
    ],
)
def test_a_wrong_option_is_named(given, told, nothing_runs):
    with pytest.raises(fuser.FuserError, match=told):
        compiled(lambda x: x + 1, **given)(torch.ones(2))


@pytest.mark.slow
def test_the_example_runs():
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/torch_compile.py"), run_name="__main__"
    )


def test_an_error_names_the_module():
    model = nn.Sequential(nn.Identity(), nn.Embedding(4, 2))
    with pytest.raises(fuser.FuserError, match="out of range") as raised:
        compiled(model)(torch.tensor([7]))
    assert raised.value.place == "1"
