"""Runs a model through `torch.compile` and in eager, and compares all that a caller could see."""

import copy
import functools

import torch
from torch import nn
from torch.profiler import profile
from torch.utils import _pytree as pytree

from fuser.backend.handover import HandOver
from fuser.specialise.options import Options
from fuser.specialise.snapshot import Snapshot
from tests.frontends.aten.checking import assert_same

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def compiled(model, **options):
    return torch.compile(model, backend="fuser", **options)


def tensors_of(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def ops_in_pytorch(call):
    """The names of the ATen ops that a call runs."""
    with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiled:
        call()
    return {event.name.removeprefix("aten::") for event in profiled.events()}


def observed(model, run, make, backward):
    """The result, the inputs and buffers afterwards, the gradients, and the next random number."""
    torch.manual_seed(1)
    inputs = make()
    result = run(*inputs)
    state = dict(model.named_buffers()) if isinstance(model, nn.Module) else {}
    tensors = tensors_of((result, inputs, state))
    seen = {
        "result": result,
        "inputs": inputs,
        "buffers": state,
        "requires_grad": [tensor.requires_grad for tensor in tensors],
        "aliases": [[torch._C._is_alias_of(a, b) for a in tensors] for b in tensors],
    }
    if backward:
        learning = [t for t in tensors if t.requires_grad]
        sum((t * torch.rand(t.shape).to(t.device)).sum() for t in learning).backward()
        leaves = [t for t in tensors_of(inputs) if t.is_leaf]
        leaves += model.parameters() if isinstance(model, nn.Module) else ()
        seen["gradients"] = [leaf.grad for leaf in leaves]
        assert any(gradient is not None for gradient in seen["gradients"])
    return seen | {"random": torch.rand(1)}


def check(model, make, *, backward=False, calls=2, close=CLOSE, **options):
    """`make` gives a call's arguments. Returns the compiled model."""
    twin = copy.deepcopy(model)
    fast = compiled(twin, **options)
    for _ in range(calls):
        expected = observed(model, model, make, backward)
        actual = observed(twin, fast, make, backward)
        torch.testing.assert_close(actual, expected, equal_nan=True, **close)
        assert_same(actual["result"], expected["result"], **close)
    return fast


def handed_over(model, *, freeze=False):
    """The model as `fuser.compile` runs it when a call is not one plan."""
    snapshot = Snapshot(model)
    hand_over = HandOver(model, Options("off", freeze, None), snapshot)

    def call(*args, **kwargs):
        return hand_over(args, kwargs)

    if not isinstance(model, nn.Module):
        functools.update_wrapper(call, model)  # `generate` reads the signature
    call.refresh = lambda: snapshot.clear() or hand_over.refresh()
    return call


class Holder(nn.Module):
    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.body(self, *args)
