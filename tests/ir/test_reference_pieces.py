"""The reference gives the same values in pieces as it does whole, in bounded memory."""

from random import Random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fuser.ir import reference
from fuser.ir.reference.boxes import boxes
from fuser.runtime.comparison import Limits
from tests.fuzz.differential import Case
from tests.fuzz.generator import random_program
from tests.running import Planned

attend = F.scaled_dot_product_attention
IMAGE, HEADS = (2, 8, 16, 16), (2, 3, 40, 16)
PROGRAMS = {
    "conv": (lambda x, w: F.conv2d(x.relu() + 1, w, padding=1).tanh(), [IMAGE, (6, 8, 3, 3)]),
    "grouped conv": (lambda x, w: F.conv2d(x, w, stride=2, groups=4), [IMAGE, (8, 2, 3, 3)]),
    "group norm": (lambda x: F.group_norm(torch.cat([x, -x], 1), 2), [IMAGE]),
    "pool": (lambda x: F.max_pool2d(x.exp(), 3, 2, 1), [IMAGE]),
    "long sums": (lambda x: (x.sum(), x.amax((0, 2, 3)), x.var((1, 2, 3))), [IMAGE]),
    "long depth": (lambda a, b: a @ b, [(3, 2000), (2000, 5)]),
    "causal": (lambda *qkv: attend(*qkv, is_causal=True), [HEADS] * 3),
    "masked": (lambda q, k, v, m: attend(q, k, v, m * 2), [*[HEADS] * 3, (40, 40)]),
    "gather": (lambda table, x: table.sin()[(x > 0).long()], [(100, 30), (50,)]),
    "no input": (lambda x: torch.full((70, 70), 2.0).triu(1), [(1,)]),
}


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            held = result.untyped_storage().nbytes() // result.itemsize
            self.elements = max(self.elements, held)
        return result


def in_pieces(elements, evaluate):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "PIECE_ELEMENTS", elements)
        return evaluate()


@pytest.mark.parametrize("shape", [(), (7,), (3, 0), (4, 5, 6), (2, 1, 9)])
@pytest.mark.parametrize("most", [0, 1, 4, 13, 1000])
def test_boxes_cover_a_shape_once(shape, most):
    visits = torch.zeros(shape)
    for box in boxes(shape, most):
        assert visits[box].numel() <= max(most, 1)
        visits[box] += 1
    assert (visits == 1).all()


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_window_or_score_is_held_whole(name):
    function, shapes = PROGRAMS[name]
    inputs = [torch.randn(shape) for shape in shapes]
    graph = Planned(function, inputs).schedule.graph
    with LargestTensor() as largest:
        results = in_pieces(700, lambda: reference.evaluate(graph, inputs))
    expected = function(*inputs)
    expected = expected if isinstance(expected, tuple) else [expected]
    torch.testing.assert_close(results, expected, atol=1e-3, rtol=1e-4)
    assert largest.elements <= max(700, *(x.numel() for x in (*inputs, *results)))


@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
@torch.no_grad()
def test_random_programs_are_the_same_in_pieces(seeds):
    for seed in seeds:
        case = Case(random_program(Random(seed)), Random(seed))
        graph, weights = case.captured.graph, case.captured.weights

        def evaluate(graph=graph, arguments=case._arguments, weights=weights):
            return reference.evaluate(graph, arguments, weights, float64=True)

        size = max(2, max(node.numel for node in graph) // 5)
        for piecewise, whole in zip(in_pieces(size, evaluate), evaluate(), strict=True):
            assert piecewise.dtype == whole.dtype, seed
            torch.testing.assert_close(piecewise, whole, equal_nan=True, msg=f"seed {seed}")


def test_an_error_is_that_of_the_whole_tensor():
    expected = torch.randn(3, 1 << 19)
    result = expected.clone()
    result[2] *= 1.5
    exact = (result - expected).double().norm() / expected.double().norm()
    assert Limits(0, 0).error(result, expected) == pytest.approx(float(exact))
    result[0, 0] = torch.nan
    assert (
        torch.tensor([Limits(0, share).error(result, expected) for share in (0, 0.01)])
        .isnan()
        .all()
    )
