"""Other people's MIL programs, on generated kernels."""

import runpy

import numpy as np
import pytest
import torch

import fuser


def test_the_classifier(shared):
    folder = shared / "exports" / "classifier_mil"
    compiled = fuser.compile(folder / "program.mil")
    result = compiled(*np.load(folder / "inputs.npz").values()).numpy()
    (expected,) = np.load(folder / "expected.npz").values()
    tolerance = float((folder / "tolerance").read_text())
    assert np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected)
    assert not compiled.plan.to_dict()["fallbacks"]


@pytest.mark.slow
def test_the_classifier_needs_about_as_few_launches_as_its_pytorch_twin(shared):
    workloads = runpy.run_path(shared / "yardstick" / "workloads.py")
    twin = fuser.explain(*workloads["build"]("tiny_classifier", "cpu"), freeze=True)
    assert fuser.explain(shared / "programs" / "classifier.mil").launches <= 1.1 * twin.launches


def test_the_corpus_plans(shared):
    plans = [fuser.explain(path) for path in (shared / "corpus" / "mil").glob("*.mlmodelc")]
    fallbacks = {entry["op"] for plan in plans for entry in plan.to_dict()["fallbacks"]}
    assert fallbacks == {"lstm", "topk"}


@pytest.mark.parametrize("name", ["silero-vad-unified-v6.0.0", "unified_palette_4bit"])
def test_a_voice_detector_hears_nobody_in_faint_noise(shared, results_of, name):
    program = fuser.read(shared / "corpus" / "mil" / f"{name}.mlmodelc")
    inputs = [torch.randn(argument.shape) * 1e-3 for argument in program.arguments]
    results = fuser.compile(program)(*inputs)
    assert results[0].item() < 0.2
    for result, expected in zip(results, results_of(program, *inputs), strict=True):
        assert (result - expected).norm() <= 2e-2 * expected.norm()
