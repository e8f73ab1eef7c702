"""Runs a model through capture and the reference evaluator, and compares it with eager PyTorch."""

import torch
from torch.utils import _pytree as pytree

from fuser.frontends.aten import capture
from fuser.guards.structure import Flattened
from fuser.ir.nodes import Opaque
from fuser.ir.reference import evaluate
from fuser.ir.verify import verify


def fallbacks(captured):
    calls = {node.call: None for node in captured.graph if isinstance(node, Opaque)}
    return [(call.name, call.reason) for call in calls]


@torch.no_grad()
def run(captured, *args, **kwargs):
    """What a runtime does with a capture, in-place changes included."""
    verify(captured.graph)
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    outputs = [x.clone() for x in evaluate(captured.graph, tensors, captured.weights)]
    count = len(captured.result_strides)
    for target, value in zip(captured.writes, outputs[count:], strict=True):
        (tensors if isinstance(target, int) else captured.weights)[target].copy_(value)
    return captured.rebuild(outputs[:count], tensors)


def assert_same(actual, expected, **tolerances):
    assert type(actual) is type(expected)
    actual, expected = list(Flattened(actual)), list(Flattened(expected))
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


@torch.no_grad()
def check(model, *args, tolerance=1e-4, **kwargs):
    """For a model that changes nothing in place. Returns the capture."""
    captured = capture(model, args, kwargs)
    assert fallbacks(captured) == []
    expected = model(*args, **kwargs)
    assert_same(run(captured, *args, **kwargs), expected, rtol=tolerance, atol=tolerance)
    return captured
