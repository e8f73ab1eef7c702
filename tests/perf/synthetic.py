"""Results that no GPU gave, for testing what reads results."""

from dataclasses import replace

from perf import results
from perf.results import Measurement

BLANK = Measurement("resnet50", "fuser", {"gpu": "A"}, {"torch": "1"}, "c", "d", "2001-01-01")


def measured(contender, error=1e-3, eager_error=1e-3, ms=1.0, **more):
    fields = {"error": error, "eager_error": eager_error, "ms": ms, "bursts_ms": [ms, 1.1 * ms]}
    return replace(BLANK, contender=contender, **fields | more)


def recorded(path, *measurements):
    for each in measurements:
        results.record(path, each)
    return results.load(path)
