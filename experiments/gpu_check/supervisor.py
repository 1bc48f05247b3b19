"""Runs the stages of the check as child processes, each with a timeout."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[2]
_POLL_SECONDS = 0.05
_KILL_WAIT_SECONDS = 1.0  # a process that is blocked in a GPU driver may not exit even after SIGKILL


class Stage(NamedTuple):
    name: str
    commands: Sequence[Sequence[str]]  # run concurrently
    timeout_seconds: float


class StageResult(NamedTuple):
    name: str
    seconds: float
    exit_codes: list[int | None]  # of each command; None if the command timed out


def get_log_path(output_directory: Path, stage_name: str, command_index: int) -> Path:
    return output_directory / f"{stage_name}.{command_index}.log"


def run_stages(stages: Sequence[Stage], output_directory: Path, start_time: float) -> Iterator[StageResult]:
    """Run `stages` in order, and yield each result.

    A stage's deadline is `start_time`, on the monotonic clock, plus the timeouts of all stages up to and
    including that one. A stage therefore gets at least its own timeout, plus the unused time of earlier ones.
    """
    deadline = start_time
    for stage in stages:
        deadline += stage.timeout_seconds
        yield _run_stage(stage, output_directory, deadline)


def _run_stage(stage: Stage, output_directory: Path, deadline: float) -> StageResult:
    start_time = time.monotonic()
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for index, command in enumerate(stage.commands):
            processes.append(_start_process(command, get_log_path(output_directory, stage.name, index)))
        while time.monotonic() < deadline and any(process.poll() is None for process in processes):
            time.sleep(_POLL_SECONDS)
        exit_codes = [process.poll() for process in processes]
    finally:
        _kill_process_groups(processes)
    return StageResult(stage.name, time.monotonic() - start_time, exit_codes)


def _start_process(command: Sequence[str], log_path: Path) -> subprocess.Popen[bytes]:
    with log_path.open("wb") as log_file:
        return subprocess.Popen(
            command,
            cwd=REPOSITORY_ROOT,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _kill_process_groups(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Kill `processes` and their descendants, which would otherwise disturb the next stage's timings."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + _KILL_WAIT_SECONDS
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
