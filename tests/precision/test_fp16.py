from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import fuser
from fuser.cli import app
from fuser.ir.nodes import Attention, Contract, Reduce
from perf.workloads import narrow_v_diffusion, seeded
from tests.running import relative_error


def written_bytes(plan):
    groups = (group for step in plan.schedule.steps for group in step.bundle)
    return sum(node.nbytes for group in groups for node in group.outputs)


def assert_halves_the_activations(model, inputs=None):
    half, tf32 = (
        fuser.explain(model, inputs, freeze=True, precision=each) for each in ("fp16", "tf32")
    )
    assert half.launches <= tf32.launches
    assert written_bytes(half) < 0.6 * written_bytes(tf32)
    for node in half.schedule.graph:
        if isinstance(node, Attention) or (isinstance(node, Contract) and node.uses_tensor_cores):
            assert node.source.dtype == torch.float16
        if isinstance(node, Contract | Reduce):
            assert node.dtype == torch.float32


@pytest.mark.slow_on_cpu
def test_a_narrow_v_diffusion_is_close_to_fp32(device):
    model, inputs = seeded(partial(narrow_v_diffusion, 8, 24), str(device), torch.float32)
    result = fuser.compile(model, tune="off", precision="fp16")(*inputs)
    assert result.dtype == torch.float32
    assert relative_error(result, model.cpu()(*(x.cpu() for x in inputs))) < 1e-2


@pytest.mark.slow
def test_a_narrow_v_diffusion_stores_half_the_bytes():
    assert_halves_the_activations(
        *seeded(partial(narrow_v_diffusion, 8, 24), "meta", torch.float32)
    )


def test_the_linalg_export_is_close_to_its_expected_result(shared):
    folder = shared / "exports" / "vdiffusion_linalg"
    (expected,) = np.load(folder / "expected.npz").values()
    fast = fuser.compile(folder / "program.mlir", precision="fp16")
    result = fast(*np.load(folder / "inputs.npz").values())
    assert relative_error(result, torch.from_numpy(expected)) < 2e-3


@pytest.mark.slow
def test_the_linalg_program_stores_half_the_bytes(shared):
    path = shared / "programs" / "v_diffusion.linalg.mlir"
    assert_halves_the_activations(fuser.read(path, weights="random", partial=True))


def test_statistics_may_exceed_the_range_of_fp16(device):
    conv = partial(nn.Conv2d, 16, 16, 3, padding=1)
    model = nn.Sequential(conv(), nn.GroupNorm(1, 16), conv()).to(device)
    x = torch.randn(2, 16, 12, 20, device=device) * 3000
    assert relative_error(fuser.compile(model, precision="fp16")(x), model(x)) < 2e-3
    assert fuser.check(model, (x,), precision="fp16").ok


def test_check_reports_an_activation_that_overflows(device):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)).to(device)
    x = torch.full((16, 32), 1e6, device=device)
    assert not fuser.check(model, (x,), tune="off", precision="fp16").ok


def test_results_and_what_only_they_need_are_not_rounded(device):
    def layers(x, w):
        hidden = F.linear(x, w)
        last = F.linear(hidden / 4096, w)
        return hidden, last * last.sum(0)

    x, w = torch.full((32, 64), 256.0, device=device), torch.full((64, 64), 256.0, device=device)
    assert all(map(torch.equal, fuser.compile(layers, precision="fp16")(x, w), layers(x, w)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_types_are_left_alone(dtype):
    def layers(x, w):
        hidden = F.linear(x, w)
        return F.linear(F.layer_norm(hidden, [512]), w) + hidden

    case = layers, (torch.empty(512, 512, dtype=dtype, device="meta"),) * 2
    assert fuser.explain(*case, precision="fp16").sources() == fuser.explain(*case).sources()


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
@pytest.mark.parametrize("command", ["run", "explain", "check"])
def test_the_commands_take_it(command, precision, tmp_path):
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 16))
    torch.export.save(torch.export.export(model, (torch.randn(8, 32),)), tmp_path / "model.pt2")
    arguments = [command, str(tmp_path / "model.pt2"), "--precision", precision]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
