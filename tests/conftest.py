import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.simulator import shortcuts
from tests.simulator.detection import is_simulated

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
os.environ["FUSER_CHECK_MEMORY"] = "1"


def pytest_sessionstart(session):
    """A runner that has lost its GPU must not pass by skipping everything."""
    options = session.config.option
    asks_for_a_gpu = re.search(r"(?<!not )\bgpu\b", options.markexpr) and not options.collectonly
    if asks_for_a_gpu and not torch.cuda.is_available():
        pytest.exit("-m gpu needs a GPU, and PyTorch sees none", pytest.ExitCode.TESTS_FAILED)


def pytest_collectstart():
    """For each test file anew, since importing PyTorch's operator samples loads another profile."""
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Deselects what was not asked for or has no GPU, so that a skip always means something."""
    options = config.option
    left_out = set() if "slow" in options.markexpr else {"slow"}
    if not torch.cuda.is_available() and not (options.collectonly and "gpu" in options.markexpr):
        left_out.add("gpu")
    if not is_simulated():
        left_out.add("simulator")

    for item in items:
        if item.get_closest_marker("slow_on_cpu") and not item.get_closest_marker("gpu"):
            item.add_marker("slow")

    def is_wanted(item):
        return not any(mark.name in left_out for mark in item.iter_markers())

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("hardware")) and is_simulated():
        pytest.skip(f"it needs a real GPU for {mark.args[0]}")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """One for the whole run, so that parallel processes compile each kernel once."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
        torch.set_num_threads(1)
    os.environ["FUSER_CACHE_DIR"] = str(folder / "cache")


@pytest.fixture(scope="module")
def shared_worker():
    with shortcuts.SharedWorker() as worker:
        yield worker


@pytest.fixture(autouse=True)
def shortcuts_on_the_simulator(request):
    if not (request.node.get_closest_marker("gpu") and is_simulated()):
        yield
        return
    tuning = request.node.get_closest_marker("default_tuning")
    with pytest.MonkeyPatch.context() as monkeypatch:
        shortcuts.repeat_less(monkeypatch)
        shortcuts.hide_the_simulator(monkeypatch)
        if not (tuning and tuning.kwargs.get("budget", True)):
            shortcuts.lift_the_budget(monkeypatch)
        if not tuning:
            shortcuts.search_narrowly(monkeypatch)
            request.getfixturevalue("shared_worker").serve(monkeypatch)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's programs, which is not part of the repository."""
    default = Path(__file__).parents[2] / "shared"
    folder = Path(os.environ.get("FUSER_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent; FUSER_TEST_DATA names where it is")
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test that takes this runs in the interpreter, and again under `pytest -m gpu`."""
    return torch.empty(0, device=request.param).device
