import pytest
import torch

import fuser
from fuser.errors import FuserError
from fuser.frontends.aten import capture
from fuser.passes.precision import Precision
from fuser.runtime.executable import Executable
from fuser.runtime.interpreter import Interpreter
from fuser.runtime.schedule import make_schedule
from fuser.targets import INTERPRETER, TARGETS
from tests.planting import with_source_changed


def run_with_fault(old, new, target=INTERPRETER):
    x, y = torch.randn(2, 60)
    captured = capture(torch.add, (x, y), {})
    schedule = make_schedule(captured.graph, target, Precision(), set())
    backend = Interpreter(torch.device("cpu"), INTERPRETER)
    executable = Executable(with_source_changed(schedule, 0, old, new), backend, {}, ())
    return executable([x, y])[0]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("x1_ptr +", "x1_ptr + 1 +", "loads byte 240 of the 240 at x1_ptr"),
        ("x2_ptr +", "x2_ptr - 1 +", "loads byte -4 of the 240 at x2_ptr"),
        ("x1_ptr +", "x1_ptr + 64 +", "loads byte 256 of the 240 at x1_ptr"),  # all of it in x2
        ("out1_ptr +", "out1_ptr + 1 +", "stores byte 240 of the 240 at out1_ptr"),
    ],
)
def test_an_access_outside_its_own_tensor_is_refused(old, new, complaint):
    with pytest.raises(FuserError, match=complaint):
        run_with_fault(old, new)


def test_what_a_kernel_fails_to_write_is_poison():
    result = run_with_fault("column < 60", "column < 59")
    assert result.isnan().tolist() == [False] * 59 + [True]


def test_only_weights_may_be_read_before_the_wait():
    with pytest.raises(FuserError, match="loads before its wait, at x1_ptr"):
        run_with_fault("    gdc_wait()", "    tl.load(x1_ptr)\n    gdc_wait()", TARGETS["sm90"])


def launch_add(x, y, out):
    graph = capture(torch.add, (x, y), {}).graph
    (kernel,) = make_schedule(graph, INTERPRETER, Precision(), set()).kernels
    backend = Interpreter(torch.device("cpu"), INTERPRETER)
    backend.chain([backend.launch(kernel, [x, y, out])])()


def test_a_store_to_memory_that_is_also_read_is_refused():
    x, y = torch.randn(2, 8)
    with pytest.raises(FuserError, match="another parameter shares"):
        launch_add(x, y, x)


def test_a_false_promise_of_alignment_is_refused():
    with pytest.raises(FuserError, match="16-byte boundary"):
        launch_add(torch.randn(9)[1:], torch.randn(8), torch.empty(8))


def test_a_kernel_may_read_one_part_of_a_concatenation_and_write_another():
    def function(x, w):
        y = x @ w
        return torch.cat([y @ w, y], 1)

    x, w = torch.randn(2, 16, 16)
    torch.testing.assert_close(fuser.compile(function)(x, w), function(x, w))
