import pytest
import torch

from fuser.frontends.aten import capture
from tests.frontends.aten.checking import check, fallbacks, run
from tests.frontends.aten.families import FAMILIES
from tests.sampling import sampled


@pytest.mark.parametrize("name", sampled(FAMILIES, every=3))
def test_family_matches_eager_without_fallbacks(name):
    model, inputs = FAMILIES[name]()
    check(model.eval(), **inputs)


@pytest.mark.parametrize("name", ["llama", "swin"])
def test_family_captures_on_meta(name):
    with torch.device("meta"):
        model, inputs = FAMILIES[name]()
    assert fallbacks(capture(model.eval(), (), inputs)) == []


@torch.no_grad()
def test_a_returned_cache_continues_in_eager():
    model, inputs = FAMILIES["gpt2"]()
    ids = inputs["input_ids"]
    cache = run(capture(model.eval(), (ids[:, :-1],), {}), ids[:, :-1]).past_key_values
    last = model(ids[:, -1:], past_key_values=cache).logits
    torch.testing.assert_close(last, model(ids).logits[:, -1:])
