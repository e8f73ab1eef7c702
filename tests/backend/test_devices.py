"""Graphs that use the CPU beside a GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fuser.backend.partition import Partition
from tests.backend.checking import check, compiled, tensors_of

MIXED = {
    "read": lambda x, step, n: x * step.sqrt() + torch.tensor(2.0),
    "returned": lambda x, step, n: (x * step, step.sqrt()),
    "changed": lambda x, step, n: x.sin() * step.add_(1),
    "with a number": lambda x, step, n: (x.sin(), step * n),
    "moved down": lambda x, step, n: x.sum().cpu() + step,
    "moved up": lambda x, step, n: (x * (torch.arange(4) * step).to(x.device)).exp().cpu() + 1,
}


def arguments():
    return torch.ones(3, 4, device="cuda"), torch.ones(()), 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", MIXED)
def test_the_cpus_work_is_left_to_pytorch(name, runs):
    check(MIXED[name], arguments, dynamic=True)
    assert all(plan.schedule.target.is_gpu for plan in runs)


@pytest.mark.parametrize("name", MIXED)
def test_a_gpus_partition_gives_nothing_to_the_cpu(name, monkeypatch, nothing_runs):
    """That would make each call wait. Tensors are fake here, so PyTorch stands in for the plans."""
    given = []

    def unfused(partition, inputs):
        versions = {x: x._version for x in tensors_of(inputs)}
        results = partition.in_pytorch(inputs)
        given.extend([*results, *(x for x in versions if x._version != versions[x])])
        return results

    monkeypatch.setattr(Partition, "fused", unfused)
    with FakeTensorMode(allow_non_fake_inputs=True):
        actual = compiled(MIXED[name], dynamic=True)(*arguments())
        expected = MIXED[name](*arguments())
    assert [t.device for t in tensors_of(actual)] == [t.device for t in tensors_of(expected)]
    assert given and all(tensor.is_cuda for tensor in given)
