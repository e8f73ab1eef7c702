"""Whether fuser's results have got worse between two runs. Its peers' are not judged."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.table import Table

from fuser.errors import FuserError
from perf.results import Measurement, latest
from perf.tables import table_of

# For figures that are taken once: the share, and the amount, that a rise must both exceed.
_NOISE = {
    "start_seconds": ("cold start", 0.3, 2.0),
    "warm_start_seconds": ("warm start", 0.3, 1.0),
    "load_seconds": ("load", 0.3, 1.0),
    "new_shape_median": ("new shape", 0.3, 0.2),
    "peak_bytes": ("peak memory", 0.1, 32e6),
}


@dataclass(frozen=True)
class Comparison:
    """One contender's results on one workload in two runs, and what got worse."""

    workload: str
    contender: str
    gpu: str | None
    before: Measurement | None
    after: Measurement | None
    regressions: list[str]


def compare(old: list[Measurement], new: list[Measurement], tolerance: float) -> list[Comparison]:
    """The latest of each, on the GPUs of `new`. Only a change of time is held to `tolerance`."""
    gpus, known = {each.gpu for each in new}, {each.gpu for each in old if not each.is_peer}
    if unknown := gpus - known:
        raise FuserError(
            f"there are no earlier results of fuser's on {_listed(unknown)}"
            + (f", only on {_listed(known)}" if known else ""),
            remedy="Times from different GPUs cannot be compared. To make the new results this "
            "GPU's baseline, commit their file to perf/results/.",
        )
    before, after = (
        {(m.workload, m.contender, m.gpu): m for m in latest(run) if not m.is_peer}
        for run in ([each for each in old if each.gpu in gpus], new)
    )
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return [
        Comparison(*k, *pair, list(_regressions(*pair, tolerance))) for k, pair in pairs.items()
    ]


def _regressions(
    before: Measurement | None, after: Measurement | None, tolerance: float
) -> Iterator[str]:
    if after is None:
        yield "vanished"
    elif not after.counts:
        yield "wrong" if after.right is False else "failed"
    elif before and before.counts:
        if after.ms and after.usual_ms[0] > before.usual_ms[1] * (1 + tolerance):
            yield "slower"
        for field, (name, share, amount) in _NOISE.items():
            was, now = getattr(before, field), getattr(after, field)
            if was and now and now - was > max(share * was, amount):
                yield f"{name} x{now / was:.2f}"


def changed_versions(comparisons: list[Comparison]) -> list[str]:
    """A change of time may be a library's, and not fuser's."""
    changes = {
        f"{library} {was} -> {now}"
        for each in comparisons
        if each.before and each.after
        for library, was in each.before.versions.items()
        if (now := each.after.versions.get(library)) != was
    }
    return sorted(changes)


def comparisons_table(comparisons: list[Comparison]) -> Table:
    return table_of(map(_row, comparisons))


def _row(each: Comparison) -> dict[str, object]:
    was, now = (m.ms if m and m.counts else None for m in (each.before, each.after))
    return {
        "workload": each.workload,
        "contender": each.contender,
        "gpu": each.gpu,
        "against": (each.before.commit or each.before.source_digest) if each.before else "nothing",
        "ms before": f"{was:.4g}" if was else "",
        "ms after": f"{now:.4g}" if now else "",
        "change": f"{now / was - 1:+.1%}" if was and now else "",
        "regression": ", ".join(each.regressions),
    }


def _listed(gpus: set[str | None]) -> str:
    return " and ".join(sorted(gpu or "the CPU" for gpu in gpus))
