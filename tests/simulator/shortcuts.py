"""What GPU tests change in fuser on the simulator, to save time. fuser knows nothing of it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module

# Repeats find races and steady a time. The simulator has neither, and two launches in a row
# already take the warps in both orders.
REPEATS = {
    "fuser.tuning.trial._RUNS": 2,
    "fuser.tuning.trial._RUNS_IF_IT_CAN_RACE": 2,
    "fuser.tuning.replays._REPLAYS": 2,
    "fuser.tuning.clock._REPLAYS": 1,
}


def repeat_less(monkeypatch):
    for name, count in REPEATS.items():
        monkeypatch.setattr(name, count)


def hide_the_simulator(monkeypatch):
    """PyTorch's CUDA ops are Python here, which a trace would take for the model's own."""
    ignored = import_module("fuser.guards.packages")._IGNORED
    monkeypatch.setattr("fuser.guards.packages._IGNORED", {*ignored, "simulated_ops", "host_ops"})


def lift_the_budget(monkeypatch):
    """It would be spent on simulating."""
    _change_default_effort(monkeypatch, seconds=3600)


def search_narrowly(monkeypatch):
    _change_default_effort(monkeypatch, for_products=2, for_others=2)


def _change_default_effort(monkeypatch, **fields):
    efforts = import_module("fuser.tuning.tuner").EFFORTS
    monkeypatch.setitem(efforts, "quick", replace(efforts["quick"], **fields))


class SharedWorker(contextlib.ExitStack):
    """One compile worker for many tests. Starting one costs as much as compiling two kernels."""

    def __init__(self):
        super().__init__()
        self._kind = import_module("fuser.runtime.compiler").Compiler
        self._ask = self._kind._ask
        self._compiler = self.enter_context(self._kind(target=None))  # a job names its own
        self._thread = self.enter_context(ThreadPoolExecutor(1))  # a worker belongs to a thread

    def serve(self, monkeypatch):
        def ask(_, job):
            return self._thread.submit(self._ask, self._compiler, job).result()

        monkeypatch.setattr(self._kind, "_ask", ask)
        monkeypatch.setattr("fuser.runtime.compiler._MOST_WORKERS", 1)
