"""Real `peft` adapters, on models that are tiny and have random weights."""

import copy

import peft
import pytest
import torch
import transformers
from peft.utils.hotswap import hotswap_adapter
from torch import nn

import fuser
from fuser.runtime.gpu import Gpu
from fuser.runtime.interpreter import Interpreter
from perf.accuracy import relative_error
from perf.workloads import seeded, tf32
from tests.models.test_diffusers_pipeline import tiny_unet


def lora(targets=("0", "2"), **options):
    defaults = {"r": 2, "lora_alpha": 3, "lora_dropout": 0.1, "init_lora_weights": False}
    return peft.LoraConfig(target_modules=list(targets), **defaults | options)


@pytest.fixture
def base():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


@pytest.fixture
def model(base, device):
    return peft.get_peft_model(copy.deepcopy(base), lora()).to(device).eval()


@pytest.fixture
def saved(base, tmp_path):
    """Another adapter of the same shapes, with other weights and another scale."""
    peft.get_peft_model(copy.deepcopy(base), lora(lora_alpha=7)).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.fixture
def kernels(monkeypatch):
    """Every kernel that a plan has needed."""
    keys = set()

    def noting(launch):
        return lambda self, kernel, tensors: keys.add(kernel.key) or launch(self, kernel, tensors)

    for backend in Interpreter, Gpu:
        monkeypatch.setattr(backend, "launch", noting(backend.launch))
    yield keys
    assert keys


class Following:
    """Holds a compiled model to its source, through changes that must each alter the result."""

    def __init__(self, model, *args, freeze=False, **kwargs):
        self.fast, self.model = fuser.compile(model, freeze=freeze, tune="off"), model
        self._call, self._last = (args, kwargs), None
        self.check()

    @torch.no_grad()
    def check(self, *, changed=True, **more):
        args, kwargs = self._call
        self.fast.refresh()  # it does nothing unless the weights are frozen
        with tf32(False):
            actual, expected = (f(*args, **kwargs, **more)[0] for f in (self.fast, self.model))
        assert relative_error(actual, expected) < 1e-4
        assert self._last is None or (relative_error(actual, self._last) > 1e-3) == changed
        self._last = actual


def set_scale(model, scale):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale(layer.active_adapters[0], scale)


@pytest.fixture(params=[False, True], ids=["live", "frozen"])
def following(request, model, device, kernels, captures):
    return Following(model, torch.randn(5, 16, device=device), freeze=request.param)


def test_merging_unmerging_and_disabling(model, following, captures, kernels):
    for _ in range(2):
        captures.clear()
        known = set(kernels)
        with model.disable_adapter():
            following.check()
        model.merge_adapter()
        following.check()
        assert len(following.fast.plan.to_dict()["groups"]) == 2  # the adapter has gone
        model.unmerge_adapter()
        following.check(changed=False)
    assert not captures and kernels == known


def test_new_weights_for_an_adapter_need_no_trace(model, following, captures, kernels):
    known, state = set(kernels), peft.get_peft_model_state_dict(model)
    peft.set_peft_model_state_dict(model, {k: torch.randn_like(v) for k, v in state.items()})
    following.check()
    assert len(captures) == 1 and kernels == known


def test_a_hotswap_for_the_same_scale_needs_no_trace(model, base, following, captures, tmp_path):
    peft.get_peft_model(base, lora()).save_pretrained(tmp_path)
    hotswap_adapter(model, str(tmp_path), "default")
    following.check()
    assert len(captures) == 1


def test_a_hotswap_for_another_scale_needs_no_kernel(model, following, saved, kernels):
    known = set(kernels)
    hotswap_adapter(model, saved, "default")
    following.check()
    assert kernels == known


def test_an_adapter_under_another_name_needs_no_kernel(model, following, saved, captures, kernels):
    known = set(kernels)
    model.load_adapter(saved, "other")
    for _ in range(2):
        captures.clear()
        for name in "other", "default":
            model.set_adapter(name)
            following.check()
    assert not captures and kernels == known


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_an_adapter_inherits_the_kernels_for_all_sizes(model, saved, device, kernels, freeze):
    fast = fuser.compile(model, freeze=freeze, tune="off")

    def serve(*sizes):
        for x in (torch.randn(rows, 16, device=device) for rows in sizes):
            with tf32(False):
                assert relative_error(fast(x), model(x)) < 1e-4

    serve(5, 9, 12)
    known = set(kernels)
    model.load_adapter(saved, "other")
    model.set_adapter("other")
    serve(7, 11, 5, 13)
    set_scale(model, 0.3)
    serve(5, 10, 7)
    assert kernels == known


def test_a_new_scale_needs_no_kernel(model, following, captures, kernels):
    known = set(kernels)
    for scale in 0.3, 0.0, 2 / 3, -1.0, 0.3, 1.0:
        set_scale(model, scale)
        following.check()
    assert len(captures) == 5 and kernels == known


def test_two_adapters_at_once_one_of_another_rank_and_one_deleted(model, following):
    model.add_adapter("wide", lora(r=4))
    model.eval().base_model.set_adapter(["default", "wide"])
    following.check()
    model.delete_adapter("default")
    following.check()


@torch.no_grad()
def test_a_call_that_itself_unmerges_is_handed_over(model, device):
    x, fast = torch.randn(5, 16, device=device), fuser.compile(model, tune="off")
    adapted, twin = model(x), copy.deepcopy(model)
    model.merge_adapter()
    with model.disable_adapter(), twin.disable_adapter():
        with pytest.raises(fuser.FuserError, match="merged_adapters"):
            fuser.compile(model, fullgraph=True)(x)
        assert relative_error(fast(x), twin(x)) < 1e-4
    assert relative_error(model(x), adapted) < 1e-4


@torch.no_grad()
def test_a_frozen_model_keeps_its_adapter_until_it_is_refreshed(model, device):
    x = torch.randn(5, 16, device=device)
    fast = fuser.compile(model, freeze=True, tune="off")
    before = fast(x)
    model.base_model.model[2].lora_B.default.weight.data += 1
    assert torch.equal(fast(x), before)
    fast.refresh()
    assert relative_error(fast(x), model(x)) < 1e-4 < relative_error(fast(x), before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_scale_keeps_its_digits_beside_halves(dtype):
    layer = nn.Module()
    layer.scaling, layer.forward = {"a": 1e-9 / 3}, lambda x: layer.scaling["a"] * x
    x = torch.linspace(1e4, 6e4, 50, dtype=dtype)
    assert torch.equal(fuser.compile(layer)(x), layer(x))


def test_a_language_model(device, captures):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.3, **sizes)
    adapter = lora(["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter).to(device).eval()
    following = Following(model, torch.randint(32, (1, 6), device=device), use_cache=False)
    model.merge_adapter()
    following.check(changed=False)
    model.unmerge_adapter()
    following.check(changed=False)
    assert len(captures) == 2
    with model.disable_adapter():
        following.check()
        following.check(changed=False, output_hidden_states=True)  # which installs hooks


def test_a_diffusers_unet(device, kernels):
    unet = seeded(tiny_unet, device, torch.float32)[0].model
    for name in "first", "second":
        unet.add_adapter(lora(["to_q", "to_v", "to_out.0", "conv1"]), name)
    shapes = (1, 4, 4, 4), (1,), (1, 3, 24)
    following = Following(unet.eval(), *(torch.randn(shape, device=device) for shape in shapes))
    known = set(kernels)
    unet.set_adapters("first", 0.6)
    following.check()
    following.check(cross_attention_kwargs={"scale": 0.3})
    assert kernels == known
    unet.fuse_lora(lora_scale=0.3, adapter_names=["first"])
    following.check(changed=False)
