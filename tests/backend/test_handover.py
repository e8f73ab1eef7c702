import gc
import logging

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo import graph_break
from torch.multiprocessing.reductions import StorageWeakRef

import fuser
from tests.backend.checking import CLOSE, Holder, handed_over
from tests.backend.test_models import PADDED, llama


def warned(caplog):
    return [r.message for r in caplog.records if r.name == "fuser" and r.levelno > logging.INFO]


def broken(model, x):
    y = model.layers(x)
    graph_break()
    return y * model.layers[0].bias


def network(**members):
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    return Holder(broken, layers=layers, **members)


def counting(model, x):
    model.steps += 1
    return x * model.steps


def remembering(model, x):
    model.past.append(x.sin())
    return sum(model.past)


def test_a_counter_stays_on_the_kernels_past_the_recompile_limit(runs, caplog):
    fast = handed_over(model := Holder(counting, steps=0))
    assert [fast(torch.ones(1)).item() for _ in range(12)] == list(range(1, 13))
    assert model.steps == len(runs) == 12 and not warned(caplog)


def test_the_recompile_limit_is_logged_once_and_the_result_stays_right(runs, caplog):
    fast, x = handed_over(Holder(remembering, past=[])), torch.ones(2)
    with torch._dynamo.config.patch(recompile_limit=2):
        for count in range(1, 9):
            torch.testing.assert_close(fast(x), x.sin() * count)
    logged = warned(caplog)
    assert len(set(logged)) == len(logged) > 0
    assert all("recompile_limit (2)" in message for message in logged)


def test_models_of_one_class_have_a_recompile_limit_each(runs, caplog):
    def scaled(model, x):
        graph_break()
        return x * len(model.name)

    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=2):
        for length in range(2, 6):
            assert handed_over(Holder(scaled, name="a" * length))(torch.ones(1)) == length
    assert len(runs) == 4 and not warned(caplog)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_dropped_model_leaves_no_weights_behind(freeze, monkeypatch):
    monkeypatch.delenv("FUSER_CHECK_MEMORY")  # which keeps the tensors of the last launch
    kept, x = handed_over(network(), freeze=freeze), torch.randn(3, 4)
    kept(x)
    handed_over(model := network(), freeze=freeze)(x)
    storages = [StorageWeakRef(t.untyped_storage()) for t in model.state_dict().values()]
    del model
    gc.collect()
    gc.collect()  # the first finds the model, and the second what it held
    assert all(storage.expired() for storage in storages)


def test_backward_through_a_result_is_refused():
    def changing(model, x, y):
        return {"result": model.layer(x), "argument": y}, x.mul_(y)

    x, y = torch.randn(3, 4), torch.randn(4, requires_grad=True) * 2
    results, _ = handed_over(Holder(changing, layer=nn.Linear(4, 4)))(x, y)
    for tensor in (results["result"], x):
        with pytest.raises(fuser.FuserError, match="for inference"):
            tensor.sum().backward()
    assert results["argument"] is y
    y.sum().backward()


def test_autograd_inside_the_model_works():
    def forces(model, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(model.layer(x).tanh().sum(), x)[0] * 2

    model, x = Holder(forces, layer=nn.Linear(4, 4)), torch.randn(3, 4)
    with torch.no_grad():
        torch.testing.assert_close(handed_over(model)(x), model(x), **CLOSE)


def test_a_failure_names_the_module_and_the_line(nothing_runs):
    with pytest.raises(fuser.FuserError, match="shapes cannot be multiplied") as raised:
        handed_over(network())(torch.ones(3, 5))
    assert raised.value.place.startswith(f"layers.0 ({__file__}:")


@pytest.mark.slow
@torch.no_grad()
def test_generate_steps_through_a_dynamic_cache(runs, caplog):
    model = llama().eval()
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**PADDED, **options)
    model.forward = handed_over(model.forward)
    cache = transformers.DynamicCache()
    assert model.generate(**PADDED, **options, past_key_values=cache).equal(expected)
    assert cache.get_seq_length() == 16 and len(runs) >= 12
    assert not warned(caplog)
