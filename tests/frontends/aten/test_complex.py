"""Complex numbers as pairs of reals."""

import pytest
import torch

import fuser
from fuser.frontends.aten import capture
from tests.frontends.aten.checking import assert_same, check, run


def rotations(length, width, dtype=torch.float32):
    angles = torch.outer(torch.arange(length), 0.5 ** torch.arange(width)).to(dtype)
    return torch.polar(torch.ones_like(angles), angles)


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[None, :, None]).flatten(3).type_as(x)


@pytest.mark.parametrize("source", ["computed", "weight", "frozen", "argument"])
def test_a_rotary_embedding_is_one_kernel(source, device):
    x, table = torch.randn(2, 5, 3, 8).half(), rotations(9, 4)
    weight = table.to(device)

    def function(x, given, weight=weight):
        if source == "computed":
            return rotated(x, torch.polar(torch.ones_like(x[0, :, 0, :4]).float(), given.real[:5]))
        whole = given if source == "argument" else weight
        return rotated(x, torch.cat([whole[2:7, :1], whole[:5, 1:].conj()], 1))

    fast = fuser.compile(function, freeze=source == "frozen")
    actual = fast(x.to(device), weight.clone())
    torch.testing.assert_close(actual.cpu(), function(x, table, table))
    assert (fast.plan.launches, fast.plan.to_dict()["fallbacks"]) == (1, [])


@pytest.mark.parametrize(
    "function",
    [
        lambda z, x: z * z.flip(0).conj(),
        lambda z, x: z * x,
        lambda z, x: z * 2 - z * 0.5j,
        lambda z, x: torch.sub(z, z[:1], alpha=2),
        lambda z, x: -z[torch.tensor([2, 0, -1])],
        lambda z, x: torch.stack(z.chunk(2, 1)).transpose(0, 2).reshape(-1),
        lambda z, x: z.to(torch.complex128) * torch.complex(x, x[0]),
    ],
)
def test_ops_on_pairs(function):
    check(lambda z, x: torch.view_as_real(function(z, x)), rotations(3, 4), torch.randn(3, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda z: z * z,
        lambda z: (z + 1).exp() * z,
        lambda z: z + z.real,
        lambda z: torch.add(z, z, alpha=1j),
        lambda z: z * z.real.double(),
        lambda z: z.clone().mul_(z).imag,
        lambda z: z.view(z.real.dtype) + 1,
    ],
)
def test_ops_that_mix_with_fallbacks(function, dtype):
    z = rotations(3, 4, dtype)
    captured = capture(function, (z,), {})
    assert_same(run(captured, z), function(z))


def test_a_weight_that_is_a_conjugate_view():
    table = rotations(5, 4).conj()
    x = torch.randn(2, 5, 3, 8)
    torch.testing.assert_close(fuser.compile(lambda x: rotated(x, table))(x), rotated(x, table))


def test_a_weight_that_is_a_negated_view_is_refused():
    weight = rotations(5, 4).conj().imag
    with pytest.raises(fuser.FuserError, match="negated"):
        capture(lambda x: x + weight, (torch.randn(4),), {})
