"""Each rewrite leaves the structure that it should, and the values that there were."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.nodes import Attention, Constant, Contract, Fill, Gather, Map, Reduce, View
from fuser.ir.reference import evaluate
from fuser.ir.verify import verify
from fuser.passes import optimise
from fuser.passes.freeze import freeze_weights
from fuser.passes.layout import Layout
from fuser.passes.precision import Precision


def optimised(build, *shapes, dtype=torch.float32):
    inputs = [ops.argument("x", shape, dtype) for shape in shapes]
    before = Graph(inputs, [build(*inputs)])
    after = optimise(before, Precision())
    verify(after)
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    results = (evaluate(graph, tensors, float64=True) for graph in (after, before))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6, equal_nan=True)
    return after


def nodes(graph, kind):
    return [node for node in graph if isinstance(node, kind)]


def test_constants_fold_and_identities_go():
    def build(x):
        ones = ops.cast(ops.apply("ge", ops.iota((4, 6), 1), 0), x.dtype)
        return ops.maximum(ops.mul(x, ops.apply("sqrt", ones)), -math.inf)

    graph = optimised(build, (4, 6))
    assert graph.outputs == graph.inputs


def test_a_table_keeps_only_the_axes_along_which_it_varies():
    graph = optimised(
        lambda x: ops.add(x, ops.apply("sin", ops.cast(ops.iota(x.shape, 1), x.dtype))), (4, 6)
    )
    assert [node.shape for node in nodes(graph, Constant)] == [(1, 6)]


@pytest.mark.parametrize(
    ("table", "gathers"),
    [([0, 0, 1, 1, 2, 2], 0), ([0, 3, 1, 4, 2, 5], 0), ([5, 3, 1], 0), ([0, 1, 3, 2], 1)],
)
def test_a_gather_through_a_regular_table_is_a_view(table, gathers):
    graph = optimised(lambda x: ops.take(x, 1, ops.constant(torch.tensor(table))), (2, 6))
    assert (len(nodes(graph, Gather)), len(nodes(graph, View)) > 0) == (gathers, True)


def test_common_subexpressions_merge_but_not_the_two_zeros():
    def build(x):
        twice = ops.add(ops.apply("exp", x), ops.apply("exp", x))
        return ops.concat([twice, ops.div(x, 0.0), ops.div(x, -0.0)], 0)

    graph = optimised(build, (3,))
    assert sorted(node.op for node in nodes(graph, Map)) == ["add", "div", "div", "exp"]
    assert len(nodes(graph, Fill)) == 2


def mean(x, axis=-1):
    return ops.div(ops.reduce("sum", x, [axis], keepdim=True), x.shape[axis])


def square(x):
    return ops.mul(x, x)


@pytest.mark.parametrize(
    ("build", "is_variance"),
    [
        (lambda x: mean(square(ops.sub(x, mean(x)))), True),
        (lambda x: ops.reduce("sum", ops.apply("pow", ops.sub(x, mean(x)), 2), [1]), True),
        (lambda x: ops.sub(mean(square(x)), square(mean(x))), True),
        (lambda x: mean(square(ops.sub(x, mean(x, 0)))), False),
        (lambda x: mean(square(ops.sub(x, ops.transpose(mean(x))))), False),
        (lambda x: mean(square(ops.sub(x, mean(ops.relu(x))))), False),
        (lambda x: ops.sub(mean(square(x)), square(mean(ops.transpose(x)))), False),
    ],
)
def test_a_variance_is_known_by_its_meaning(build, is_variance):
    found = {node.op for node in nodes(optimised(build, (5, 5)), Reduce)}
    assert ("var" in found) == is_variance


def scores(q, k):
    return ops.mul(ops.matmul(q, ops.transpose(k)), 0.5)


def through_heads(q, k, v):
    """As exporters have it: three-dimensional products around a four-dimensional softmax."""
    weights = ops.softmax(ops.reshape(scores(q, k), (2, 3, 8, 8)), -1)
    return ops.matmul(ops.reshape(weights, (6, 8, 8)), v)


def transposed(q, k, v):
    weights = ops.softmax(scores(k, q), 1)
    return ops.matmul(ops.transpose(v), weights)


def with_wrong_total(q, k, v):
    s = scores(q, k)
    raised = ops.apply("exp", ops.sub(s, ops.reduce("max", s, [2], keepdim=True)))
    return ops.matmul(ops.div(raised, ops.reduce("sum", raised, [1], keepdim=True)), v)


def guarded(reduction):
    """As PyTorch decomposes the softmax that gives zeros for an empty row."""

    def build(q, k, v):
        s = ops.where(ops.apply("gt", q, 1), scores(q, k), -math.inf)
        empty = ops.reduce(reduction, ops.apply("eq", s, -math.inf), [2], keepdim=True)
        return ops.matmul(ops.where(empty, 0, ops.softmax(s, -1)), v)

    return build


def rounded(q, k, v):
    weights = ops.cast(ops.softmax(scores(q, k), -1), torch.float16)
    return ops.matmul(ops.cast(weights, torch.float32), v)


@pytest.mark.parametrize(
    ("build", "is_attention"),
    [
        (ops.attention, True),
        (through_heads, True),
        (transposed, True),
        (lambda q, k, v: ops.matmul(ops.softmax(scores(q, k), 1), v), False),
        (guarded("min"), True),
        (guarded("max"), False),
        (with_wrong_total, False),
        (rounded, False),
    ],
)
def test_attention_is_known_by_its_meaning(build, is_attention):
    graph = optimised(build, *[(6, 8, 8)] * 3)
    assert (len(nodes(graph, Attention)), len(nodes(graph, Contract))) == (
        (1, 0) if is_attention else (0, 2)
    )


@pytest.mark.parametrize(("kept", "diagonal"), [(0, 0), (2, 2), (-1, None)])
def test_a_triangular_mask_becomes_a_diagonal(kept, diagonal):
    def build(q, k, v):
        return ops.attention(q, k, v, ops.constant(torch.ones(8, 8, dtype=torch.bool).tril(kept)))

    (node,) = nodes(optimised(build, *[(2, 8, 4)] * 3), Attention)
    assert node.diagonal == diagonal


def positions(x):
    steps = torch.arange(x.shape[-2], device=x.device)
    return steps[:, None], steps


def ones(x):
    return torch.ones(x.shape[-2], x.shape[-2], dtype=torch.bool, device=x.device)


# For each, the mask of a sequence, and its diagonal.
MASKS = {
    "compared": (lambda x: torch.ge(*positions(x)), 0),
    "shifted": (lambda x: positions(x)[1] <= positions(x)[0] + 3, 3),
    "subtracted": (lambda x: (torch.sub(*positions(x)) > -2).expand(2, 1, -1, -1), 1),
    "cut": (lambda x: ones(x).tril(1), 1),
    "added": (lambda x: torch.full_like(ones(x), -math.inf, dtype=x.dtype).triu(1), 0),
    "a window": (lambda x: ones(x).tril().triu(-5), None),
    "reversed": (lambda x: ones(x).triu(), None),
    "a staircase": (lambda x: positions(x)[1] <= positions(x)[0] * 2, None),
    "with a hole": (lambda x: torch.ge(*positions(x)) & (positions(x)[0] != 7), None),
}


@pytest.mark.parametrize("length", [12, 1 << 20])
@pytest.mark.parametrize("name", MASKS)
def test_a_triangle_is_found_at_any_length_without_its_table(name, length):
    mask, diagonal = MASKS[name]
    x = torch.empty(2, 2, length, 16, device="meta")
    plan = fuser.explain(lambda x: F.scaled_dot_product_attention(x, x, x, mask(x)), (x,))
    assert [node.diagonal for node in nodes(plan.schedule.graph, Attention)] == [diagonal]


def test_widened_halves_multiply_as_halves_without_a_needless_batch():
    def build(x, w):
        return ops.matmul(ops.widen(x), ops.broadcast(ops.widen(w), (3, 5, 6)))

    (node,) = nodes(optimised(build, (3, 4, 5), (5, 6), dtype=torch.float16), Contract)
    assert (node.source.dtype, node.dtype, node.batch) == (torch.float16, torch.float32, ())


def test_channels_are_innermost_before_and_after_a_conv():
    x, w = (
        ops.argument("x", (2, 8, 5, 6), torch.float16),
        ops.weight("w", (4, 8, 3, 3), torch.float16),
    )
    before = ops.relu(x)
    after = ops.relu(ops.conv(before, w, (1, 1), [(1, 1)] * 2, (1, 1)))
    layout = Layout(Graph([x], [after]))
    assert layout.strides(x) == layout.strides(before) == (240, 1, 48, 8)
    assert layout.strides(after) == (120, 1, 24, 4)


def test_freezing_takes_out_what_needs_only_frozen_weights():
    x = ops.argument("x", (4,), torch.float32)
    fixed, live = (ops.apply("rsqrt", ops.weight(name, (4,), x.dtype)) for name in ("a", "b"))
    graph, derived = freeze_weights(Graph([x], [ops.mul(ops.mul(x, fixed), live)]), {"a"})
    assert list(derived.values()) == [fixed] and live in set(graph)
