"""Pretrained models in fp16, as a user runs them: tuned by default, at new sizes, and saved."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import AutoModel, AutoModelForImageClassification, AutoTokenizer

import fuser
from perf.accuracy import allowed_error, relative_error
from perf.workloads import tf32

pytestmark = [pytest.mark.gpu, pytest.mark.default_tuning]

SENTENCES = ["A kernel that is fused reads its inputs once, and writes its results once.", "Why?"]


def images(_):
    shapes = (1, 3, 64, 64), (2, 3, 64, 64), (3, 3, 64, 64)
    return [{"pixel_values": torch.randn(shape, device="cuda").half()} for shape in shapes]


def padded_batches(name):
    tokenise = AutoTokenizer.from_pretrained(name)
    options = {"padding": "max_length", "return_tensors": "pt"}
    return [dict(tokenise(SENTENCES, max_length=n, **options).to("cuda")) for n in (24, 37, 50)]


MODELS = {
    "microsoft/resnet-50": (AutoModelForImageClassification, images),
    "sentence-transformers/all-MiniLM-L6-v2": (AutoModel, padded_batches),
}


def assert_matches_eager(results, model, inputs):
    """It may be as far from fp32's answer as eager's fp16 is, twice over."""
    wide = {key: x.float() if x.is_floating_point() else x for key, x in inputs.items()}
    with tf32(False):
        expected = copy.deepcopy(model).float()(**wide)
    leaves = map(tree_leaves, (results, model(**inputs), expected))
    for result, eager, truth in zip(*leaves, strict=True):
        assert result.dtype == eager.dtype
        assert relative_error(result, truth) <= allowed_error(relative_error(eager, truth))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_it_matches_eager_when_tuned_at_new_sizes_and_from_a_saved_build(name, tmp_path):
    kind, make_calls = MODELS[name]
    model, calls = kind.from_pretrained(name, dtype=torch.float16).cuda(), make_calls(name)
    fast = fuser.compile(model)
    for inputs in calls:
        launched, replayed = fast(**inputs), fast(**inputs)
        assert fast.plan.to_dict()["fallbacks"] == []
        assert_matches_eager(replayed, model, inputs)
        assert all(map(torch.equal, tree_leaves(launched), tree_leaves(replayed)))

    fast.save(tmp_path / "model.fuser")
    loaded = fuser.load(tmp_path / "model.fuser")
    for inputs in calls:
        assert_matches_eager(loaded(**inputs), model, inputs)
