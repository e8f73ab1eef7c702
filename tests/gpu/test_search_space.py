"""Every value of every field of a config, as this GPU's search space offers them."""

import pytest

from fuser.errors import FuserError
from fuser.tuning.trial import Trial
from tests.running import Planned
from tests.search_space import PROBLEMS, covering_steps

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_config_is_right(name):
    planned = Planned(PROBLEMS[name].function, PROBLEMS[name].inputs("cuda"))
    backend, too_large = planned.backend, 0
    steps = covering_steps(planned.schedule)
    with backend.building():
        backend.prepare(kernel for step in steps for kernel in step.kernels)
        for step in steps:
            try:
                Trial(step.bundle, backend).verify(step)
            except FuserError as error:
                # Only the compiler can tell for sure that a tile is too large.
                assert "shared memory" in str(error), step.config
                too_large += 1
    assert too_large < len(steps) / 2
