import pytest

from fuser.runtime.interpreter import Interpreter
from fuser.specialise import devices
from fuser.targets import TARGETS, target_of
from tests.api.conftest import captures  # noqa: F401


@pytest.fixture
def built(monkeypatch):
    """The keys of all kernels that are loaded. On the CPU they are sm90's, in the interpreter."""
    keys = set()

    def counting(kind):
        class Counting(kind):
            def launch(self, kernel, tensors):
                keys.add(kernel.key)
                return super().launch(kernel, tensors)

        return Counting

    gpu, cpu = counting(devices.Gpu), counting(Interpreter)
    monkeypatch.setattr(
        devices, "target_of", lambda d: TARGETS["sm90"] if d.type == "cpu" else target_of(d)
    )
    monkeypatch.setattr(devices, "Gpu", lambda d, t: (cpu if d.type == "cpu" else gpu)(d, t))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "card")
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    return keys
