"""The timeouts, the partial results and the report of `experiments.gpu_check`."""

import getpass
import sys
import time
from pathlib import Path

import psutil
import pytest

from experiments.benchmark.tables import Case, Row, Table
from experiments.gpu_check import __main__ as gpu_check
from experiments.gpu_check import report, worker
from experiments.gpu_check.benchmarks import Benchmark, build_benchmarks
from experiments.gpu_check.supervisor import Stage, get_log_path, run_stages

_HANGING_SCRIPT = "echo '| partial row |' > \"$0\"; sleep 60 & echo $!; wait"
_SAMPLE_TESTS = """
import os, pathlib, pytest
def test_passes(): pass
def test_fails(): raise ValueError(f"no file in {pathlib.Path.home()}/data")
def test_skips(): pytest.skip()
def test_crashes(): os._exit(3)
def test_follows_crash(): pass
"""


def run_to_completion(stages: list[Stage], output_directory: Path) -> list:
    return list(run_stages(stages, output_directory, time.monotonic()))


def test_timeouts_sum_to_less_than_eight_minutes():
    assert sum(gpu_check.TIMEOUT_SECONDS.values()) < 8 * 60
    assert list(gpu_check.TIMEOUT_SECONDS) == ["machine", "tests", *build_benchmarks("cuda")]


def test_hang_and_crash_cost_only_their_stages(tmp_path):
    section_path = report.get_section_path(tmp_path, "hang")
    stages = [
        Stage("hang", [["sh", "-c", _HANGING_SCRIPT, str(section_path)]], 1),
        Stage("crash", [["sh", "-c", "echo illegal address; exit 3"]], 30),
        Stage("last", [["true"], ["true"]], 30),
    ]
    results = run_to_completion(stages, tmp_path)

    assert [result.exit_codes for result in results] == [[None], [3], [0, 0]]
    text = report.build_report(results, tmp_path)
    for expected in ("| partial row |", "timed out", "exit code 3 (`illegal address`)", "completed"):
        assert expected in text
    grandchild_id = int(get_log_path(tmp_path, "hang", 0).read_text())
    if psutil.pid_exists(grandchild_id):
        assert psutil.Process(grandchild_id).status() == psutil.STATUS_ZOMBIE


def test_table_is_saved_after_each_row(tmp_path, monkeypatch):
    def measure_row(case: Case) -> Row:
        if case.label == "second":
            raise KeyboardInterrupt
        return Row(case.label, {}, {})

    monkeypatch.setattr(Case, "measure_row", measure_row)
    table = Table("Title", "s", [Case("first", {}), Case("second", {})])
    with pytest.raises(KeyboardInterrupt):
        worker.run_benchmark(Benchmark(table), tmp_path / "table.md")
    assert "| first " in (tmp_path / "table.md").read_text()


def test_second_pytest_process_continues_after_crash(tmp_path):
    test_path = tmp_path / "test_sample.py"
    test_path.write_text(_SAMPLE_TESTS)
    command = [
        *(sys.executable, "-m", "pytest", "-p", "experiments.gpu_check.pytest_plugin"),
        *(f"--gpu-check-output={tmp_path}", f"--rootdir={tmp_path}", str(test_path)),
    ]
    results = run_to_completion([Stage("tests", [command, command], 300)], tmp_path)

    outcomes = [record["outcome"] for record in report.read_test_records(tmp_path)]
    assert outcomes == ["passed", "failed", "skipped", "unfinished", "passed"]
    text = report.build_report(results, tmp_path)
    assert "2 passed" in text
    assert "ValueError: no file in ~/data" in text
    assert "unfinished: test_sample.py::test_crashes" in text


def test_user_name_is_redacted_only_as_a_word(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    text = "/scratch/ada/x, pytest-of-ada, torchinductor_ada, adaptive"
    assert report.redact_user(text) == "/scratch/<user>/x, pytest-of-<user>, torchinductor_<user>, adaptive"


def test_output_directory_must_be_empty(tmp_path):
    (tmp_path / "report.md").touch()
    with pytest.raises(SystemExit, match="is not empty"):
        gpu_check.main(["--output", str(tmp_path)])


def test_missing_gpu_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(worker.torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(worker, "disable_first_use_check", lambda: None)
    with pytest.raises(SystemExit, match="finds no CUDA GPU"):
        worker.main("machine", "cuda", tmp_path)
