import logging

import pytest
import torch

from fuser.backend.propagation import Propagation
from fuser.specialise.entry import Entry
from perf.workloads import tf32


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """At its limit Dynamo would quietly run PyTorch, and every comparison would pass."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def true_fp32():
    with tf32(False):
        yield


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The plan of each run of fuser's kernels. Dynamo may skip a frame, so there must be one."""
    plans, run = [], Entry.run

    def counted(bound, tensors):
        plans.append(bound.specialisation.plan)
        return run(bound, tensors)

    monkeypatch.setattr(Entry, "run", counted)
    yield plans
    assert plans, "fuser's kernels never ran"


@pytest.fixture
def nothing_runs(runs):
    """For a test in whose own process no plan should run."""
    yield
    assert not runs
    runs.append(None)


@pytest.fixture
def bindings(monkeypatch):
    """A list that grows each time a plan is given weights, and would record a CUDA graph."""
    made, bind = [], Entry.__init__

    def counted(*arguments):
        made.append(None)
        bind(*arguments)

    monkeypatch.setattr(Entry, "__init__", counted)
    return made


@pytest.fixture
def traces(monkeypatch):
    """A list that grows by one each time the backend traces a graph."""
    made, run = [], Propagation.run
    monkeypatch.setattr(Propagation, "run", lambda self: made.append(None) or run(self))
    return made


@pytest.fixture(autouse=True)
def no_failure_is_hidden(caplog):
    """PyTorch would run what the backend failed on, and every comparison would pass."""
    yield
    records = (record for record in caplog.get_records("call") if record.name == "fuser.backend")
    failures = [record for record in records if record.levelno >= logging.WARNING]
    assert not failures, "\n".join(map(caplog.handler.format, failures))
