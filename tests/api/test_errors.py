import pytest
import torch
from torch import nn

import fuser
from fuser.specialise import cache
from tests.api.models import Counter, assert_agrees, network


def refusal(function, *args, **kwargs):
    with pytest.raises(fuser.FuserError) as caught:
        function(*args, **kwargs)
    assert caught.value.remedy
    return caught.value


def test_mixed_devices_are_named():
    model = network()
    model[3].to("meta")
    error = refusal(fuser.compile(model), torch.randn(5, 8))
    assert "tensor argument 1 is on cpu, 3.weight is on meta" in error.cause
    assert ".to(device)" in error.remedy


def test_a_model_on_meta_is_sent_to_explain():
    x = torch.randn(5, 8, device="meta")
    assert "fuser.explain" in refusal(fuser.compile(network().to("meta")), x).remedy


def test_a_buffer_without_values_is_named():
    error = refusal(fuser.compile(nn.Sequential(Counter().to("meta"))), torch.ones(4))
    assert (error.place, "meta" in error.cause) == ("0.total", True)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_an_uncapturable_model_is_told_its_place_and_another_way():
    error = refusal(
        fuser.compile(nn.Sequential(nn.ReLU(), Branching()), fullgraph=True), torch.ones(3)
    )
    assert "depend on the values" in error.cause
    assert error.place.startswith(f"1 ({__file__}:")
    assert "torch.where" in error.remedy


class Stepping(nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return x * self.steps


def test_a_python_counter_that_the_result_follows_is_refused():
    model = nn.Sequential(Stepping())
    assert refusal(fuser.compile(model, fullgraph=True), torch.ones(1)).place == "0.steps"
    assert model[0].steps == 0


BAD_CALLS = {
    "model": (lambda: fuser.compile(3), "cannot be compiled"),
    "tune": (lambda: fuser.compile(torch.neg, tune="fast"), "tune='fast'"),
    "option": (lambda: fuser.compile(torch.neg, tunes="full"), "no option 'tunes'"),
    "mode": (lambda: fuser.compile(torch.neg, mode="fast"), "no mode 'fast'"),
    "precision": (lambda: fuser.compile(torch.neg, precision="int4"), "precision='int4'"),
    "target": (lambda: fuser.explain(torch.neg, (torch.ones(1),), target="sm10"), "sm10"),
    "no inputs": (lambda: fuser.explain(torch.neg), "none was given"),
    "no plan": (lambda: fuser.compile(torch.neg).plan, "no plan yet"),
    "shape": (lambda: fuser.compile(network())(torch.ones(2, 7)), "RuntimeError"),
    "count": (lambda: fuser.compile(network())(), "missing 1 required"),
    "sparse": (
        lambda: fuser.compile(torch.neg, fullgraph=True)(torch.eye(2).to_sparse()),
        "sparse",
    ),
    "compressed": (
        lambda: fuser.compile(torch.neg, fullgraph=True)(torch.eye(2).to_sparse_csr()),
        "sparse",
    ),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_is_told_its_cause(name):
    call, cause = BAD_CALLS[name]
    assert cause in refusal(call).cause


@pytest.mark.parametrize(
    ("error", "remedy"),
    [(KeyError("lost"), "please report"), (torch.OutOfMemoryError("full"), "smaller batch")],
)
def test_an_unforeseen_failure_is_a_fuser_error_and_the_next_call_works(error, remedy, monkeypatch):
    def fail(*_):
        raise error

    fast, x = fuser.compile(torch.neg), torch.ones(2)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "Entry", fail)
        for wrapped in (refusal(fast, x), refusal(fuser.compile, torch.neg, (x,))):
            assert wrapped.__cause__ is error
            assert remedy in wrapped.remedy
    assert_agrees(fast, torch.neg, x)


def test_a_change_to_shared_memory_is_refused_before_anything_changes():
    fast, x = fuser.compile(lambda a, b: a.add_(1) + b, fullgraph=True), torch.zeros(8)
    assert fast(x[:4], x[4:]).tolist() == [1] * 4
    assert "shares memory with tensor argument 2" in refusal(fast, x[:4], x[2:6]).cause
    assert "expand" in refusal(fast, x[:1].expand(4), x[4:]).cause
    assert x.tolist() == [1] * 4 + [0] * 4


def test_a_changed_buffer_that_is_also_an_argument_is_refused():
    model = Counter()
    fast = fuser.compile(model, fullgraph=True)
    fast(torch.ones(4))
    assert refusal(fast, model.total).place == "total"


GATHERS = {
    "embedding": lambda table, ids: nn.functional.embedding(ids, table),
    "index_select": lambda table, ids: table.index_select(0, ids).sum(),
    "gather": lambda table, ids: table.gather(1, ids[None]),
    "index": lambda table, ids: table[ids] @ table,
    "integers": lambda table, ids: table.long()[:, ids],
}


@pytest.mark.parametrize("name", GATHERS)
@pytest.mark.parametrize("index", [4, -5, 2**32, -(2**62)])
def test_an_index_out_of_range_is_an_error_at_once_on_the_cpu(name, index):
    fast, table = fuser.compile(GATHERS[name]), torch.randn(4, 4)
    assert "out of range" in refusal(fast, table, torch.tensor([0, index, 3])).cause
    assert_agrees(fast, GATHERS[name], table, torch.tensor([0, 2, 3]))


def test_an_index_out_of_range_changes_nothing_in_place():
    fast, x = fuser.compile(lambda x, ids: x.add_(x[ids] + 1)), torch.zeros(2)
    refusal(fast, x, torch.tensor([0, 2]))
    assert x.tolist() == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("next_length", [2, 3])
def test_on_a_gpu_an_index_out_of_range_reads_nan_and_the_next_call_raises(next_length):
    fast = fuser.compile(nn.Embedding(4, 8).cuda(), tune="off")
    assert fast(torch.tensor([1, 4]).cuda()).isnan().all(1).tolist() == [False, True]
    ids = torch.zeros(next_length, dtype=torch.int64).cuda()
    assert "out of range" in refusal(fast, ids).cause
    assert fast(ids).isfinite().all()


def test_an_op_that_cannot_be_generated_runs_in_pytorch_and_is_listed(device):
    def function(x):
        return torch.linalg.inv(x + 4 * torch.eye(3, device=x.device)) * 2

    fast = fuser.compile(function)
    assert_agrees(fast, function, torch.rand(3, 3, device=device))
    assert ["inv" in each["op"] for each in fast.plan.to_dict()["fallbacks"]] == [True]
