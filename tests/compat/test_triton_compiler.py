"""`ast_source` and `kernel_from_binary` run in every test of the compiler."""

import subprocess
import sys

import pytest

from fuser.compat.triton_compiler import compiler_settings


def test_a_variable_that_changes_binaries_is_among_the_settings(monkeypatch):
    monkeypatch.setenv("DISABLE_LLVM_OPT", "1")
    assert "DISABLE_LLVM_OPT" in dict(compiler_settings())


@pytest.mark.slow
def test_a_worker_does_not_import_pytorch():
    script = "import sys, fuser.runtime.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
