"""Whole linalg programs, on generated kernels."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import fuser
from fuser.frontends.read import read_entries
from tests.frontends.mlir.test_reading import survives_damage

FIXTURES = Path(__file__).parents[4] / "fixtures"
# The test functions of the corpus that do not pass, with the reason.
KNOWN_FAILURES = {
    "matmul_2048x512x1024_f32_f32": "expects the rounding of a one-by-one sum in fp32",
    "matmul_3456x1024x2048_f16_f16": "expects the rounding of a one-by-one sum in fp16",
}
SLICES = 4


def templates(plan):
    assert not plan.to_dict()["fallbacks"]
    return Counter(group["template"] for group in plan.to_dict()["groups"])


def test_matmul_bias_and_residual_are_one_kernel():
    path = FIXTURES / "matmul_bias_residual.mlir"
    weight, bias = torch.randn(320, 320).half() / 18, torch.randn(320).half()
    large = torch.empty(2, 4096, 320, dtype=torch.float16, device="meta")
    plan = fuser.explain(path, (large, weight, bias, large.clone()))
    assert plan.launches == 1 and templates(plan) == {"matmul": 1}
    x, skip = torch.randn(2, 2, 19, 320).half()
    expected = x.float() @ weight.float() + bias + skip
    torch.testing.assert_close(fuser.compile(path)(x, weight, bias, skip), expected.half())


def test_attention_whose_max_has_a_floor_and_skips_nans_is_one_kernel():
    q, k, v = torch.randn(5, 4), torch.randn(4, 7).abs(), torch.randn(7, 3)
    q[1, 0], q[2, 0] = torch.nan, -torch.inf
    compiled = fuser.compile(FIXTURES / "attention_2022.mlir")
    torch.testing.assert_close(compiled(q, k, v), (q @ k).softmax(1) @ v, equal_nan=True)
    assert templates(compiled.plan) == {"attention": 1}


@pytest.mark.parametrize("rounds", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_damaged_programs_raise_only_fuser_errors(tmp_path, rounds):
    def written(text):
        (tmp_path / "program.mlir").write_text(text)
        return tmp_path / "program.mlir"

    survives_damage(written, (FIXTURES / "attention_2022.mlir").read_text(), rounds)


@pytest.mark.parametrize("case", ["encoder", "vdiffusion"])
def test_exports(shared, case):
    folder = shared / "exports" / f"{case}_linalg"
    compiled = fuser.compile(fuser.read(folder / "program.mlir").with_checks())
    results = compiled(*np.load(folder / "inputs.npz").values()).results
    tolerance = float((folder / "tolerance").read_text())
    for result, expected in zip(results, np.load(folder / "expected.npz").values(), strict=True):
        assert np.linalg.norm(result.numpy() - expected) <= tolerance * np.linalg.norm(expected)
    assert templates(compiled.plan)["attention"]


def passes(program):
    compiled = fuser.compile(program.with_checks())
    verdicts = compiled().verdicts
    assert not compiled.plan.to_dict()["fallbacks"]
    return bool(verdicts) and all(verdict.passed() for verdict in verdicts)


@pytest.mark.parametrize(
    "part", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SLICES))]
)
def test_corpus(shared, part):
    paths = sorted((shared / "corpus" / "linalg").glob("*.mlir"))[part::SLICES]
    programs = [program for path in paths for program in read_entries(path)]
    tests = [program for program in programs if not program.arguments]
    assert tests
    assert {test.entry for test in tests if not passes(test)} <= KNOWN_FAILURES.keys()


@pytest.fixture
def v_diffusion(shared):
    return fuser.read(shared / "programs" / "v_diffusion.linalg.mlir", partial=True)


@pytest.mark.slow
def test_v_diffusion_has_a_kernel_for_each_conv_norm_and_attention(v_diffusion):
    counts = templates(fuser.explain(v_diffusion))
    assert (counts["conv"], counts["attention"]) == (110, 18)
    # The norms, the text's normalisation, and the mean at which the file stops.
    assert counts["group_norm"] + counts["rows"] <= 68 + 2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_v_diffusion_builds(v_diffusion, target):
    assert fuser.explain(v_diffusion, target=target).build()
