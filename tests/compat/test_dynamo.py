"""Each private name of Dynamo. `tests/backend/test_handover_guards.py` tests each patch."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fuser.compat import dynamo


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def inspected(function, inspect, *args, **options):
    """What `inspect` finds in the function's graph, while Dynamo is compiling it."""
    found = []

    def backend(module, _):
        found.append(inspect(module.graph))
        return module.forward

    torch.compile(function, backend=backend, fullgraph=True, **options)(*args)
    return found[0]


def test_weights_are_static_and_arguments_are_not():
    def static(graph):
        return sorted(bool(dynamo.is_static(node)) for node in graph.find_nodes(op="placeholder"))

    assert inspected(nn.BatchNorm1d(2).eval(), static, torch.ones(3, 2)) == [False, *[True] * 4]


def test_the_fake_mode_has_the_frames_symbols():
    def shares_symbols(graph):
        with dynamo.fake_mode() as mode:
            return mode.shape_env is next(iter(graph.nodes)).meta["example_value"].node.shape_env

    assert inspected(lambda x: x + 1, shares_symbols, torch.ones(3), dynamic=True)


def test_modes_regions_and_data_are_recognised():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            y = x.data + 1
        return checkpoint(torch.sin, x + y, use_reentrant=False)

    def targets(graph):
        for node in graph.nodes:
            dynamo.use_plain_functions(node)
        return [node.target for node in graph.nodes]

    found = inspected(function, targets, torch.ones(2, requires_grad=True))
    assert {*dynamo.MODE_CHANGES, getattr} <= set(found)
    assert not any(isinstance(target, dynamo.HigherOrderOperator) for target in found)


def test_transforms_are_noticed():
    seen = [dynamo.is_transforming()]
    with forward_ad.dual_level():
        seen.append(dynamo.is_transforming())
    torch.vmap(lambda x: seen.append(dynamo.is_transforming()) or x)(torch.ones(2))
    assert seen == [False, True, True]


def test_autograd_nodes_are_numbered_in_order():
    first = dynamo.next_autograd_node()
    y = torch.ones(2, requires_grad=True) * 2
    assert first <= dynamo.number_of(y.grad_fn) < dynamo.next_autograd_node()


def test_a_strict_compile_adds_guards_and_asks_before_each_frame():
    graphs, answers = [], iter([True, True, False])

    def function(x):
        return x * float(os.getenv("GAIN", "2"))

    def admits(code, _):
        return code is function.__code__ and next(answers)

    fast = dynamo.compile_strictly(function, lambda m, _: graphs.append(m) or m.forward, admits)
    results = [fast(torch.ones(())).item()]
    for gain in "34":
        with mock.patch.dict(os.environ, GAIN=gain):
            results.append(fast(torch.ones(())).item())
    assert results == [2, 3, 4] and len(graphs) == 2
