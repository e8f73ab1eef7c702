"""The functions here that are no tests run in both ranks."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fuser
from examples.tensor_parallel import ParallelMlp
from fuser.backend import plans
from fuser.compat import pytorch
from tests.serving.ranks import SIZE

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def other():
    return 1 - dist.get_rank()


@program
def all_reduce(x):
    y = x * 2
    dist.all_reduce(y)
    dist.all_reduce(x[1], dist.ReduceOp.MAX)  # a part of the caller's own tensor
    return y + x


@program
def all_gather(x):
    parts, whole = [torch.empty_like(x) for _ in range(SIZE)], x.new_empty(SIZE * 4, 6)
    dist.all_gather(parts, x + 1)
    dist.all_gather_into_tensor(whole, x)
    return torch.cat(parts) * whole


@program
def reduce_scatter(x):
    part, listed = x.new_empty(2, 6), x.new_empty(2, 6)
    dist.reduce_scatter_tensor(part, x.sin())
    dist.reduce_scatter(listed, list(x.chunk(SIZE)))
    return part - listed


@program
def rooted(x):
    y, z, part = x + 1, x * 3, torch.empty_like(x)
    parts = [torch.empty_like(x) for _ in range(SIZE)] if dist.get_rank() == 0 else None
    dist.broadcast(y, 1)
    dist.reduce(z, 0)
    dist.gather(y * x, parts, 0)
    dist.scatter(part, parts and parts[::-1], 0)
    return y, part, z if parts else None


@program
def all_to_all(x):
    y = x.new_empty(2 + 4 * dist.get_rank(), 6)
    dist.all_to_all_single(y, x, [len(y) // 2] * 2, [1, 3])
    return y


@program
def asynchronous(x):
    y, z = x + 1, x * 2
    works = dist.all_reduce(y, async_op=True), dist.broadcast(z, 0, async_op=True)
    meanwhile = x.tanh()
    for work in works[::-1]:
        work.wait()
    return y * z + meanwhile


@program
def ring(x):
    y, z = torch.empty_like(x), torch.empty_like(x)
    transfers = [dist.P2POp(dist.irecv, y, other()), dist.P2POp(dist.isend, x * 2, other())]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    for sender in range(SIZE):
        dist.send(y + 1, other()) if dist.get_rank() == sender else dist.recv(z, other())
    return y, z


@program
def functional_forms(x):
    world = dist.group.WORLD
    gathered = functional.all_gather_tensor(x, 1, world)
    a, b = functional.all_reduce_coalesced([x, x.cos()], "max", world)
    scattered = functional.reduce_scatter_tensor(gathered * 2, "sum", 0, world)
    return scattered + 0, functional.broadcast(a * b, 1, world) + 0


@program
def unused_and_repeated(x):
    """Nothing reads the first three, and the next two are alike."""
    dist.all_reduce(x * 5)
    dist.barrier()
    functional.wait_tensor(functional.all_reduce(x, "min", dist.group.WORLD))
    a, b = x.clone(), x.clone()
    dist.all_reduce(a)
    dist.all_reduce(b)
    return a + b


@program
def results_in_another_order(x):
    first, second = x + 1, x * 7
    dist.all_reduce(first)
    with torch.no_grad(), torch.autocast("cpu"):
        dist.all_reduce(second)
    return second, first


@program
def literals(x):
    count = torch.tensor([1.0])
    dist.all_reduce(count)
    return x * count + functional.all_reduce(torch.tensor([3.0]), "sum", dist.group.WORLD)


@program
def no_result(x):
    dist.barrier()


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()


def counted(function, *arguments):
    """The result, the arguments as the call has left them, and how many collectives it made."""
    before, arguments = collectives_so_far(), [x.clone() for x in arguments]
    return function(*arguments), arguments, collectives_so_far() - before


def shard(seed):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(SIZE * seed + dist.get_rank()))


def compare(name):
    eager, before = PROGRAMS[name], collectives_so_far()
    fast = fuser.compile(eager, (shard(0),))
    assert collectives_so_far() == before
    # An uncompiled rank pairs off with a compiled one only if both make the very same calls.
    for seed, compiled_ranks in enumerate([(0, 1), (0,), (1,)]):
        mine = fast if dist.get_rank() in compiled_ranks else eager
        torch.testing.assert_close(counted(mine, shard(seed)), counted(eager, shard(seed)))
    return [each["op"].rpartition(".")[2] for each in fast.plan.to_dict()["fallbacks"]]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_compiled_rank_makes_the_calls_of_an_eager_one(name, on_each_rank):
    for fallbacks in on_each_rank(compare, name):
        assert fallbacks
        if name == "unused_and_repeated":
            assert fallbacks == ["allreduce", "barrier", "all_reduce", "allreduce", "allreduce"]


def any_length(x):
    whole, part, y = x.repeat(SIZE, 1), torch.empty_like(x), torch.empty_like(x)
    dist.all_gather_into_tensor(whole, x + 1)
    dist.reduce_scatter_tensor(part, whole.sin())
    sent = dist.isend(part, other())
    dist.recv(y, other())
    sent.wait()
    return functional.all_gather_tensor(y, 0, dist.group.WORLD) * whole


def across_sizes():
    fast = fuser.compile(any_length)
    with mock.patch.object(pytorch, "new_fake_mode", wraps=pytorch.new_fake_mode) as traces:
        for rows in 4, 6, 3, 9, 1, 4:
            x = torch.randn(rows, 6) + dist.get_rank()
            torch.testing.assert_close(counted(fast, x), counted(any_length, x))
    return traces.call_count


def test_collectives_follow_sizes_that_are_not_traced_again(on_each_rank):
    assert on_each_rank(across_sizes) == [3] * SIZE  # the first size, symbols, and a size of 1


def saving(folder):
    fast = fuser.compile(all_reduce, (shard(0),))
    with pytest.raises(fuser.FuserError, match=r"torch\.distributed"):
        fast.save(folder / f"{dist.get_rank()}.fuser")


def test_a_plan_that_communicates_is_not_saved(on_each_rank, tmp_path):
    on_each_rank(saving, tmp_path)
    assert not list(tmp_path.iterdir())


@torch.no_grad()
def through_torch_compile():
    fast = torch.compile(ParallelMlp(*(whole := whole_mlp())[::2]), backend="fuser")
    for rows in 5, 3, 7:
        result, (x,), count = counted(fast, torch.randn(rows, 16))
        torch.testing.assert_close((result, count), (whole(x), 1))


def test_the_backend_keeps_collectives_too(on_each_rank):
    on_each_rank(through_torch_compile)


class Wide(nn.Sequential):
    """It fills several of DDP's buckets, and Dynamo cuts the graph at each."""

    def __init__(self):
        super().__init__(nn.Linear(6, 600), nn.Linear(600, 600), nn.GELU(), nn.Linear(600, 512))

    def forward(self, x):
        return super().forward(x).square().mean()


def data_parallel():
    torch.manual_seed(0)
    model = Wide()
    twin, before = copy.deepcopy(model), len(plans())
    fast = torch.compile(DistributedDataParallel(twin, bucket_cap_mb=1), backend="fuser")
    for run in DistributedDataParallel(model), fast:
        run(shard(0)).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (twin, model)))
    return len(plans()) - before


@pytest.mark.slow
def test_the_backend_gives_eagers_gradients_under_ddp(on_each_rank):
    assert min(on_each_rank(data_parallel)) > 1


def whole_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))


@torch.no_grad()
def tensor_parallel(freeze):
    model = ParallelMlp(*(whole := whole_mlp())[::2])
    fast = fuser.compile(model, freeze=freeze)
    for rows in 5, 5, 3, 7, 9:
        result, (x,), count = counted(fast, torch.randn(rows, 16))
        torch.testing.assert_close((result, count), (whole(x), 1))
        if dist.get_rank() == 0:  # one rank alone finds that its plan is stale, and traces again
            model.note = rows
    assert fuser.check(fast, (x,)).ok
    return [group["template"] for group in fast.plan.to_dict()["groups"]]


@pytest.mark.parametrize("freeze", [False, True])
def test_a_tensor_parallel_mlp_gives_the_whole_ones_result(freeze, on_each_rank):
    templates = ["matmul", "matmul", "fallback", "pointwise"]
    assert on_each_rank(tensor_parallel, freeze) == [templates] * SIZE


@torch.no_grad()
def in_subgroups():
    alone = [dist.new_group([rank]) for rank in range(SIZE)]
    model, x = ParallelMlp(*(whole := whole_mlp())[::2], alone[dist.get_rank()]), torch.randn(5, 16)
    fast = fuser.compile(model)
    torch.testing.assert_close(counted(fast, x)[::2], (whole(x), 0))
    for model.group in None, alone[other()]:  # a rank skips the calls of a group that it is not in
        torch.testing.assert_close(fast(x), model(x))


def test_a_collective_stays_in_its_group_and_follows_a_change_of_it(on_each_rank):
    on_each_rank(in_subgroups)


class Gathering(nn.Module):
    """It gathers a weight, and its first call leaves a cache behind."""

    def __init__(self):
        super().__init__()
        self.weight, self.positions = nn.Parameter(shard(0)), None

    def forward(self, x):
        if self.positions is None:
            self.positions = torch.arange(8.0)
        dist.all_reduce(x)
        weight = functional.all_gather_tensor(self.weight, 0, dist.group.WORLD)
        return F.linear(x, weight) + self.positions


@torch.no_grad()
def frozen_gather():
    fast, twin = fuser.compile(Gathering(), freeze=True), Gathering()
    for seed in range(2):
        torch.testing.assert_close(counted(fast, shard(seed)), counted(twin, shard(seed)))


def test_freezing_folds_no_collective(on_each_rank):
    on_each_rank(frozen_gather)


def refusal(name):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def sharded():
        return parallelize_module(nn.Linear(6, 4), init_device_mesh("cpu", (2,)), ColwiseParallel())

    models = {
        "DTensor": sharded,
        "names no source": lambda: dist.recv,
        "is_completed": lambda: lambda x: dist.all_reduce(x, async_op=True).is_completed(),
    }
    with pytest.raises(fuser.FuserError, match=name):
        fuser.compile(models[name](), fullgraph=True)(shard(0))


@pytest.mark.parametrize("name", ["DTensor", "names no source", "is_completed"])
def test_what_cannot_be_traced_is_not_one_plan(name, on_each_rank):
    on_each_rank(refusal, name)
