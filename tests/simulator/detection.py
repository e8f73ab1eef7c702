"""Tells a test whether its GPU is the simulator."""

import functools

import torch


@functools.cache
def is_simulated():
    return torch.cuda.is_available() and torch.cuda.get_device_name().startswith("Simulated")


def repeats(on_hardware):
    """Repeating a launch finds races, which the simulator has none of. It runs one both ways."""
    return min(on_hardware, 2) if is_simulated() else on_hardware
