"""The most that a GPU is seen to do: the ceilings of its roofline."""

import statistics
from collections.abc import Callable

import torch

from fuser.report.timing import burst_times_ms


def measure_roofs(device: str, dtype: torch.dtype, side: int = 8192) -> dict[str, float]:
    """The rates of PyTorch's product of two square matrices, and of a copy that no cache holds."""

    def seconds(call: Callable[[], object]) -> float:
        return statistics.median(burst_times_ms(call, torch.device(device))) / 1e3

    source = torch.randn(8, side, side, dtype=dtype, device=device)
    copy = torch.empty_like(source)
    product = seconds(lambda: torch.mm(source[0], source[1], out=copy[0]))
    return {
        "roof_flops_per_second": 2 * side**3 / product,
        "roof_bytes_per_second": 2 * source.nbytes / seconds(lambda: copy.copy_(source)),
    }
