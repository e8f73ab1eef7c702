"""The constants of the cost model, which `python -m perf fit` fits to measured times."""

import json
from dataclasses import dataclass
from pathlib import Path

# The constants of each target that has been fitted.
FITTED = Path(__file__).with_name("costs.json")


@dataclass(frozen=True)
class Costs:
    """What a GPU's data sheet does not say. The defaults are estimates."""

    launch_us: float = 1.5
    # What a loop step costs at the least: a round trip to memory, unless stages hide it.
    latency_us: float = 0.6
    # What each step of a pipelined loop spends on waiting for all its warps.
    barrier_us: float = 0.06
    # How much faster than memory the cache behind all processors is.
    cache_speedup: float = 2.5
    # Where two kinds of work overlap, the share of the shorter that still adds to the time.
    exposed: float = 0.25
    # Ordinary operations for each result of a contraction's epilogue, and for each softmax score.
    epilogue_ops: float = 20
    softmax_ops: float = 20


def fitted_costs() -> dict[str, Costs]:
    return {name: Costs(**fields) for name, fields in json.loads(FITTED.read_text()).items()}
