"""Arguments, weights, results and errors."""

import collections
import dataclasses
import functools
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.immutable_collections import immutable_list
from torch.utils import _pytree as pytree

from fuser.errors import FuserError
from fuser.frontends.aten import capture
from fuser.ir.nodes import Constant, Contract
from tests.frontends.aten.checking import assert_same, check, fallbacks, run

LENGTH = torch.tensor(2)
OFFSET = torch.arange(4.0)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("shift", torch.randn(4), persistent=False)
        self.gain = torch.randn(4)
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, x):
        literal = torch.tensor([1.0, 2.0, 3.0, 5.0], device=x.device)
        y = self.second(self.first(x)) * self.gain + self.shift + literal
        return y[:, [3, 0]]

    def encode(self, x):
        return self.first(x)


def test_inputs_are_the_tensor_leaves_even_if_unused():
    def fn(pair, scale, *, extra, unused):
        return {"sum": pair[0] * scale - pair[1], "more": [extra["x"] + 1, None, "text"]}

    x = torch.randn(3)
    captured = check(fn, (x, x + 1), 2.0, unused=torch.ones(2), extra={"x": torch.ones(5)})
    assert [i.name for i in captured.graph.inputs] == ["arg0[0]", "arg0[1]", "unused", "extra['x']"]
    result = run(captured, (x, x * 0), 2.0, unused=torch.ones(2), extra={"x": torch.ones(5)})
    assert torch.equal(result["sum"], x * 2)
    assert result["more"][1:] == [None, "text"]


def test_weights_are_the_models_own_tensors_by_path():
    model = Tied()
    captured = check(model, torch.randn(2, 4))
    own = {"first.weight": model.first.weight, "first.bias": model.first.bias}
    own |= {"shift": model.shift, "gain": model.gain}
    assert captured.weights.keys() == own.keys()
    assert all(captured.weights[name] is tensor for name, tensor in own.items())
    assert len(captured.graph.weights) == 4


@pytest.mark.parametrize("container", [immutable_list, collections.namedtuple("Pair", "a b")._make])
def test_weights_are_found_in_any_kind_of_list_or_tuple(container):
    model = nn.Linear(1, 3)
    captured = check(lambda x: x * torch.cat(container([model.bias, model.bias])), torch.ones(6))
    assert captured.weights["model.bias"] is model.bias and len(captured.weights) == 1


def test_origins_name_the_op_and_the_module():
    captured = check(nn.Sequential(nn.Sequential(nn.ReLU(), nn.LayerNorm(4))), torch.randn(2, 4))
    origins = {(node.origin.op, node.origin.place) for node in captured.graph if node.operands}
    assert origins == {("aten.relu", "0.0"), ("aten.layer_norm", "0.1")}


def test_functions_reach_modules_and_tensors():
    net, scale = Tied(), nn.Parameter(torch.randn(4))
    captured = check(lambda x: net.encode(x) * scale + OFFSET, torch.randn(2, 4))
    assert captured.weights["net.first.weight"] is net.first.weight
    assert captured.weights["scale"] is scale
    assert captured.weights["OFFSET"] is OFFSET
    assert check(net.encode, torch.randn(2, 4)).weights["first.bias"] is net.first.bias
    partial = functools.partial(F.linear, weight=net.first.weight)
    assert check(partial, torch.randn(2, 4)).weights["weight"] is net.first.weight


def test_numpy_values_are_literals():
    captured = check(lambda x: x * torch.from_numpy(np.arange(3.0)) * np.sqrt(2), torch.ones(3))
    assert not captured.weights


@torch.inference_mode()
def test_under_inference_mode():
    net = Tied()
    check(lambda x, row: net(x).relu_()[row], torch.randn(2, 4), torch.tensor(1))


def test_a_module_may_be_an_argument():
    net = nn.Linear(4, 4)
    captured = check(lambda layer, x: layer(x), net, torch.randn(2, 4))
    assert {id(w) for w in captured.weights.values()} == {id(net.weight), id(net.bias)}


@pytest.mark.parametrize("input_device", ["cpu", "meta"])
def test_a_meta_model_keeps_its_literals(input_device):
    with torch.device("meta"):
        model = Tied()
    weight = model.first.weight
    captured = capture(model, (torch.empty(2, 4, device=input_device),), {})
    assert captured.weights["first.weight"] is weight is model.first.weight
    assert captured.weights["gain"] is model.gain
    literals = [node.data.tolist() for node in captured.graph if isinstance(node, Constant)]
    assert sorted(literals) == [[1, 2, 3, 5], [3, 0]]


def test_a_saved_program_with_a_dynamic_size():
    model, file = nn.Sequential(Tied(), nn.ReLU(inplace=True)), io.BytesIO()
    dynamic = [{0: torch.export.Dim("batch")}]
    torch.export.save(torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=dynamic), file)
    program, x = torch.export.load(file), torch.randn(5, 4)
    captured = capture(program, (x,), {})
    assert_same(run(captured, x), model(x))
    assert captured.weights["0.first.bias"] is program.state_dict["0.first.bias"]
    assert {n.origin.place for n in captured.graph if isinstance(n, Contract)} == {
        "0.first",
        "0.second",
    }


def test_a_decomposed_program():
    model = nn.Sequential(
        nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.MaxPool2d(2)
    )
    x = torch.randn(2, 4, 8, 8)
    program = torch.export.export(model.eval(), (x,)).run_decompositions()
    captured = capture(program, (x,), {})
    assert fallbacks(captured) == []
    assert_same(run(captured, x), model(x))


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: torch.Tensor
    label: str


class Holder:
    def __init__(self, *items):
        self.items = list(items)


class Table(dict):
    pass


def test_results_of_unknown_types_are_rebuilt():
    pair = collections.namedtuple("pair", "a b")

    def fn(x):
        return Holder(Slotted(x + 1, "one"), Table(k=pair(x * 2, 7)), x.max(0), x.shape)

    registered = len(pytree.SUPPORTED_NODES)
    x = torch.randn(3)
    captured = check(fn, x)
    first, second = run(captured, x), run(captured, x + 1)
    assert first.items[0].label == "one" and first.items[1]["k"].b == 7
    assert type(first.items[1]) is Table and first.items[3] == (3,)
    assert torch.equal(first.items[0].value, x + 1) and second.items is not first.items
    assert len(pytree.SUPPORTED_NODES) == registered


def test_a_result_may_hold_no_tensor():
    assert run(capture(lambda x: (x.shape[0], None), (torch.ones(3),), {}), torch.ones(3)) == (
        3,
        None,
    )


def test_result_strides_follow_eager():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)

    def fn(x):
        return x.relu(), x.sin().contiguous(), x.cos().contiguous().mT[:, :2]

    assert check(fn, x).result_strides == ((60, 1, 15, 3), (60, 20, 5, 1), (60, 20, 1, 5))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear, self.norm = nn.Conv1d(4, 4, 3), nn.Linear(6, 6), nn.LayerNorm(6)

    def forward(self, x):
        y = self.linear(self.conv(x))
        with torch.autocast("cpu", enabled=False):
            exact = self.linear(y.float())
        with torch.enable_grad():
            attended = F.scaled_dot_product_attention(exact, y, exact)
        return self.norm(y), exact, attended, torch.einsum("bij,bkj->bik", exact, y), y + exact


def test_ambient_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        check(Mixed(), torch.randn(2, 4, 8), tolerance=3e-2)


def test_autocast_inside_the_model():
    check(torch.autocast("cpu", torch.float16)(Mixed()), torch.randn(2, 4, 8), tolerance=5e-3)


def test_capture_alters_nothing():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(4), 0
            self.seen, self.total = [], torch.zeros(4)

        def forward(self, x):
            self.calls += 1
            self.total += 1
            self.seen.append(x)
            return self.norm(x.add_(torch.rand(4)))

    model, x = Stateful(), torch.zeros(3, 4)
    generator = torch.get_rng_state()
    with pytest.raises(FuserError, match="changes the model's Python state"):
        capture(model, (x,), {})
    assert torch.equal(torch.get_rng_state(), generator)
    assert not x.any() and not model.calls and not model.norm.num_batches_tracked
    assert model.seen == [] and not model.total.any()
    assert model.training and model.norm.weight.requires_grad


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_data_dependent_control_flow_is_a_short_error(capfd):
    with pytest.raises(FuserError, match="depend on the values") as caught:
        capture(nn.Sequential(nn.ReLU(), Branching()), (torch.ones(3),), {})
    assert caught.value.place.startswith(f"1 ({__file__}:")
    assert "torch.where" in caught.value.remedy and len(str(caught.value)) < 500
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x[x > 0], "depends on the values"),
        (lambda x: x.nonzero(), "depends on the values"),
        (lambda x: x * x.sum().item(), "Python number"),
        (lambda x: x.sum().item(), "Python number"),
        (lambda x: x[:LENGTH] + 1, "value"),
        (lambda x: x * (OFFSET * 2).sum().item(), "Python number"),
        (torch.jit.trace(nn.ReLU(), torch.ones(3)), "TracedModule"),
        (lambda x: x @ torch.ones(5), "could not be traced"),
        (lambda x: x.numpy(), "could not be traced"),
        (lambda x: x.unsqueeze_(0), "shape of an argument"),
    ],
)
def test_what_cannot_be_captured(fn, message):
    with pytest.raises(FuserError, match=message):
        capture(fn, (torch.ones(3),), {})


def test_an_argument_may_hold_tensors_but_not_gain_any():
    captured = capture(lambda h: h.items[0] + 1, (Holder(torch.ones(2)),), {})
    assert [node.shape for node in captured.graph.inputs] == [(2,)]
    holder = Holder()
    with pytest.raises(FuserError, match="changes what an argument holds"):
        capture(lambda h, x: h.items.append(x + 1), (holder, torch.ones(2)), {})
    assert holder.items == []
