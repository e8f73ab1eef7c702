import ast
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from fuser.cli import app
from fuser.runtime.cache import Cache

ROOT = Path(__file__).parents[2]
LAYER, CHECKS = (
    ROOT / "tests" / "fixtures" / name for name in ("layer.mlir", "self_checking.mlir")
)
X, GAIN = np.linspace(-1, 1, 12, dtype="f4").reshape(4, 3), np.float32(0.5)


def fuser(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "please report" not in result.stderr
    return result


def negation(type, argument="%x", name="@main"):
    body = f"%y = stablehlo.negate {argument} : {type}\nreturn %y : {type}"
    return f"func.func {name}({argument}: {type}) -> {type} {{\n{body}\n}}\n"


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fuser", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "explain" in result.stdout
    assert "torch" not in result.stderr


def test_run_takes_named_or_numbered_arrays():
    np.savez("numbered.npz", X.astype(">f4"), GAIN)
    logits = X @ np.array([[1, -2], [0.5, 3], [-1.5, 0.25]]) + [1, -2]
    for inputs in ("in.npz", "numbered.npz"):
        result = fuser("run", LAYER, "--inputs", inputs, "--output", "out.npz")
        assert "arr_0: float32[4, 2]" in result.stdout
        assert "seeded" not in result.output
        expected = torch.from_numpy(logits / 2).softmax(1)
        np.testing.assert_allclose(np.load("out.npz")["arr_0"], expected, rtol=1e-5)


def test_seeded_inputs_are_owned_up_to_and_repeat():
    Path("p").write_text(negation("tensor<3xf32>"))
    first, second = fuser("run", "p"), fuser("run", "p")
    assert "seeded inputs" in first.stdout
    assert first.stdout == second.stdout


def test_bfloat16_travels_as_float32():
    Path("p").write_text(negation("tensor<2xbf16>"))
    np.savez("in.npz", np.float32([1.5, -3]))
    fuser("run", "p", "--inputs", "in.npz", "--output", "out.npz")
    assert np.load("out.npz")["arr_0"].tolist() == [-1.5, 3]


def test_run_evaluates_every_test_function():
    lines = fuser("run", CHECKS, status=1).stdout.splitlines()
    assert lines[1].endswith("self_checking.mlir:4:3: check.expect_eq_const passed")
    assert "only within the floor of 1e-05" in lines[3]
    assert "FAILED: 1 of 2" in lines[5]
    assert lines[6] == "3 functions: 2 passed, 1 failed, 0 could not run"
    fuser("run", CHECKS, "--entry", "exact")


def test_an_unsupported_test_function_does_not_stop_the_others():
    Path("p").write_text(CHECKS.read_text().replace("stablehlo.multiply", "stablehlo.unheard_of"))
    result = fuser("run", "p", status=2)
    assert "stablehlo.unheard_of" in result.stderr
    assert "1 passed, 1 failed, 1 could not run" in result.stdout


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "holds 1 arrays (x), but the program takes 2"),
        ({"x": X, "scale": GAIN}, "Name the arrays after the arguments"),
        ({"x": X.T, "gain": GAIN}, "layer.mlir:7:3: the argument x: float32[?, 3] was given"),
        ({"x": X, "gain": 0.5}, "was given float64[]"),
        ({"x": X, "gain": "text"}, "was given <U4"),
        ({"x": X, "gain": {}}, "cannot be read as an .npz"),
    ],
)
def test_bad_inputs_leave_the_output_file_alone(arrays, message):
    np.savez("in.npz", **arrays)
    Path("out.npz").write_text("earlier")
    result = fuser("run", LAYER, "--inputs", "in.npz", "--output", "out.npz", status=2)
    assert message in result.stderr
    assert (result.stdout, Path("out.npz").read_text()) == ("", "earlier")


def test_a_write_that_fails_leaves_the_output_file_alone(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    Path("out.npz").write_text("earlier")
    monkeypatch.setattr("fuser.cli.arrays.np.save", full_disk)
    result = fuser("run", LAYER, "--inputs", "in.npz", "--output", "out.npz", status=2)
    assert "out.npz: cannot be written: No space" in result.stderr
    assert Path("out.npz").read_text() == "earlier"
    assert {path.name for path in Path().iterdir()} == {"in.npz", "out.npz"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.mlir"], "absent.mlir: cannot be read"),
        (["run", LAYER], "Pass --inputs"),
        (["run", LAYER, "--inputs", LAYER], "cannot be read as an .npz"),
        (["run", LAYER, "--output", "absent/out.npz"], "folder does not exist"),
        (["run", CHECKS, "--output", "out.npz"], "--entry"),
        (["run", "in.npz"], "a file of NumPy arrays"),
        (["run", LAYER, "--precision", "fp4"], "tf32"),
        (["explain", CHECKS], "several entry points"),
        (["explain", CHECKS, "--entry", "exact", "--target", "sm1"], "sm80, sm89"),
    ],
)
def test_bad_requests(arguments, message):
    assert message in fuser(*arguments, status=2).stderr


def test_explain_prints_only_json_to_stdout():
    flags = ["--inputs", "in.npz", "--target", "gfx942", "--json", "--dump", "kernels"]
    plan = json.loads(fuser("explain", LAYER, *flags).stdout)
    assert (plan["target"], plan["fallbacks"]) == ("gfx942", [])
    assert "stablehlo.dot_general" in plan["groups"][0]["ops"]
    assert len(list(Path("kernels").glob("*.py"))) == plan["unique_kernels"]


def test_explain_builds():
    assert "built 1 kernels for sm90" in fuser("explain", CHECKS, "--entry=exact", "--build").stdout


def test_a_cut_off_file_needs_partial():
    Path("p").write_text(negation("tensor<3xf32>")[:-10])
    assert "p:3:" in fuser("explain", "p", status=2).stderr
    result = fuser("explain", "p", "--partial")
    assert "cut off" in result.stderr
    assert "1 launches" in result.stdout


def test_no_text_of_a_program_or_of_its_path_becomes_code():
    nasty = r"\22\22\22\0Aimport marker\0A\0D#'''{{marker}}"
    type = "tensor<2xf32>"
    path = Path('"""\nimport marker\n#.mlir')
    path.write_text(
        f'util.global private @"{nasty}" = dense<[1.0, 2.0]> : {type}\n'
        f'func.func @"f{nasty}"(%marker.x-1: {type}) -> {type} {{\n'
        f'%w = util.global.load @"{nasty}" : {type} loc("{nasty}")\n'
        f"%y = stablehlo.add %marker.x-1, %w : {type}\nreturn %y : {type}\n}}\n"
    )
    fuser("explain", path, "--dump", "kernels")
    (kernel,) = Path("kernels").iterdir()
    for node in ast.walk(ast.parse(kernel.read_text())):
        assert "marker" not in (getattr(node, "name", None), getattr(node, "id", None))
    fuser("run", path)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)

    def forward(self, x, power, *, gain):
        return {"y": self.linear(x).pow(power) * gain}


def test_a_pt2_runs_at_any_size_it_was_exported_for():
    model, batch = Scaled(), {"x": {0: torch.export.Dim("batch")}, "power": None, "gain": None}
    exported = torch.export.export(
        model, (torch.ones(7, 3), 2), {"gain": torch.ones(())}, dynamic_shapes=batch
    )
    torch.export.save(exported, "model.pt2")
    fuser("run", "model.pt2", "--inputs", "in.npz", "--output", "out.npz")
    expected = model(torch.from_numpy(X), 2, gain=0.5)["y"].detach()
    np.testing.assert_allclose(np.load("out.npz")["arr_0"], expected, rtol=1e-4)
    assert "float32[7, 2]" in fuser("explain", "model.pt2").stdout
    assert "do not apply" in fuser("run", "model.pt2", "--partial", status=2).stderr


def test_one_argument_takes_a_npy_or_any_one_array():
    Path("p").write_text(negation("tensor<2xf32>"))
    np.save("x.npy", np.float32([1.5, -3]))
    np.savez("x.npz", other=np.float32([1.5, -3]))
    for inputs in ("x.npy", "x.npz"):
        assert "-1.5 3" in fuser("run", "p", "--inputs", inputs).stdout
    assert "takes 2" in fuser("run", LAYER, "--inputs", "x.npy", status=2).stderr


def test_version():
    assert fuser("--version").stdout == f"fuser {version('fuser')}\n"


def test_check_names_ops_without_their_overloads():
    type = "!torch.vtensor<[2],f32>"
    body = f"%y = torch.aten.mul.Tensor %x, %x : {type}, {type} -> {type}\nreturn %y : {type}"
    Path("p").write_text(f"func.func @main(%x: {type}) -> {type} {{\n{body}\n}}\n")
    assert "ok       mul\n" in fuser("check", "p").stdout


def test_bench_reports_the_time_of_a_call():
    assert "ms a call" in fuser("bench", CHECKS, "--entry", "exact", "--device", "cpu").stdout


@pytest.mark.gpu
@pytest.mark.hardware("the profiler")
def test_bench_reports_each_kernel_on_a_gpu():
    assert " us " in fuser("bench", LAYER, "--inputs", "in.npz", "--tune", "off").stdout


def test_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    Cache().put("key", "value")
    assert f"{tmp_path}: 1 entries" in fuser("cache").stdout
    assert "0 entries" in fuser("cache", "--clear").stdout
    assert Path("in.npz").exists()
