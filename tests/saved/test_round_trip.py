import copy
import enum
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import fuser
from fuser.frontends.saved.build import Build
from fuser.guards.structure import Flattened
from fuser.ir.printer import format_graph
from tests.saved import version1
from tests.saved.editing import FIXTURES

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def assert_same_bits(actual, expected):
    actual, expected = list(Flattened(actual)), list(Flattened(expected))
    assert expected
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"precision": "fp16"}], ids=str)
def test_it_has_the_same_graph_kernels_and_bits(options, device, reloaded, path):
    model, (args, kwargs) = version1.Medley().to(device), version1.call(2, device)
    fast = fuser.compile(model, **options)
    fast(*args, **kwargs)
    loaded = reloaded(fast)
    for _ in range(2):
        assert_same_bits(loaded(*args, **kwargs), fast(*args, **kwargs))
        assert_same_bits(loaded.state["total"], model.total)
    assert loaded.plan.to_dict() == fast.plan.to_dict()
    assert loaded.plan.sources() == fast.plan.sources()
    assert format_graph(loaded.plan.schedule.graph) == format_graph(fast.plan.schedule.graph)


_ELSEWHERE = """
import sys, torch, fuser
fast = fuser.load("model.fuser")
args, kwargs = torch.load("call.pt")
torch.save([fast(*args, **kwargs).logits, fast.plan.sources()], "result.pt")
assert not {"tests", "torch._dynamo", "sympy"} & set(sys.modules)
"""


def test_another_process_needs_no_code_and_no_export(device, path):
    fast, (args, kwargs) = fuser.compile(version1.Medley().to(device)), version1.call(2, device)
    logits = fast(*args, **kwargs).logits
    fast.save(path)
    torch.save((args, kwargs), path.with_name("call.pt"))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", _ELSEWHERE], cwd=path.parent, env=environment, check=True)
    result, sources = torch.load(path.with_name("result.pt"))
    assert torch.equal(result, logits)
    assert sources == fast.plan.sources()


def test_every_size_is_kept_with_the_weights_once(device, reloaded, path):
    model = nn.Sequential(nn.Linear(128, 256), nn.LayerNorm(256)).to(device)
    fast, inputs = fuser.compile(model), [torch.randn(n, 128, device=device) for n in (3, 5, 9, 20)]
    expected = [(fast(x), fast.plan.sources()) for x in inputs]
    loaded = reloaded(fast)
    for x, (result, sources) in zip(inputs, expected, strict=True):
        assert_same_bits(loaded(x), result)
        assert loaded.plan.sources() == sources
    assert path.stat().st_size < 1.3 * model[0].weight.nbytes
    with pytest.raises(
        fuser.FuserError, match=r"no plan for \(input=float32\[4, 128\]\)(.|\n)*\[20, 128\]"
    ):
        loaded(torch.randn(4, 128, device=device))


def test_unaligned_weights_keep_their_kernels_but_are_aligned_for_a_rebuild(device, reloaded, path):
    """`from_pretrained` leaves weights wherever they lie in their file."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)).to(device)
    model[1].weight.data = torch.randn(64 * 64 + 1, device=device)[1:].view(64, 64)
    fast, inputs = fuser.compile(model), [torch.randn(n, 64, device=device) for n in (3, 20)]
    expected = [(fast(x), fast.plan.sources()) for x in inputs]
    loaded = reloaded(fast)
    for x, (result, sources) in zip(inputs, expected, strict=True):
        assert_same_bits(loaded(x), result)
        assert loaded.plan.sources() == sources
    assert all(weight.aligned for weight in fuser.explain(path).schedule.graph.weights)


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        flat = torch.randn(100, 100)
        views = {
            "whole": flat,
            "turned": flat.t(),
            "gappy": flat[1::2, 3::3],
            "repeated": flat[5].expand(7, 100),
            "bits": flat.view(torch.int16)[1:, 1:],
            "nothing": torch.empty(0, 3),
            "scalar": torch.tensor(2.5, dtype=torch.float64),
            "flags": torch.rand(9) > 0.5,
            "narrow": torch.randn(9).bfloat16()[1:],
            "eighths": torch.randn(9).to(torch.float8_e5m2),
            "phases": torch.randn(4, dtype=torch.complex64).conj(),
        }
        for name, view in views.items():
            self.register_buffer(name, view)

    def forward(self, x):
        return [(b.imag if b.is_complex() else b.float()) + x for b in self.buffers()]


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_keep_their_types_strides_and_sharing(freeze, reloaded, path):
    model, x = Views(), torch.ones(())
    loaded = reloaded(fuser.compile(model, (x,), freeze=freeze))
    torch.testing.assert_close(loaded(x), model(x))
    assert freeze or path.stat().st_size < 1.5 * model.whole.nbytes


def test_it_holds_the_weights_that_calls_would_use(reloaded):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    live, frozen = fuser.compile(model, (x,)), fuser.compile(model, (x,), freeze=True)
    before = model(x)
    model.weight.data += 1
    loaded, after = reloaded(live), model(x)
    model.weight.data += 1
    torch.testing.assert_close(loaded(x), after)
    torch.testing.assert_close(reloaded(frozen)(x), before)


def test_two_plans_may_give_one_name_to_different_weights(reloaded):
    tables = {size: np.random.rand(4).astype("f4") for size in (2, 3)}

    def shifted(x):
        return x + torch.from_numpy(tables[len(x)])

    fast, inputs = fuser.compile(shifted, dynamic=False), [torch.randn(n, 4) for n in tables]
    expected = [*map(fast, inputs)]
    assert_same_bits([*map(reloaded(fast), inputs)], expected)


def test_arguments_may_come_in_any_order_way_or_strides(device, reloaded):
    def blend(a, b, *, extras, power=1):
        b.add_(1)
        return (a - b * extras["gain"] + extras["shifts"][0]) ** power, a

    a, b, gain, shift = torch.randn(4, 3, 3, device=device)
    fast = fuser.compile(blend)
    expected, _ = fast(a, b.clone(), extras={"gain": gain, "shifts": [shift]}, power=2)
    loaded, changed = reloaded(fast), b.t().contiguous().t()
    extras = SimpleNamespace(shifts=(shift,), gain=gain)
    assert_same_bits(loaded(a, b.clone(), extras=extras, power=2)[0], expected)
    result, same = loaded(power=2, extras=vars(extras), b=changed, a=a)
    assert_same_bits(result, expected)
    assert same is a and torch.equal(changed, b + 1)


class Mode(enum.Enum):
    DOUBLE, NEGATE = 2, -1


@dataclass
class Add:
    by: float


@dataclass
class Multiply:
    by: float


def configured(x, setting=None, *rest):
    if isinstance(setting, Add | Multiply):
        return x + setting.by if isinstance(setting, Add) else x * setting.by
    return x * setting.value if isinstance(setting, Mode) else x + len(repr((setting, rest)))


def test_each_python_argument_has_its_own_plan(reloaded):
    changing = Add(1.0)
    saved = [(), (1,), (1.0,), ([],), (float("nan"), "a"), (torch.half,), (slice(1, None),)]
    saved += [(Mode.DOUBLE,), (Add(3.0),), (Multiply(3.0),)]
    fast, x = fuser.compile(configured), torch.randn(3)
    for rest in [*saved, (changing,)]:
        fast(x, *rest)
    changing.by = 2.0
    loaded = reloaded(fast)
    for rest in [*saved, (Add(1.0),)]:
        torch.testing.assert_close(loaded(x, *rest), configured(x, *rest))
    for rest in [(True,), (2,), ([1],), (Mode.NEGATE,), (Multiply(1.0),), (changing,), (1, 1)]:
        with pytest.raises(fuser.FuserError, match="no plan for"):
            loaded(x, *rest)
    for args, kwargs in [((x.double(),), {}), ((), {}), ((x,), {"x": x}), ((x.numpy(),), {})]:
        with pytest.raises(fuser.FuserError, match=r"no plan for|ndarray"):
            loaded(*args, **kwargs)


def test_it_keeps_its_arithmetic_and_a_plan_for_each_autocast(device, reloaded):
    fast, x = fuser.compile(nn.Linear(4, 4).to(device)), torch.randn(2, 4, device=device)
    plain, narrowing = fast(x), torch.autocast(device.type, torch.bfloat16)
    only_plain = reloaded(fast)
    with narrowing:
        narrow, both = fast(x), reloaded(fast)
        assert_same_bits([only_plain(x), both(x)], [plain, narrow])
    assert_same_bits(both(x), plain)


@torch.library.custom_op("fuser_tests::add_into", mutates_args=["total"])
def add_into(total: torch.Tensor, parts: list[torch.Tensor], label: str) -> None:
    total += sum(parts) * len(label)


def custom(x):
    total = x.clone()
    add_into(total, [x, x * 2], "three")
    return total


@pytest.mark.parametrize(
    "function",
    [
        custom,
        lambda x: torch.fft.rfft(x.t(), norm="ortho").mul(1 + 2j).abs(),
        lambda x: x + torch.randn(6, dtype=torch.float64, device=x.device),
        lambda x: torch.rand_like(x, memory_format=torch.contiguous_format),
        lambda x: x.t().topk(2),
    ],
)
def test_fallbacks(function, device, reloaded):
    x, results = torch.randn(4, 6, device=device), []
    fast = fuser.compile(function, (x,))
    assert fast.plan.to_dict()["fallbacks"]
    for each in (fast, reloaded(fast)):
        torch.manual_seed(1)
        results.append(each(x))
    assert_same_bits(*results)


@pytest.mark.gpu
def test_a_build_moves_between_the_cpu_and_a_gpu(reloaded):
    model = version1.Medley()
    fast, (args, kwargs) = fuser.compile(model), version1.call(2)
    fast(*args, **kwargs)
    loaded = reloaded(fast, tune="off")
    for device in ("cuda", "cpu", "cuda"):
        moved = pytree.tree_map_only(torch.Tensor, lambda x, d=device: x.to(d), (args, kwargs))
        result = loaded(*moved[0], **moved[1]).logits
        assert result.device.type == loaded.state["total"].device.type == device
        torch.testing.assert_close(result.cpu(), model(*args, **kwargs).logits)
        torch.testing.assert_close(loaded.state["total"].cpu(), model.total)


@pytest.mark.gpu
def test_a_result_that_the_model_moves_to_the_cpu_is_there(reloaded):
    x = torch.randn(3, device="cuda")
    results = reloaded(fuser.compile(lambda x: ((x + 1).cpu(), x * 2), (x,)))(x)
    assert [result.device.type for result in results] == ["cpu", "cuda"]


def test_a_model_output_and_its_cache_come_back_usable(reloaded):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)).eval()
    fast, tokens = fuser.compile(model), torch.tensor([[3, 1, 4]])
    expected = fast(tokens)
    output = reloaded(fast)(input_ids=tokens)
    assert output.logits is output["logits"] is output[0] is output.to_tuple()[0] is output[:1][0]
    assert list(output.keys()) == list(expected.keys()) and output.loss is None
    assert repr(output).startswith(type(expected).__name__)
    for each in (output, pytree.tree_map(lambda x: x, output), pickle.loads(pickle.dumps(output))):
        layers = each[1].layers[0], expected[1].layers[0]
        assert_same_bits(*([layer.keys, layer.values] for layer in layers))
        assert torch.equal(each.logits, expected.logits) and each.attentions is None


def test_a_result_is_new_each_time(reloaded):
    x = torch.randn(3)
    loaded = reloaded(fuser.compile(lambda x: (x.max(0), {(1, "a"): [x.dtype, x.shape]}), (x,)))
    loaded(x)[1][1, "a"].clear()
    (value, place), rest = result = loaded(x)
    assert (value, place, result[0].indices) == (x.max(), x.argmax(), x.argmax())
    assert rest == {(1, "a"): [torch.float32, (3,)]}


@pytest.mark.parametrize(
    ("function", "extra", "message"),
    [
        (lambda x, f: f(x), F.relu, "arg1: the call has a function"),
        (lambda x, _: {"y": x + 1, "seen": {1, 2}}, None, "seen: the result has a set"),
    ],
)
def test_what_cannot_be_saved_is_named(function, extra, message, path):
    with pytest.raises(fuser.FuserError, match=message):
        fuser.compile(function, (torch.ones(2), extra)).save(path)
    assert not path.exists()


def test_saving_needs_a_plan_for_the_present_state(path):
    model = nn.Sequential(nn.LeakyReLU(0.1))
    fast = fuser.compile(model)
    for slope in (0.2, 0.3):
        with pytest.raises(fuser.FuserError, match="no plan for the model as it now is"):
            fast.save(path)
        fast(torch.ones(2))
        model[0].negative_slope = slope


def test_an_exported_program_is_saved_for_its_example(reloaded):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    loaded = reloaded(fuser.compile(torch.export.export(model, (x,))))
    torch.testing.assert_close(loaded(input=x), model(x))


def test_a_program_is_saved_for_its_declared_shapes(reloaded):
    fast, x = fuser.compile(FIXTURES / "signal.mil"), torch.randn(1, 2, 12).numpy()
    assert_same_bits(reloaded(fast)(x), fast(x))


def test_a_loaded_build_saves_its_state_and_the_plans_it_has_not_run(path):
    fast = fuser.compile(model := version1.Medley())
    calls = version1.call(2), version1.call(3)
    for args, kwargs in calls:
        fast(*args, **kwargs)
    fast.save(path)
    for args, kwargs in calls:
        with torch.inference_mode():
            loaded = fuser.load(path)
        for each in (loaded, copy.deepcopy(loaded), model):
            each(*args, **kwargs)
        loaded.save(path)
    assert len(Build.read(path).signatures) == 2
    torch.testing.assert_close(fuser.load(path).state["total"], model.total)


def test_compile_explain_and_check_take_its_path(path):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU()), torch.randn(4, 32)
    fast = fuser.compile(model, (x,))
    fast.save(path := path.with_name("model.mlir"))
    assert_same_bits(fuser.compile(path)(x), fast(x))
    assert fuser.explain(path).sources() == fuser.explain(model, (x,)).sources()
    assert "float16" in str(fuser.explain(path, precision="fp16").sources())
    assert fuser.check(str(path), (x,)).ok
    with pytest.raises(fuser.FuserError, match=r"fuser\.load"):
        fuser.read(path)
