"""Pretrained models, downloaded by name, against eager PyTorch."""

import pytest
import torch
from torch.utils import _pytree as pytree
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoTokenizer,
)

import fuser
from perf.accuracy import relative_error

SENTENCES = ["A kernel that is fused reads its inputs once, and writes its results once.", "Why?"]


def image(name):
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def padded_batch(name):
    batch = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    assert not batch["attention_mask"].all()
    return dict(batch)


def prompt(name):
    tokens = AutoTokenizer.from_pretrained(name)(SENTENCES[0], return_tensors="pt")
    return {**tokens, "use_cache": False}


MODELS = {
    "microsoft/resnet-50": (AutoModelForImageClassification, image),
    "facebook/dinov2-small": (AutoModel, image),
    "sentence-transformers/all-MiniLM-L6-v2": (AutoModel, padded_batch),
    "distilbert/distilgpt2": (AutoModelForCausalLM, prompt),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("MiniLM" not in n)) for n in MODELS]
)
@torch.no_grad()
def test_it_matches_eager_with_no_fallbacks(name, monkeypatch):
    # Checking each access is for small cases: here it would take most of the time.
    monkeypatch.delenv("FUSER_CHECK_MEMORY")
    kind, make_inputs = MODELS[name]
    model, inputs = kind.from_pretrained(name, dtype=torch.float32), make_inputs(name)
    fast = fuser.compile(model)
    results, expected = fast(**inputs), model(**inputs)
    assert fast.plan.to_dict()["fallbacks"] == []
    assert type(results) is type(expected)
    for pair in zip(pytree.tree_leaves(results), pytree.tree_leaves(expected), strict=True):
        assert relative_error(*pair) <= 1e-4
