"""Shares the tests among several pytest processes, and saves each test's outcome as soon as it is known."""

import json
from collections.abc import Generator
from pathlib import Path

import pytest

from experiments.gpu_check.report import NOT_STARTED, TEST_OUTCOMES_FILE
from experiments.gpu_check.work_queue import claim_item

_MAX_MESSAGE_LINES = 4  # of a failure


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu-check-output", type=Path, help="the output directory of experiments.gpu_check")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_OutcomeRecorder(config.getoption("--gpu-check-output")))


class _OutcomeRecorder:
    """Appends records to a JSON Lines file. A test's last record holds its outcome."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._index_by_test: dict[str, int] = {}
        self._running_test: str | None = None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._save_outcome(report.nodeid, "failed", _summarize_failure(report))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # torch is imported only now, because the tests' conftest.py first sets environment variables.
        import torch

        from experiments.gpu_check.device_state import disable_first_use_check

        torch.set_num_threads(1)  # there is already one process per core
        disable_first_use_check()
        for index, item in enumerate(session.items):
            self._index_by_test[item.nodeid] = index
            self._save_outcome(item.nodeid, NOT_STARTED)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._running_test = None
        if claim_item(self._output_directory / "test_queue", self._index_by_test[item.nodeid]):
            self._running_test = item.nodeid
            self._save_outcome(item.nodeid, "unfinished")
        else:
            item.add_marker(pytest.mark.skip("another process runs this test"))
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        from experiments.gpu_check.device_state import is_context_corrupted

        if report.nodeid != self._running_test:
            return
        if report.failed:
            self._save_outcome(report.nodeid, "failed", _summarize_failure(report))
            if is_context_corrupted():  # the other processes run the remaining tests
                pytest.exit(f"{report.nodeid} corrupted the CUDA context", pytest.ExitCode.INTERRUPTED)
        elif report.skipped or report.when == "call":
            self._save_outcome(report.nodeid, report.outcome)

    def _save_outcome(self, test_id: str, outcome: str, message: str = "") -> None:
        record = {"test": test_id, "outcome": outcome, "message": message}
        with (self._output_directory / TEST_OUTCOMES_FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def _summarize_failure(report: pytest.CollectReport | pytest.TestReport) -> str:
    """Return the first lines of the exception, which pytest prefixes with "E"."""
    lines = report.longreprtext.splitlines()
    exception_lines = [line[1:].strip() for line in lines if line.startswith("E ")]
    return "\n".join([line for line in exception_lines or lines if line][:_MAX_MESSAGE_LINES])
