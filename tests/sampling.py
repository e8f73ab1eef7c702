"""Splits a sweep into a quick sample and a slow remainder."""

import pytest


def sampled(cases, *, every):
    """Parameters for a test, all marked `slow` but one in `every`."""
    return [
        pytest.param(c, marks=[pytest.mark.slow] * bool(n % every)) for n, c in enumerate(cases)
    ]


def quick(cases, *chosen):
    """Parameters for a test, of which only the `chosen` are quick in the interpreter."""
    assert set(chosen) <= set(cases)
    return [pytest.param(c, marks=[pytest.mark.slow_on_cpu] * (c not in chosen)) for c in cases]
