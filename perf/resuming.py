"""A pytest plugin that resumes a run test by test, from the journal named in `PROOF_JOURNAL`.

Tests that passed are left out. Those that failed or never ended go last, so a hang blocks nothing.
"""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from perf.files import JOURNAL

_STARTED, _PASSED = "started", "passed"


class Journal:
    """A file with a line for each test that starts, and for each that passes or skips."""

    def __init__(self, config: pytest.Config) -> None:
        self._path, self._failed = Path(os.environ[JOURNAL]), set[str]()
        # xdist's workers must all collect the same tests, so they use what its controller read.
        given = getattr(config, "workerinput", None)
        self._is_worker = given is not None
        self._path.touch()
        self._lines: list[str] = given[JOURNAL] if given else self._path.read_text().splitlines()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[JOURNAL] = self._lines

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        seen = Counter(self._lines)
        left = (item for item in items if not seen[f"{_PASSED} {item.nodeid}"])
        items[:] = sorted(left, key=lambda item: seen[f"{_STARTED} {item.nodeid}"])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(_STARTED, nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed.add(report.nodeid)
        elif report.when == "teardown" and report.nodeid not in self._failed:
            self._write(_PASSED, report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._lines:
            session.exitstatus = pytest.ExitCode.OK

    def _write(self, event: str, test: str) -> None:
        if not self._is_worker:
            with self._path.open("a") as journal:
                print(event, test, file=journal)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(config))
