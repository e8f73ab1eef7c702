import ctypes
from pathlib import Path

import pytest
import torch

from fuser.compat import cuda


@pytest.mark.parametrize(
    "name",
    ["getCurrentRawStream", "beginAllocateCurrentStreamToPool", "endAllocateToPool", "releasePool"],
)
def test_pytorch_declares_the_private_function(name):
    """A CPU build lacks the functions, but has their stubs."""
    stubs = Path(torch.__file__).parent / "_C" / "__init__.pyi"
    assert f"def _cuda_{name}(" in stubs.read_text()


@pytest.mark.gpu
def test_a_failed_call_raises_and_leaves_no_error_behind():
    stream = cuda.new_stream(torch.device("cuda", 0))
    with pytest.raises(cuda.CudaError, match="StreamEndCapture"):
        cuda._call("StreamEndCapture", cuda.Handle(stream.cuda_stream), ctypes.byref(cuda.Handle()))
    assert cuda._function("GetLastError")() == 0
