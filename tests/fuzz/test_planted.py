"""The fuzzer finds faults that are planted in the planner, without running a kernel."""

import contextlib
from types import SimpleNamespace

import pytest

from fuser.fusion import clusters, concatenations
from fuser.ir import inverse
from fuser.ir.bounds import ALWAYS
from fuser.passes import constants
from tests.fuzz.sweep import check_seed


def assert_found(complaint, seeds=range(1000)):
    with pytest.raises(AssertionError, match=complaint):
        for seed in seeds:
            check_seed(seed, kernels=False)


def test_an_inverse_of_a_point_outside_its_source(monkeypatch):
    monkeypatch.setattr(inverse, "inside", lambda *_: ALWAYS)
    with contextlib.ExitStack() as stack:
        inverse.invert.cache_clear()
        stack.callback(inverse.invert.cache_clear)
        assert_found("in the partition .* leaves")


def test_an_epilogue_that_needs_another_tiles_elements(monkeypatch):
    monkeypatch.setattr(clusters.Clusters, "_fits", lambda *_: True)
    assert_found("in the partition .* (is held at|spans programs)")


@pytest.mark.slow
def test_parts_written_to_the_wrong_place_in_a_concatenation(monkeypatch):
    usual = concatenations.ops.concat_parts
    monkeypatch.setattr(
        concatenations,
        "ops",
        SimpleNamespace(concat_parts=lambda node: [(part, 0) for part, _ in usual(node)]),
    )
    assert_found("in the partition .* is not in memory", range(5000))


def test_a_pass_that_changes_a_value(monkeypatch):
    monkeypatch.setattr(constants, "_neutral", lambda node: 2 if node.op == "mul" else None)
    assert_found("in fold_constants")
