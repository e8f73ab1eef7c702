"""State that lies far from a module reaches the next call, if the module's Python can read it."""

import array
import collections
import logging
import sys
import types
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import networkx
import numpy as np
import pytest
import torch
from torch import nn

import fuser
from fuser.specialise.source import Model
from tests.api.models import assert_agrees

SETTINGS = {"gain": 1.0}
settings = types.ModuleType("settings")
settings.GAIN = 1.0


class Constants:
    GAIN = 1.0

    @property
    def gain(self):
        return self.GAIN


@dataclass(slots=True)
class Link:
    following: object


def nested(wrap, innermost, depth=9):
    for _ in range(depth):
        innermost = wrap(innermost)
    return innermost


def innermost(value, unwrap, depth=9):
    return nested(unwrap, value, depth)


def helper():
    return SETTINGS["gain"]


class Reading(nn.Module):
    def __init__(self, held, read):
        super().__init__()
        self.held, self.read = held, read

    @torch.no_grad()
    def forward(self, x):
        return x * self.read(self.held)


class Delegating(nn.Module):
    def forward(self, x):
        return x * self.gain()

    @torch.no_grad()
    def gain(self):
        return helper() * settings.GAIN * Constants.GAIN


WRAPPINGS = {
    "dicts": (lambda x: {"next": x}, lambda x: x["next"]),
    "lists": (lambda x: [x], lambda x: x[0]),
    "deques": (lambda x: collections.deque([x]), lambda x: x[0]),
    "user dicts": (lambda x: collections.UserDict(next=x), lambda x: x["next"]),
    "objects": (lambda x: SimpleNamespace(inner=x), lambda x: x.inner),
    "computed names": (lambda x: SimpleNamespace(a1=x), lambda x: getattr(x, f"a{2 - 1}")),
    "slots": (Link, lambda x: x.following),
    "closures": (lambda x: lambda: x, lambda x: x()),
    "read-only views": (lambda x: types.MappingProxyType({0: x}), lambda x: x[0]),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_number_and_a_tensor_are_followed_to_any_depth(wrapping, captures):
    (wrap, unwrap), core, x = WRAPPINGS[wrapping], [1.0, torch.ones(3)], torch.randn(3)
    model = Reading(nested(wrap, core), lambda held: torch.mul(*innermost(held, unwrap)[::-1]))
    fast = fuser.compile(model, (x,))
    for core[0] in 2.0, 1.0:
        core[1] = torch.randn(3)
        assert_agrees(fast, model, x)
    assert len(captures) == 2


def test_a_chain_longer_than_the_recursion_limit():
    (wrap, unwrap), depth, core = WRAPPINGS["objects"], 3 * sys.getrecursionlimit(), [1.0]
    model = Reading(nested(wrap, core, depth), lambda held: innermost(held, unwrap, depth)[0])
    fast = fuser.compile(model, (torch.ones(3),))
    core[0] = 2.0
    assert_agrees(fast, model, torch.ones(3))


def test_what_is_first_met_under_a_name_that_nothing_reads():
    (wrap, unwrap), core, model = WRAPPINGS["dicts"], [1.0], Reading(None, None)
    vars(model).update(spare=(held := nested(wrap, core)), read=lambda x: innermost(x, unwrap)[0])
    del model.held
    model.held = held
    fast = fuser.compile(model, (torch.ones(3),))
    core[0] = 2.0
    assert_agrees(fast, model, torch.ones(3))


def test_an_argument_is_followed_to_any_depth():
    (wrap, unwrap), core = WRAPPINGS["objects"], [1.0]
    fast = fuser.compile(lambda x, options: x * innermost(options, unwrap)[0])
    options = nested(wrap, core)
    for core[0] in 1.0, 2.0:
        assert fast(torch.ones(()), options) == core[0]


ARRAYS = {
    "large": lambda: np.ones(1 << 16),
    "large and strided": lambda: np.ones((1 << 15, 4), np.float32)[:, 1],
    "of objects": lambda: np.array([1.0, 1.0], object),
    "bytes": lambda: bytearray([1, 1]),
    "array.array": lambda: array.array("d", [1, 1]),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_one_element_of_an_array(kind):
    model, x = Reading(ARRAYS[kind](), lambda held: float(held[-1])), torch.randn(3)
    fast = fuser.compile(model, (x,))
    model.held[-1] = 2
    assert_agrees(fast, model, x)


def test_a_large_array_that_is_read_as_a_tensor():
    model = Reading(np.ones((200, 200), np.float32), torch.from_numpy)
    fast = fuser.compile(model, (x := torch.randn(200),))
    model.held[150, 3] = 9
    assert_agrees(fast, model, x)


EDITS = {
    "a helper's global": lambda patch: patch.setitem(SETTINGS, "gain", 2.0),
    "a helper": lambda patch: patch.setitem(globals(), "helper", lambda: 2.0),
    "a Python module's variable": lambda patch: patch.setattr(settings, "GAIN", 2.0),
    "another class's constant": lambda patch: patch.setattr(Constants, "GAIN", 2.0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_a_method_reads_through_other_functions(edit, monkeypatch):
    fast = fuser.compile(Delegating(), (x := torch.randn(3),))
    EDITS[edit](monkeypatch)
    torch.testing.assert_close(fast(x), 2 * x)


def test_a_property_a_weak_reference_and_a_tensors_attribute(monkeypatch):
    constants, tagged, x = Constants(), torch.ones(1), torch.randn(3)
    tagged.tag = 1.0
    model = Reading((weakref.ref(constants), tagged), lambda held: held[0]().gain * held[1].tag)
    fast = fuser.compile(model, (x,))
    tagged.tag = 3.0
    torch.testing.assert_close(fast(x), 3 * x)
    monkeypatch.setattr(Constants, "GAIN", 2.0)
    torch.testing.assert_close(fast(x), 6 * x)


def guards_of(model, *args):
    return Model(model).captured((args or (torch.ones(1),), {}))[1]


class Served(nn.Module):
    def __init__(self, server):
        super().__init__()
        self.server, self.corpus = server, np.zeros(1 << 16)
        self.log = logging.getLogger("served")

    def forward(self, x):
        self.log.debug("called")
        return -x


def test_what_the_model_only_holds_is_not_wandered_into():
    requests = []
    model = Served(nested(WRAPPINGS["objects"][0], requests))
    guards = guards_of(model)
    requests.append("one more")
    model.corpus[0] = 1
    model(torch.ones(1)), logging.getLogger("served.another")
    assert guards.check() and guards_of(model).description == guards.description


def test_reflection_does_not_open_a_librarys_objects():
    requests, graph = [], networkx.Graph()
    graph.server = nested(WRAPPINGS["objects"][0], requests)
    guards = guards_of(Reading(graph, lambda held: getattr(held, "gain", 1.0)))
    requests.append("one more")
    assert guards.check()


def test_a_librarys_model_holds_still_and_leads_nowhere():
    import peft
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "num_attention_heads": 1}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model = peft.get_peft_model(llama, peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    guards = guards_of(model, ids := torch.ones(1, 2, dtype=torch.long))
    model(ids)
    assert guards.check()
    assert len(guards._tables) < 10 * len(list(model.modules()))


class Rescaling(nn.Module):
    def __init__(self, *, in_place):
        super().__init__()
        self.weight, self.in_place = nn.Parameter(torch.ones(3)), in_place

    def forward(self, x):
        if self.in_place:
            self.weight.data *= 2
        else:
            self.weight.data = self.weight.data * 2
        return x * self.weight


def test_a_change_through_data_is_made_if_it_is_in_place_and_is_otherwise_handed_over():
    fast = fuser.compile(Rescaling(in_place=True))
    assert [fast(torch.ones(3))[0].item() for _ in range(3)] == [2, 4, 8]
    with pytest.raises(fuser.FuserError, match="assigning to its `data`"):
        fuser.compile(Rescaling(in_place=False), fullgraph=True)(torch.ones(3))
    fast = fuser.compile(Rescaling(in_place=False))
    assert [fast(torch.ones(3))[0].item() for _ in range(3)] == [2, 4, 8]


def test_a_lazy_module_is_handed_over_and_is_then_one_plan():
    model, x = nn.LazyLinear(2), torch.ones(3)
    with pytest.raises(fuser.FuserError, match="lazy"):
        fuser.compile(model, fullgraph=True)(x)
    assert_agrees(fuser.compile(model), model, x)
    assert_agrees(fuser.compile(model, fullgraph=True), model, x)
