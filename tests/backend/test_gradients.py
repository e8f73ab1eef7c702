import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import graph_break
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.backend.checking import CLOSE, check, compiled


def learning(*shape, device="cpu"):
    return lambda: (torch.randn(*shape, device=device, requires_grad=True),)


def test_a_model_in_training_gets_eagers_gradients_and_statistics(device, runs):
    layers = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.5)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 3), nn.Dropout(0.2)).to(device)
    check(model, learning(3, 2, 3, 3, device=device), backward=True, options={"tune": "off"})
    assert len(runs) == 2 * 2


def test_steps_of_an_optimiser_follow_eagers():
    models = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    x = torch.randn(5, 4)
    for model, run in zip(models, (models[0], compiled(models[1])), strict=True):
        optimiser = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            optimiser.zero_grad()
            run(run(x)).square().mean().backward()
            optimiser.step()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), **CLOSE)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0].abs() < 1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def changed_after_a_break(x):
    y = x * 2
    z = y + 1
    graph_break()
    y.mul_(3).relu_()
    return z * y


def changed_after_it_was_read(x):
    y = x * 2
    graph_break()
    z = y + 1
    graph_break()
    y += z.exp()
    return y


def written_into_a_constant(x):
    cache = torch.zeros(5, 4)
    graph_break()
    cache[1:4] = x.sin()
    graph_break()
    return cache.exp()


def history_through_shared_memory(x):
    cache = torch.zeros(5, 4)
    part, whole, cut = cache[1:4], cache.t(), cache.detach()
    graph_break()
    part.copy_(x.sin() + whole.sum() + cut.sum())
    return whole.exp() * cut.t(), F.dropout(whole.cos()).exp() * whole


def partly_without_grad(x):
    y = x * 2
    with torch.no_grad():
        scale = x.exp()
        y.clamp_(min=0)
    return y * scale + x.detach(), scale, x.argmax()


def through_data(x):
    y = x * 2
    z = y.sin()
    y.data.mul_(3)
    return z + y


def hooked(x):
    y = x.sin()
    y.register_hook(lambda gradient: gradient * 3)
    return y.exp()


def autocast_inside(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ x.T).float()


GRADIENTS = {
    "function": lambda x: StraightThrough.apply(x * 2) * x,
    "view function": lambda x: Reversed.apply(x.sin()).exp(),
    "checkpoint": lambda x: checkpoint(lambda y: F.dropout(y.sin()), x, use_reentrant=False).exp(),
    "data": through_data,
    "mask": lambda x: x.sin()[x > 0].exp(),
    "fallback": lambda x: x.sin().sort().values.exp(),
    "results that feed results": lambda x: (y := x.sin(), y.t(), y.exp(), x),
    "changed after a break": changed_after_a_break,
    "changed after it was read": changed_after_it_was_read,
    "written into a constant": written_into_a_constant,
    "shared memory": history_through_shared_memory,
    "partly without grad": partly_without_grad,
    "hook": hooked,
    "autocast": autocast_inside,
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_match_eagers(name, runs):
    close = {"rtol": 2e-2, "atol": 2e-2} if name == "autocast" else CLOSE
    check(GRADIENTS[name], learning(3, 4), backward=True, close=close)
    assert runs


def test_backward_repeats_the_forward_passs_autocast():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    gradients = []
    for run in (model, compiled(model)):
        with torch.autocast("cpu", torch.bfloat16):
            y = run(x)
        gradients.append(torch.autograd.grad(y.sum(), model.weight))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_grad_may_be_enabled_only_inside_the_graph():
    def inside(x):
        with torch.enable_grad():
            return x.sin()

    (x,) = learning(3)()
    with torch.no_grad():
        y = compiled(inside)(x)
    torch.testing.assert_close(torch.autograd.grad(y, x, torch.ones(3))[0], x.cos())


def test_hooks_run_once_and_see_whole_gradients():
    def features(x):
        hidden = x.sin()
        return hidden, hidden.exp()

    def gradients(run, x):
        seen = []
        hidden, y = run(x)
        x.register_hook(seen.append)
        hidden.register_hook(seen.append)
        (hidden.sum() + y.sum()).backward()
        return seen

    x = torch.randn(4)
    actual = gradients(compiled(features), x.clone().requires_grad_())
    torch.testing.assert_close(actual, gradients(features, x.clone().requires_grad_()), **CLOSE)


def test_gradients_of_gradients():
    def cubed(x, w):
        return (x @ w).pow(3)

    inputs = [torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradgradcheck(compiled(cubed), inputs, fast_mode=True)


def test_a_weight_that_has_changed_since_the_forward_pass_is_an_error():
    model = nn.Linear(3, 3)
    y = compiled(model)(*learning(2, 3)())
    with torch.no_grad():
        model.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_compiled_model_inside_a_checkpoint():
    model, (x,) = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), learning(2, 4)()
    actual = torch.autograd.grad(checkpoint(compiled(model), x, use_reentrant=False).sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(model(x).sum(), x), **CLOSE)


def test_forward_mode_keeps_its_tangents():
    fast, x = compiled(lambda x: x.sin()), torch.randn(3)
    fast(x)
    with forward_ad.dual_level():
        y = fast(forward_ad.make_dual(x, torch.ones(3)))
        torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, x.cos())


def test_a_change_to_a_buffer_is_seen_by_autograd_elsewhere():
    model, (x,) = nn.BatchNorm1d(3), learning(2, 3)()
    y = x * model.running_mean
    with torch.no_grad():
        compiled(model)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
