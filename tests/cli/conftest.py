import numpy as np
import pytest

from tests.cli.test_commands import GAIN, X


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", gain=GAIN, x=X)
