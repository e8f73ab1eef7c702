import pytest

import fuser


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fuser"


@pytest.fixture
def reloaded(path):
    def save_and_load(fast, **options):
        fast.save(path)
        return fuser.load(path, **options)

    return save_and_load
