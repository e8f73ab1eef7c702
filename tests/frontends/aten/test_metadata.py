"""Results have eager's types and strides, even where PyTorch's fake tensors do not."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

import fuser
from fuser.frontends.aten.recorder import eager_metadata
from tests.frontends.aten.opinfo import op_db, samples

COMPILERS = {"compile": fuser.compile, "backend": lambda f: torch.compile(f, backend="fuser")}


def metadata(results):
    return [
        (t.dtype, t.shape, [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1])
        for t in pytree.tree_leaves(results)
        if isinstance(t, torch.Tensor) and t.layout == torch.strided and t.numel()
    ]


@pytest.fixture(params=COMPILERS)
def assert_as_in_eager(request):
    def check(function, *inputs):
        torch.compiler.reset()
        actual, expected = COMPILERS[request.param](function)(*inputs), function(*inputs)
        torch.testing.assert_close(actual, expected, equal_nan=True)
        assert metadata(actual) == metadata(expected)

    return check


def test_strides_decide_what_a_change_in_place_reaches(assert_as_in_eager):
    def function(x):
        results = x.roll(1, 0), F.pad(x, [1] * 4, "reflect"), F.logsigmoid(x), x // 0.25
        for each in results:
            each.flatten().mul_(2)
        return *results, x.roll(1, 0).as_strided((4, 6), (5, 1)) * 2

    assert_as_in_eager(function, torch.randn(2, 3, 2, 4).to(memory_format=torch.channels_last))


def test_losses_of_mixed_types(assert_as_in_eager):
    def function(p, other):
        weighted = F.binary_cross_entropy(p, p.flip(0), weight=other)
        return weighted * 2, F.huber_loss(p, other), F.soft_margin_loss(p, other)

    assert_as_in_eager(function, torch.rand(6).bfloat16(), torch.rand(6))


def test_results_with_gaps(assert_as_in_eager):
    def function(x):
        padded = torch.empty_strided((3, 4), (9, 1)).copy_(x)
        return padded, (x + 1)[:, ::2], (x * 2).T[1:, :2]

    assert_as_in_eager(function, torch.randn(3, 4))


def test_a_small_slice_of_a_large_tensor_is_returned_dense():
    result = fuser.compile(lambda x: x.expand(4, 1 << 16, 2).clone()[:, -1])(torch.randn(2))
    assert result.is_contiguous()


def test_a_saved_build_keeps_a_results_gaps(tmp_path):
    x = torch.randn(3, 4)
    fuser.compile(lambda x: (x + 1)[:, ::2], example_inputs=(x,)).save(tmp_path / "a.fuser")
    torch.testing.assert_close(
        fuser.load(tmp_path / "a.fuser")(x), (x + 1)[:, ::2], check_stride=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_zero_factor_hides_nan_exactly_where_it_does_in_eager(assert_as_in_eager, dtype):
    def function(c, a):
        products = [
            (torch.addmm, lambda x, y: (x[0], y[0], y[0])),
            (torch.addmv, lambda x, y: (x[0, 0], y[0], y[0, 0])),
            (torch.addr, lambda x, y: (x[0], y[0, 0], y[0, 0])),
            (torch.baddbmm, lambda x, y: (x, y, y)),
            (torch.addbmm, lambda x, y: (x[0], y, y)),
        ]
        return [(f(*pick(c, a), alpha=0), f(*pick(a, c), beta=0)) for f, pick in products]

    ones = torch.ones(2, 4, 4, dtype=dtype)
    assert_as_in_eager(function, ones, ones * torch.nan)


def variants(tensors):
    """A sample's tensors as they are, channels-last, transposed and in mixed types."""
    yield tensors
    yield [t.permute(order := [*range(t.ndim)][::-1]).contiguous().permute(order) for t in tensors]
    if tensors and tensors[0].numel():
        cycle, last = torch.arange(600).view(4, 6, 5, 5), torch.channels_last
        big = [t.take(cycle % t.numel()) if t.shape == tensors[0].shape else t for t in tensors]
        for each in (tensors, big):
            yield [t.contiguous(memory_format=last) if t.ndim == 4 else t for t in each]
    floats = [n for n, t in enumerate(tensors) if t.is_floating_point()]
    for narrow in (floats[:1], floats[:-1]) if len(floats) > 1 else ():
        yield [t.bfloat16() if n in narrow else t for n, t in enumerate(tensors)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_other_op_has_fake_results_unlike_its_real_ones():
    wrong, compared, mode = set(), 0, FakeTensorMode()
    for info in op_db:
        if info.name.startswith(("sparse", "to_sparse", "jiterator", "masked.")):
            continue
        drawn = samples(info, torch.float32, most=4)
        for function, tensors in ((s.function, t) for s in drawn for t in variants(s.tensors)):
            try:
                real = metadata(function(*map(torch.clone, tensors)))
                fakes = [mode.from_tensor(t.clone()) for t in tensors]
                with eager_metadata(), mode:
                    fake = metadata(function(*fakes))
            except Exception:
                continue
            compared += 1
            wrong |= {info.full_name} if fake != real else set()
    assert compared > 5000
    assert not wrong
