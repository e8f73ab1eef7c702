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


def test_hooks_fire_once(runs):
    model, calls = network(), []
    model.register_forward_hook(lambda *_: calls.append("own"))
    with nn.modules.module.register_module_forward_hook(lambda m, *_: calls.append(type(m))):
        handed_over(model)(torch.ones(3, 4))
    assert calls == [nn.Linear, nn.BatchNorm1d, nn.Sequential, Holder, "own"]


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


@pytest.mark.parametrize("assign", [False, True])
@torch.no_grad()
def test_frozen_weights_are_renewed_by_refresh_alone(assign, traces):
    def layered(model, x):
        for layer in model.layers:  # which Dynamo gives up on, so each layer is a frame
            x = layer(x)
            graph_break()
        return x

    model, x = network(), torch.randn(3, 4)
    model.body = layered
    fast, before = handed_over(model, freeze=True), model(x)
    torch.testing.assert_close(fast(x), before, **CLOSE)
    traces.clear()
    changed = {name: weight + 1 for name, weight in model.state_dict().items()}
    names = dict(model.named_parameters()) if assign else changed
    model.load_state_dict({name: changed[name] for name in names}, strict=False, assign=assign)
    torch.testing.assert_close(fast(x), before, **CLOSE)
    fast.refresh()
    torch.testing.assert_close(fast(x), model(x), **CLOSE)
    assert not traces


@pytest.mark.parametrize("change", [torch.Tensor.add_, torch.add], ids=["in place", "replaced"])
@torch.no_grad()
def test_what_a_call_changes_is_not_frozen(change):
    def accumulating(model, x):
        y = x * model.total
        graph_break()
        model.total = change(model.total, y.sin())
        graph_break()
        return y + model.total

    models = [Holder(accumulating, total=nn.Buffer(torch.ones(3))) for _ in range(2)]
    fast = handed_over(models[0], freeze=True)
    for x in torch.randn(4, 3):
        torch.testing.assert_close(fast(x), models[1](x), **CLOSE)


@pytest.mark.slow
@torch.no_grad()
def test_pytorchs_own_layers_are_compiled_after_a_graph_break(runs):
    model = nn.Transformer(8, 2, 1, 1, 8, batch_first=True).eval()
    x, mask = torch.randn(1, 4, 8), nn.Transformer.generate_square_subsequent_mask(4)
    fast = handed_over(model)
    torch.testing.assert_close(fast(x, x, tgt_mask=mask), model(x, x, tgt_mask=mask), **CLOSE)
    templates = [group["template"] for plan in runs for group in plan.to_dict()["groups"]]
    assert templates.count("attention") == 3


@torch.no_grad()
def test_a_branch_that_is_first_taken_later_reads_the_first_calls_snapshot():
    def branching(model, x):
        return model.layers[0](x) if x.sum() > 0 else model.layers[1](x)

    model = Holder(branching, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(2)))
    fast, x = fuser.compile(model, freeze=True), torch.ones(4)
    fast(x)
    before = model(-x)
    model.layers[1].bias += 1
    torch.testing.assert_close(fast(-x), before, **CLOSE)
    fast.refresh()
    torch.testing.assert_close(fast(-x), model(-x), **CLOSE)
