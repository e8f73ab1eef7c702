import pytest

from fuser.frontends.aten import capturing


@pytest.fixture
def captures(monkeypatch):
    """A list that grows by one each time a model is traced, the first step of compiling it."""
    made, trace = [], capturing.pure_trace
    monkeypatch.setattr(capturing, "pure_trace", lambda *given: made.append(None) or trace(*given))
    return made
