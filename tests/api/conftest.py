import pytest

from fuser.frontends import aten
from fuser.frontends.aten.symbolic import SymbolicTrace


@pytest.fixture
def captures(monkeypatch):
    """A list that grows by one each time a model is captured, the first step of compiling it."""
    made = []

    def counted(capture):
        return lambda *arguments: made.append(None) or capture(*arguments)

    monkeypatch.setattr(aten, "capture", counted(aten.capture))
    monkeypatch.setattr(SymbolicTrace, "__init__", counted(SymbolicTrace.__init__))
    return made
