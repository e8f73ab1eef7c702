"""fuser as users install it. Its dependencies are those of this environment."""

import ast
import os
import site
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
USER = """
import sys
import torch
import fuser

assert fuser.__file__.startswith(sys.argv[1]), fuser.__file__
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Softmax(1))
x = torch.randn(4, 8)
torch.testing.assert_close(fuser.compile(model)(x), model(x))
assert all(each.tensor_cores for each in fuser.explain(model, (x,), precision="tf32").build())
"""


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    """`build` makes it from an sdist, so that is checked too."""
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def last_commit(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(last_commit, marks=pytest.mark.slow)])
def test_an_installed_copy_runs_a_model_and_a_program_file(source, tmp_path):
    home = tmp_path / "installed"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", home
    output_of(*pip, source(tmp_path))
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(home)}}
    output_of(sys.executable, "-c", USER, home, **outside)
    output_of(home / "bin/fuser", "run", FIXTURES / "signal.mil", "--output", "out.npz", **outside)
    assert (tmp_path / "out.npz").exists()

    def files(folder):
        return {p.relative_to(folder) for p in folder.rglob("*.*") if p.suffix != ".pyc"}

    assert files(home / "fuser/templates") == files(ROOT / "templates")
    assert (home / "fuser/py.typed").exists()
    (installed,) = distributions(path=[str(home)])
    assert installed.entry_points.select(group="torch_dynamo_backends", name="fuser")


def requirements():
    listed = ProjectMetadata(str(ROOT), PluginManager()).core.dependencies
    return {each.name: each.specifier for each in map(Requirement, listed)}


@pytest.mark.parametrize("present", [None, "triton", "triton-rocm"])
def test_it_asks_for_the_triton_that_pytorch_brought(present, tmp_path, monkeypatch):
    if present:
        record = tmp_path / f"{present.replace('-', '_')}-3.6.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {present}\nVersion: 3.6.0\n")
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    ((name, versions),) = (each for each in requirements().items() if "triton" in each[0])
    assert name == (present or "triton")
    assert all(version in versions for version in ("3.6.0", "3.7.0", "3.7.1", "3.8.0"))


def test_it_asks_for_all_that_it_imports():
    imported = set()
    for path in ROOT.glob("fuser/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    asked = {name.removesuffix("-rocm") for name in requirements()}
    from_the_onnx_extra = {"onnx", "google"}  # the second is its protobuf
    assert imported - sys.stdlib_module_names - {"fuser"} - from_the_onnx_extra <= asked


def test_importing_it_and_every_help_load_nothing_heavy():
    script = """
import sys
from typer.main import get_command
from fuser.cli import app

for command in [[], *([name] for name in get_command(app).commands)]:
    app([*command, "--help"], standalone_mode=False)
print(*sys.modules)
"""
    words = set(output_of(sys.executable, "-c", script, cwd=ROOT).split())
    assert "--target" in words
    assert words.isdisjoint({"jinja2", "lark", "networkx", "numpy", "sympy", "torch", "triton"})
