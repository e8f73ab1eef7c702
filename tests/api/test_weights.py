import copy
import gc
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fuser
from perf.workloads import tf32
from tests.api.models import Adapted, Counter, assert_agrees, network

GAIN = 1.0


def add_to_data(model):
    model[0].base.weight.data += 1


def swap_data(model):
    model[0].base.weight.data = torch.randn_like(model[0].base.weight)


def transpose_data(model):
    """The address and the shape stay as they were."""
    model[0].base.weight.data = model[0].base.weight.data.t()


def misalign_data(model):
    model[3].bias.data = torch.randn(4, device=model[3].bias.device)[1:]


def other_state(model):
    return network().to(model[3].bias.device).state_dict()


VALUE_EDITS = {
    "load_state_dict": lambda m: m.load_state_dict(other_state(m)),
    "assign": lambda m: m.load_state_dict(other_state(m), assign=True),
    "data +=": add_to_data,
    "data =": swap_data,
    "parameter": lambda m: setattr(m[3], "bias", nn.Parameter(m[3].bias + 1)),
    "buffer": lambda m: setattr(m[1], "running_mean", m[1].running_mean + 1),
    "like submodule": lambda m: setattr(m[0], "up", nn.Linear(2, 8).to(m[3].bias.device).eval()),
}
OTHER_EDITS = {
    "other strides": transpose_data,
    "other alignment": misalign_data,
    "other submodule": lambda m: m.__setitem__(2, nn.Tanh()),
    "deleted submodule": lambda m: m.__delitem__(2),
    "no bias": lambda m: setattr(m[3], "bias", None),
    "tied": lambda m: setattr(m[0].up, "bias", m[0].base.bias),
    "attribute": lambda m: setattr(m[0], "scale", 3.0),
    "hook": lambda m: m[0].register_forward_hook(lambda _, __, y: y + 1),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, x: -x[0]),
    "forward": lambda m: setattr(m[2], "forward", torch.sin),
    "parametrisation": lambda m: nn.utils.parametrize.register_parametrization(
        m[3], "bias", nn.Softplus()
    ),
}


@pytest.mark.parametrize("edit", [*VALUE_EDITS, *OTHER_EDITS])
def test_an_edit_reaches_the_next_call(edit, captures, device):
    model, x = network().to(device), torch.randn(5, 8, device=device)
    fast = fuser.compile(model, tune="off")
    before = assert_agrees(fast, model, x)
    (VALUE_EDITS | OTHER_EDITS)[edit](model)
    assert not torch.allclose(assert_agrees(fast, model, x), before, atol=0.02)
    assert len(captures) == (1 if edit in VALUE_EDITS else 2)


def test_half_reaches_the_next_call_and_frees_the_old_weights(device):
    model, x = network().to(device), torch.randn(5, 8, device=device)
    fast = fuser.compile(model, (x,), tune="off")
    old = StorageWeakRef(model[3].weight.untyped_storage())
    model.half()
    assert assert_agrees(fast, model, x.half()).dtype == torch.float16
    gc.collect()
    assert old.expired()


def test_data_of_another_type_at_the_same_address_is_noticed():
    model = nn.Embedding(4, 2).half().requires_grad_(False)
    fast, ids = fuser.compile(model), torch.tensor([3, 1])
    fast(ids)
    model.weight.data = model.weight.data.view(torch.bfloat16)
    assert_agrees(fast, model, ids)


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Settings:
    gain = 1.0


class Holder(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.options, self.terms = {"gains": {"a": 1.0}}, [[1.0], []]
        self.config, self.slotted, self.bare = SimpleNamespace(gain=1.0), Slotted(), Settings()
        self.array, self.tensor = np.ones(2), torch.ones(3)

    def forward(self, x):
        gain = self.options["gains"].get("a", 5) * self.config.gain * self.slotted.gain * GAIN
        gain *= self.bare.gain * float(self.array[1])
        return x * gain * self.tensor + sum(self.terms[0]) - sum(self.terms[1]) + self.offset


HIDDEN_EDITS = {
    "nested dict": lambda m, _: m.options["gains"].update(a=2.0),
    "renamed key": lambda m, _: m.options["gains"].update(b=m.options["gains"].pop("a")),
    "moved item": lambda m, _: m.terms[1].append(m.terms[0].pop()),
    "object": lambda m, _: setattr(m.config, "gain", 2.0),
    "slot": lambda m, _: setattr(m.slotted, "gain", 2.0),
    "first attribute": lambda m, _: setattr(m.bare, "gain", 2.0),
    "array": lambda m, _: m.array.fill(2),
    "tensor attribute": lambda m, _: setattr(m, "tensor", torch.randn(3)),
    "class attribute": lambda _, patch: patch.setattr(Holder, "offset", 2.0),
    "class forward": lambda _, patch: patch.setattr(Holder, "forward", lambda self, x: -x),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 2.0),
}


@pytest.mark.parametrize("edit", HIDDEN_EDITS)
def test_what_forward_reads_never_goes_stale(edit, monkeypatch):
    model, x = Holder(), torch.randn(3)
    fast = fuser.compile(model)
    before = fast(x)
    HIDDEN_EDITS[edit](model, monkeypatch)
    assert not torch.allclose(assert_agrees(fast, model, x), before)


def test_a_function_follows_what_it_closes_over():
    layer, gain, x = nn.Linear(3, 3), 1.0, torch.randn(3)

    def function(x):
        return layer(x) * gain

    fast = fuser.compile(function, (x,))
    layer, gain = nn.Linear(3, 3), 2.0
    assert_agrees(fast, function, x)


def test_an_attribute_set_on_the_compiled_module_is_set_on_the_model():
    model, x = Adapted(), torch.randn(2, 8)
    fast = fuser.compile(model, (x,))
    fast.scale = 4.0
    assert model.scale == 4.0
    assert_agrees(fast, model, x)
    model.eval()
    assert not fast.training


@tf32(False)  # a TF32 convolution reads its filter in place
def test_compile_leaves_the_module_as_it_was(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3))
    model.to(device).eval()

    def layout():
        return [(t.data_ptr(), t.stride()) for t in model.state_dict().values()]

    before, values = layout(), copy.deepcopy(model.state_dict())
    fast, x = fuser.compile(model), torch.randn(1, 8, 6, 6, device=device)
    assert_agrees(fast, model, x)
    assert layout() == before
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    repacks = [g for g in fast.plan.to_dict()["groups"] if g["siblings"] == 2]
    assert [group["launches"] for group in repacks] == [1]
    model[2].weight.data *= 2
    assert_agrees(fast, model, x)


def test_a_snapshot_holds_until_it_is_refreshed(captures, device):
    model, x = network().to(device), torch.randn(5, 8, device=device)
    original, fast = copy.deepcopy(model), fuser.compile(model, (x,), freeze=True, tune="off")
    for edit in VALUE_EDITS.values():
        edit(model)
    assert_agrees(fast, original, x)
    assert_agrees(fast, original, x[:2])
    fast.refresh()
    refreshed = copy.deepcopy(model)
    add_to_data(model)
    assert_agrees(fast, refreshed, x)
    assert_agrees(fast, refreshed, x[:2])
    assert len(captures) == 2


def test_a_refresh_reaches_the_plans_of_other_states():
    model, x = network(), torch.randn(5, 8)
    fast = fuser.compile(model, (x,), freeze=True)
    model.double()
    fast(x.double())
    add_to_data(model)
    fast.refresh()
    assert_agrees(fast, model.float(), x)


def test_plans_do_not_confuse_their_frozen_weights():
    model = nn.Module()
    model.tables = {"a": torch.randn(3), "b": torch.randn(3)}
    model.forward = lambda x, which: x + model.tables[which]
    fast = fuser.compile(model, freeze=True)
    for which in "ab":
        assert_agrees(fast, model, torch.zeros(3), which)


def test_a_buffer_that_the_call_changes_is_not_frozen():
    model, x = Counter(), torch.ones(4)
    fast = fuser.compile(model, freeze=True)
    assert [fast(x)[0].item() for _ in range(3)] == [2, 4, 6]


def test_a_deep_copy_has_weights_of_its_own():
    model, x = network(), torch.randn(5, 8)
    original, twin = copy.deepcopy(model), copy.deepcopy(fuser.compile(model, (x,)))
    add_to_data(model)
    assert_agrees(twin, original, x)
