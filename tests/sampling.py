"""Splits a sweep into a quick sample and a slow remainder."""

import pytest


def sampled(cases, *, every):
    """Parameters for a test, all marked `slow` but one in `every`."""
    return [
        pytest.param(c, marks=[pytest.mark.slow] * bool(n % every)) for n, c in enumerate(cases)
    ]
