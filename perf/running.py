"""Takes measurements one after another, each in its own process, and saves each as it comes."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perf import provenance, results
from perf.contenders import CONTENDERS
from perf.files import read_json
from perf.processes import run_python
from perf.results import Measurement
from perf.serving import CACHES
from perf.workloads import WORKLOADS

_KEPT_OUTPUT = 3000


@dataclass(frozen=True)
class Runner:
    """Takes measurements on one device, into one file."""

    device: str
    output: Path
    # The limit for each process.
    seconds: float
    warm_start: bool = True
    new_shapes: bool = True
    # Files whose results for a peer may be used instead of measuring it again.
    reusable: Sequence[Path] = ()

    def run(self, workloads: Sequence[str], contenders: Sequence[str]) -> list[Measurement]:
        """The measurements that were asked for, as judged beside all that the file holds."""
        asked, held = [], []
        for workload in workloads:
            for contender in (c for c in contenders if CONTENDERS[c].suits(WORKLOADS[workload])):
                print(f"{workload}: {contender}", file=sys.stderr)
                asked.append(self._taken(workload, contender))
                held = results.record(self.output, asked[-1])
                if asked[-1].failure:
                    print(asked[-1].failure, file=sys.stderr)
        return [each for each in held if any(map(each.is_like, asked))]

    def blank(self, workload: str, contender: str) -> Measurement:
        return Measurement(workload, contender, **provenance.stamp(self.device))

    def _taken(self, workload: str, name: str) -> Measurement:
        taken = self.blank(workload, name)
        if taken.is_peer and (stored := results.stored_like(taken, self.reusable)):
            return stored
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for extent in self._extents(workload, name):
                taken = replace(taken, **self._measured(taken, extent, Path(folder)))
                if taken.failure:
                    break
                results.record(self.output, taken)
        return taken

    def _extents(self, workload: str, name: str) -> list[str]:
        """The processes of `perf.measuring` that one measurement takes."""
        contender, varies = CONTENDERS[name], WORKLOADS[workload].inputs_of_length
        wanted = {
            "whole": True,
            "warm": self.warm_start and contender.compiles,
            "load": self.warm_start and not contender.is_peer,
            "lengths": self.new_shapes and varies and contender.for_any_size,
        }
        return [extent for extent, is_wanted in wanted.items() if is_wanted]

    def _measured(self, blank: Measurement, extent: str, folder: Path) -> dict[str, Any]:
        """Every cache is in `folder`, so the first process there starts cold, and the next warm."""
        reply = folder / f"{extent}.json"
        arguments = [blank.workload, blank.contender, self.device, extent, str(reply)]
        caches = {name: str(folder / name.lower()) for name in CACHES}
        ended = run_python(["-m", "perf.measuring", *arguments], self.seconds, caches)
        how = "ran out of time" if ended.status is None else f"ended with status {ended.status}"
        failure = None if ended.status == 0 else f"It {how}.\n{ended.output[-_KEPT_OUTPUT:]}"
        return read_json(reply) | {"failure": failure}
