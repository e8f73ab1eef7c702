"""`torch._assert_async` is checked by a kernel, as an index is."""

import pytest
import torch
from torch import nn

import fuser


class Bounded(nn.Module):
    def forward(self, x):
        torch._assert_async((x < 5).all(), "x is too large")
        with torch.enable_grad():
            torch._assert_async(x[:1])
        return x.exp()


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(("wrong", "told"), [(7, "x is too large"), (0, "_assert_async fails")])
def test_an_assertion_that_fails_is_an_error(wrong, told, exported, device):
    model, x = nn.Sequential(Bounded()), torch.rand(6, device=device) + 1
    fast = fuser.compile(torch.export.export(model, (x,)) if exported else model)
    torch.testing.assert_close(fast(x), model(x))
    assert fast.plan.to_dict()["fallbacks"] == []
    with pytest.raises(fuser.FuserError, match=told):
        fast(torch.full_like(x, wrong)).cpu()
        fast(x)  # on a GPU, the call after it raises
    torch.testing.assert_close(fast(x), model(x))


def test_an_assertion_that_holds_for_every_call_costs_nothing():
    def checked(x):
        torch._assert_async(torch.tensor(x.shape[0] > 2))
        return x.exp()

    assert fuser.explain(checked, (torch.ones(3),)).launches == 1
