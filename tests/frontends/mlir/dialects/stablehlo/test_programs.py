"""Other people's StableHLO programs, on generated kernels."""

import runpy

import numpy as np
import pytest

import fuser

# A corpus program that does not pass, by file name, with the reason.
KNOWN_FAILURES = {}
SLICES = 12


def passes(path):
    compiled = fuser.compile(fuser.read(path).with_checks())
    verdicts = compiled().verdicts
    assert not compiled.plan.to_dict()["fallbacks"]
    return bool(verdicts) and all(verdict.passed() for verdict in verdicts)


@pytest.mark.parametrize(
    "part", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SLICES))]
)
def test_corpus(shared, part):
    paths = sorted((shared / "corpus" / "stablehlo").glob("*.mlir"))[part::SLICES]
    failures = [path.name for path in paths if not passes(path)]
    assert paths
    assert failures == [path.name for path in paths if path.name in KNOWN_FAILURES]


@pytest.mark.parametrize("case", ["cnn_nhwc", "encoder", "mobilebert"])
def test_exports(shared, case):
    folder = shared / "exports" / f"{case}_stablehlo"
    compiled = fuser.compile(folder / "program.mlir")
    results = compiled(*np.load(folder / "inputs.npz").values())
    tolerance = float((folder / "tolerance").read_text())
    for result, expected in zip(results, np.load(folder / "expected.npz").values(), strict=True):
        assert np.linalg.norm(result.numpy() - expected) <= tolerance * np.linalg.norm(expected)
    assert not compiled.plan.to_dict()["fallbacks"]


@pytest.mark.slow
def test_mobilebert_passes_its_own_checks(shared):
    assert passes(shared / "programs" / "mobilebert.stablehlo.mlir")


@pytest.mark.slow
def test_mobilebert_needs_about_as_few_launches_as_its_pytorch_twin(shared):
    workloads = runpy.run_path(shared / "yardstick" / "workloads.py")
    twin = fuser.explain(*workloads["build"]("mobilebert_tf32", "meta"), precision="tf32")
    plan = fuser.explain(shared / "programs" / "mobilebert.stablehlo.mlir", precision="tf32")
    assert plan.launches <= 1.1 * twin.launches
