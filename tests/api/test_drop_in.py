"""What `fuser.compile` returns stands wherever the model stood."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from torch import nn

import fuser

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


class Coder(nn.Module):
    _scale = 1.0

    def __init__(self):
        super().__init__()
        self.encoder, self.layers = nn.Linear(4, 4), nn.ModuleList([nn.Linear(4, 4), nn.Tanh()])

    def get_extra_state(self):
        return self._scale

    def set_extra_state(self, state):
        self._scale = state

    def forward(self, x, shift=0):
        return self.encoder(x) * self._scale + shift

    def encode(self, texts):
        return self.forward(torch.tensor([[float(len(text))] * 4 for text in texts]))

    def decode(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.layers[0](x)

    def project(self, x):
        return x @ self.encoder.weight

    def wrap_encoder(self):
        self.encoder = nn.Sequential(self.encoder, nn.ReLU())
        return self

    def save(self, path):
        return "the model's own"


@pytest.fixture
def model():
    return Coder().requires_grad_(False)


def test_it_has_the_models_class_attributes_and_state(model):
    fast, x = fuser.compile(model), torch.randn(4)
    assert isinstance(fast, Coder) and isinstance(fast, fuser.Compiled)
    assert issubclass(type(fast), Coder) and type(type(fast)()) is Coder
    assert fast.encoder is model.encoder and fast.eval() is fast and not model.training
    assert list(inspect.signature(fast.forward).parameters) == ["x", "shift"]
    fast._scale = 3.0
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(hooked=1))
    assert (fast.state_dict()["_extra_state"], fast.state_dict()["hooked"]) == (3.0, 1)
    torch.testing.assert_close(fast(x), model.encoder(x) * 3)
    assert Coder.save(fast, "") == "the model's own" and fast.save.__self__ is fast


def test_a_container_is_still_one_and_copies_are_compiled():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(4)
    fast = fuser.compile(model)
    assert (len(fast), fast[0], list(fast)) == (2, model[0], list(model))
    for twin in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        torch.testing.assert_close(twin(x), model(x))
        assert twin.plan.launches == 1 and twin[0] is not model[0]


def test_other_methods_run_the_network_on_kernels(model, caplog):
    fast, x = fuser.compile(model), torch.randn(4)
    torch.testing.assert_close(fast.encode(["a", "bc"]), model.encode(["a", "bc"]))
    assert len(fast.plans) == 1
    torch.testing.assert_close(fast.decode(x), model.decode(x))
    assert len(fast.plans) >= 2 and not caplog.text
    torch.testing.assert_close(fast.project(x), model.project(x))
    assert "Coder.project called no module" in caplog.text


def test_a_method_that_rebuilds_the_model_leaves_no_proxy_in_it(model):
    fast, encoder = fuser.compile(model), model.encoder
    assert fast.wrap_encoder() is fast and model.encoder[0] is encoder


@pytest.mark.parametrize("name", ["forward", "decode"])
def test_a_method_can_take_its_own_place(model, name):
    x, names = torch.randn(4), list(model.state_dict())
    expected = getattr(model, name)(x)
    setattr(model, name, fast := fuser.compile(getattr(model, name)))
    torch.testing.assert_close((model if name == "forward" else model.decode)(x), expected)
    assert len(fast.plans) == 1 and list(model.state_dict()) == names


def test_an_exported_program_has_its_weights():
    layer, x = nn.Linear(4, 4), torch.randn(4)
    fast = fuser.compile(torch.export.export(layer, (x,)))
    assert fast.state_dict().keys() == layer.state_dict().keys()
    fast.load_state_dict((other := nn.Linear(4, 4)).state_dict())
    torch.testing.assert_close(fast(x), other(x))


def test_a_mode_stands_for_a_tuning_effort():
    assert fuser.compile(torch.neg, mode="max-autotune")._session.options.tune == "full"


@pytest.fixture
def llama():
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.5, **SIZES)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("cache", ["static", pytest.param("dynamic", marks=pytest.mark.slow)])
def test_generate(llama, cache):
    fast, ids = fuser.compile(llama), torch.tensor([[3, 4, 5]])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": cache}
    assert torch.equal(fast.generate(ids, **options), llama.generate(ids, **options))
    assert fast.plans


@torch.no_grad()
def test_a_step_with_a_static_cache_is_one_plan_which_can_be_saved(llama, tmp_path, captures):
    ours = transformers.StaticCache(llama.config, max_cache_len=8)
    llama(torch.tensor([[3, 4, 5]]), past_key_values=ours)
    theirs, fast = copy.deepcopy(ours), fuser.compile(llama, fullgraph=True)

    def step(model, token):
        actual = model(token, past_key_values=ours)
        expected = llama(token, past_key_values=theirs)
        torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
        return actual[1]

    for token in torch.tensor([[[6]], [[7]]]):
        assert step(fast, token) is ours
    assert len(captures) == 1
    assert fuser.explain(llama, {"input_ids": token, "past_key_values": ours}).launches
    fast.save(tmp_path / "step.fuser")
    step(fuser.load(tmp_path / "step.fuser"), token)


def test_a_tokenisers_output_is_an_argument(captures):
    from tokenizers import Tokenizer, models

    tokeniser = Tokenizer(models.WordLevel({"a": 1, "b": 2}, "a"))
    fast = fuser.compile(lambda batch: batch["input_ids"] + batch.input_ids, fullgraph=True)
    for text in "ab":
        encoding = tokeniser.encode(text)
        batch = transformers.BatchEncoding({"input_ids": torch.tensor(encoding.ids)}, encoding)
        assert fast(batch).tolist() == [2 * encoding.ids[0]]
    assert len(captures) == 1
