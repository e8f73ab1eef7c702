import pytest

from tests.api.conftest import captures  # noqa: F401
from tests.serving import ranks
from tests.tuning.test_tuner import planned  # noqa: F401


@pytest.fixture(scope="session")
def on_each_rank(tmp_path_factory):
    with ranks.started(tmp_path_factory.mktemp("ranks")) as on_each:
        yield on_each
