import re
import subprocess
import sys

import pytest

from examples import cuda_graph, lora, new_shapes, tensor_parallel, threads


def assert_close_to_pytorch(printed):
    errors = re.findall(r"from PyTorch by (\S+)", printed)
    assert errors and max(map(float, errors)) < 1e-4


@pytest.mark.parametrize(
    "example", [threads, new_shapes, pytest.param(cuda_graph, marks=pytest.mark.gpu)]
)
def test_it_agrees_with_pytorch(example, capsys):
    example.main()
    assert_close_to_pytorch(capsys.readouterr().out)


def test_lora(capsys):
    lora.main()
    assert_close_to_pytorch(printed := capsys.readouterr().out)
    assert "lawyer: 0 new kernels" in printed and "unmerged: 0 new kernels" in printed


@pytest.mark.slow
def test_tensor_parallel():
    printed = subprocess.check_output([sys.executable, tensor_parallel.__file__], text=True)
    assert_close_to_pytorch(printed)
    assert "allreduce" in printed
