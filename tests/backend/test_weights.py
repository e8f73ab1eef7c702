import copy
import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from tests.backend.checking import CLOSE, compiled


@pytest.fixture
def unguarded(monkeypatch):
    """The checks on memory keep the tensors of each kernel's last launch."""
    monkeypatch.delenv("FUSER_CHECK_MEMORY")


def block(device="cpu"):
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()
    return nn.Sequential(*layers).to(device).eval().requires_grad_(False)


def test_weights_are_read_where_they_lie(device, runs, traces):
    model, x = block(device), torch.randn(3, 8, device=device)
    fast = compiled(model)
    changes = [
        lambda: None,
        lambda: model[0].weight.data.mul_(2),
        lambda: model[1].running_mean.add_(1),
        lambda: setattr(model[0].bias, "data", torch.ones(8, device=device)),
        lambda: model.load_state_dict(block(device).state_dict(), assign=True),
    ]
    for change in changes:
        change()
        torch.testing.assert_close(fast(x), model(x), **CLOSE)
    assert [node.shape for node in runs[-1].schedule.graph.inputs] == [x.shape]
    assert len(traces) == 1


def test_repeated_blocks_compile_once_and_are_bound_once_each(device, traces, bindings):
    blocks, x = [block(device) for _ in range(4)], torch.randn(3, 8, device=device)
    fast = [compiled(each, options={"tune": "off"}) for each in blocks]
    for rows in (3, 3, 4, 4, 5, 5, 6):
        x = torch.randn(rows, 8, device=device)
        for model, compiled_model in zip(blocks, fast, strict=True):
            torch.testing.assert_close(compiled_model(x), model(x), **CLOSE)
    # Dynamo's second graph has a symbolic size.
    assert (len(traces), len(bindings)) == (2, 4 * 4)


class Joined(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join, self.parts = join, nn.ParameterList(torch.randn(2, 4, 4).unbind())

    def forward(self, x):
        return x @ self.join(*self.parts)


@pytest.mark.parametrize(
    "join",
    [lambda a, b: torch.cat([a, b], 1), lambda a, b: torch.Tensor(a) + b],
    ids=["in a list", "wrapped"],
)
def test_modules_that_share_a_plan_read_their_own_weights_however_they_pass_them(join, traces):
    x = torch.randn(3, 4)
    for model in (Joined(join), Joined(join)):
        torch.testing.assert_close(compiled(model)(x), model(x), **CLOSE)
    assert len(traces) == 1


def test_a_compiled_optimiser_follows_eagers():
    models = [nn.Linear(4, 4, bias=False)]
    models.append(copy.deepcopy(models[0]))
    eager, fast = (torch.optim.AdamW(m.parameters(), 0.1, foreach=True).step for m in models)
    for x in torch.randn(2, 4):
        for model, step in zip(models, (eager, compiled(fast)), strict=True):
            model(x).square().sum().backward()
            step()
    torch.testing.assert_close(models[1].weight, models[0].weight, **CLOSE)


def test_a_deleted_models_weights_are_freed_and_its_plan_is_kept(traces, unguarded):
    x = torch.randn(3, 8)
    for _ in range(2):
        model = block()
        torch.testing.assert_close(compiled(model)(x), model(x), **CLOSE)
        storages = [StorageWeakRef(t.untyped_storage()) for t in model.state_dict().values()]
        del model
        gc.collect()
        gc.collect()  # the first finds the model, and the second what was let go with it
        assert all(storage.expired() for storage in storages)
    assert len(traces) == 1


def test_the_old_weights_of_a_converted_model_are_freed(unguarded):
    model, x = block(), torch.randn(3, 8)
    fast = compiled(model)
    fast(x)
    old = StorageWeakRef(model[0].weight.untyped_storage())
    model.double()
    torch.testing.assert_close(fast(x.double()), model(x.double()))
    gc.collect()
    assert old.expired()


def test_state_that_is_replaced_at_each_call_becomes_an_argument(bindings):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.state = block(), torch.zeros(3, 8)

        def forward(self, x):
            self.state = self.cell(self.state + x)
            return self.state

    model, x, state = Recurrent(), torch.randn(3, 8), torch.zeros(3, 8)
    fast = compiled(model)
    for _ in range(10):
        state = model.cell(state + x)
        torch.testing.assert_close(fast(x), state, **CLOSE)
    assert len(bindings) == 4


def test_freezing_takes_each_modules_parameters_and_leaves_buffers_live():
    model, other, x = block(), block(), torch.randn(3, 8)
    fast = compiled(model, options={"freeze": True})
    fast(x)
    torch.testing.assert_close(compiled(other, options={"freeze": True})(x), other(x), **CLOSE)
    model[1].running_mean -= 1
    expected = model(x)
    model[0].bias += 1
    torch.testing.assert_close(fast(x), expected, **CLOSE)
    torch.compiler.reset()
    torch.testing.assert_close(fast(x), model(x), **CLOSE)
