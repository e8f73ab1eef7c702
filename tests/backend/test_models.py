"""Whole models, as their users run them."""

import pytest
import torch
import transformers
from torch import nn

from tests.backend.checking import CLOSE, check, compiled

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
PADDED = {
    "input_ids": torch.tensor([[5, 9, 23, 41, 7], [0, 0, 12, 60, 33]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]),
}


def fallbacks(plans):
    return [fallback for plan in set(plans) for fallback in plan.to_dict()["fallbacks"]]


def check_generation(model, prompt, tokens, close=CLOSE, **options):
    options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"disable_compile": True}  # on a GPU, a static cache would bring in Inductor
    expected = model.eval().generate(**prompt, **options)
    model.forward = compiled(model.forward)
    actual = model.generate(**prompt, **options)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, **close)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_distilgpt2_generates_eagers_tokens(cache, device, runs):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("Fused kernels", return_tensors="pt")
    close = {"rtol": 1e-4, "atol": 1e-3}
    check_generation(model, prompt.to(device), 12, close, cache_implementation=cache)
    assert len(runs) >= 12 and fallbacks(runs) == []


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=2))


def mistral():
    config = transformers.MistralConfig(**SMALL, num_key_value_heads=2, sliding_window=7)
    return transformers.MistralForCausalLM(config)


def t5():
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2}
    config = transformers.T5Config(**sizes, num_heads=4, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.slow
@pytest.mark.parametrize("build", [llama, t5])
def test_with_a_static_cache_each_token_is_one_plan(build, runs, traces):
    check_generation(build(), PADDED, 8, cache_implementation="static")
    assert len(runs) == 8 and fallbacks(runs) == []
    assert len(traces) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "options"), [(llama, {}), (llama, {"num_beams": 2}), (mistral, {}), (t5, {})]
)
def test_with_a_growing_cache_a_new_length_needs_no_plan(build, options, runs, bindings):
    model, bound = build(), []
    model.register_forward_hook(lambda *_: bound.append(len(bindings)))
    check_generation(model, PADDED, 7, **options)
    assert bound[-4] == bound[-1] and fallbacks(runs) == []
    assert any(node.shape == model.lm_head.weight.shape for node in runs[-1].schedule.graph.weights)


@torch.no_grad()
def test_the_work_on_a_growing_cache_is_left_to_pytorch(runs, bindings):
    def step(cache, x):
        cache = torch.cat([cache, (x.sin() + x).tanh()])
        return cache, (cache.sum(0).cos() * x).exp().sqrt()

    fast, cache, x = compiled(step, dynamic=True), torch.randn(2, 5), torch.randn(1, 5)
    for _ in range(4):
        expected = step(cache, x)
        cache, y = fast(cache, x)
        torch.testing.assert_close((cache, y), expected, **CLOSE)
    assert (len(runs), len(bindings)) == (2 * 4, 2)


@pytest.mark.slow
def test_transformers_own_compile_config_reads_a_static_cache_in_place(runs):
    model, config = llama().eval(), transformers.CompileConfig(backend="fuser")
    config._compile_all_devices = True  # otherwise only on a GPU
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": "static"}
    expected = model.generate(**PADDED, **options)
    assert model.generate(**PADDED, **options, compile_config=config).tolist() == expected.tolist()
    assert len(runs) == 3 and len(set(runs)) == 1
    assert sum(weight.rank == 4 for weight in runs[0].schedule.graph.weights) == 2 * 2


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def bert():
    return transformers.BertModel(transformers.BertConfig(**SMALL)), PADDED["input_ids"]


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1])
    return transformers.ResNetModel(config), torch.randn(4, 3, 16, 16)


@pytest.mark.slow
@pytest.mark.parametrize("build", [bert, resnet])
def test_a_model_in_training_gets_eagers_gradients(build, runs):
    model, x = build()
    check(Logits(model).train(), lambda: (x,), backward=True, close={"rtol": 2e-3, "atol": 2e-3})
    assert runs and fallbacks(runs) == []


PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, (None, None)),
        ({"norm_first": True, "activation": "gelu"}, (None, PADDING)),
        ({}, (CAUSAL, PADDING)),
    ],
)
@torch.no_grad()
def test_the_fast_path_of_an_encoder_layer_is_fused(options, masks, runs):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options).eval()
    for parameter in layer.parameters():
        parameter.normal_(0, 0.3)
    check(layer, lambda: (torch.randn(2, 5, 16), *masks), calls=1)
    assert fallbacks(runs) == []
    assert "attention" in {group["template"] for group in runs[0].to_dict()["groups"]}


@pytest.mark.parametrize(
    "weights", [(False, None, True), (True, CAUSAL, True), (True, None, False)]
)
@torch.no_grad()
def test_so_is_that_of_multihead_attention(weights, runs):
    attention = nn.MultiheadAttention(16, 2, batch_first=True).eval()
    attention.in_proj_bias.normal_()
    check(attention, lambda: (*[torch.randn(2, 5, 16)] * 3, PADDING, *weights), calls=1)
    assert runs and fallbacks(runs) == []
