from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cli.test_commands import CHECKS, LAYER, Scaled, fuser
from tests.saved import version1
from tests.saved.editing import FIXTURES, VERSION_1


def results_of(file, *flags):
    fuser("run", file, "--output", "out.npz", *flags)
    return dict(np.load("out.npz"))


@pytest.mark.parametrize(
    ("file", "flags"),
    [
        (LAYER, ["--inputs", "in.npz"]),
        (FIXTURES / "signal.mil", []),
        (FIXTURES / "signal.mil", ["--weights", "random"]),
    ],
)
def test_a_build_runs_as_its_program_does(file, flags):
    assert "wrote built" in fuser("build", file, "-o", "built", *flags).stdout
    is_random = "random" in flags
    np.testing.assert_equal(results_of("built", *flags * (not is_random)), results_of(file, *flags))
    assert ("random weights" in fuser("run", "built").stdout) == is_random


def test_a_pt2_is_built_for_the_inputs_given():
    call, batch = ((torch.ones(7, 3), 2), {"gain": torch.ones(())}), {0: torch.export.Dim("batch")}
    sizes = {"x": batch, "power": None, "gain": None}
    torch.export.save(torch.export.export(Scaled(), *call, dynamic_shapes=sizes), "model.pt2")
    fuser("build", "model.pt2", "-o", "built", "--inputs", "in.npz")
    np.testing.assert_equal(*(results_of(f, "--inputs", "in.npz") for f in ("built", "model.pt2")))


def test_a_program_keeps_the_values_that_it_hides_from_passes():
    Path("p").write_text(
        "func.func @main() -> tensor<2xf32> {\n"
        "%x = util.unfoldable_constant dense<[1.5, -2.0]> : tensor<2xf32>\n"
        "%y = stablehlo.multiply %x, %x : tensor<2xf32>\nreturn %y : tensor<2xf32>\n}"
    )
    fuser("build", "p", "-o", "built")
    assert results_of("built")["arr_0"].tolist() == [2.25, 4]


def test_a_mil_fallback_is_saved_and_the_program_is_not_overwritten():
    Path("p").write_text(
        "program(1.3) { func main<ios18>(tensor<fp32, [5]> x) {\n"
        "tensor<fp32, [2]> top, tensor<int32, [2]> at = topk(x = x, k = int32(2));\n"
        "} -> (top, at); }"
    )
    assert "would replace the input" in fuser("build", "p", "-o", "p", status=2).stderr
    fuser("build", "p", "-o", "built")
    fuser("build", "built", "-o", "built")
    np.savez("in.npz", x=np.float32([3, 9, 1, 7, 5]))
    results = results_of("built", "--inputs", "in.npz")
    np.testing.assert_equal(results, {"top": [9, 7], "at": [1, 3]})


def test_every_command_takes_a_build():
    assert "float32[3, 11]" in fuser("run", VERSION_1).stdout
    assert "gfx942: " in fuser("explain", VERSION_1, "--target", "gfx942").stdout
    assert "ms a call" in fuser("bench", VERSION_1, "--tune", "off").stdout
    fuser("check", VERSION_1, "--tune", "off")


def test_the_inputs_choose_the_plan_and_a_rebuild_keeps_them_all():
    fuser("build", VERSION_1, "-o", "built", "--precision", "tf32", "--tune", "off")
    for batch in (2, 3, 4):
        (image, tokens), kwargs = version1.call(batch)
        np.savez("in.npz", tokens=tokens, mask=kwargs["mask"], image=image)
        result = fuser("run", "built", "--inputs", "in.npz", status=2 * (batch == 4))
        assert f"float32[{batch}, 11]" in result.stdout or "It was saved for" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", LAYER, "-o", "built"], "Pass --inputs"),
        (["build", CHECKS, "-o", "built"], "several entry points"),
        (["build", LAYER, "-o", "absent/built"], "folder does not exist"),
        (["build", VERSION_1, "-o", "built", "--partial"], "do not apply to a saved build"),
        (["run", "cut"], "cut: this saved build is damaged or cut off"),
    ],
)
def test_bad_requests(arguments, message):
    Path("cut").write_bytes(VERSION_1.read_bytes()[:-1])
    assert message in fuser(*arguments, status=2).stderr
    assert not Path("built").exists()
