"""Assembles a Markdown report from the files in the output directory, however incomplete they are."""

import contextlib
import getpass
import json
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from experiments.gpu_check.supervisor import REPOSITORY_ROOT, StageResult, get_log_path

TEST_OUTCOMES_FILE = "test_outcomes.jsonl"
WORKER_COUNT_FILE = "worker_count.txt"
NOT_STARTED = "not started"  # the outcome of a test that has only been collected

_MAX_LISTED_TESTS = 12
_MAX_LINE_LENGTH = 200  # characters of a line from a log or a failure


def get_section_path(output_directory: Path, stage_name: str) -> Path:
    return output_directory / f"{stage_name}.md"


def build_report(results: Sequence[StageResult], output_directory: Path) -> str:
    """Return the report of the stages in `results`, without the user's name or directories."""
    blocks = ["## torchswarm GPU check"]
    for result in results:
        section_path = get_section_path(output_directory, result.name)
        if section_path.exists():
            blocks.append(section_path.read_text(encoding="utf-8"))
        if result.name == "tests":
            blocks += ["### Tests", _summarize_tests(read_test_records(output_directory))]
    stage_lines = [f"- {describe_stage(result, output_directory)}" for result in results]
    blocks += ["### Stages", "\n".join(stage_lines)]
    return redact_user("\n\n".join(blocks))


def describe_stage(result: StageResult, output_directory: Path) -> str:
    """Return the stage's duration, and the last line of the log of each command that did not succeed."""
    failures = []
    for index, exit_code in enumerate(result.exit_codes):
        if exit_code == 0:
            continue
        reason = "timed out" if exit_code is None else f"exit code {exit_code}"
        failures.append(f"{reason} (`{read_last_line(get_log_path(output_directory, result.name, index))}`)")
    return f"{result.name}, {result.seconds:.0f} s: {'; '.join(dict.fromkeys(failures)) or 'completed'}"


def read_last_line(log_path: Path) -> str:
    last_line = log_path.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
    return redact_user(last_line)[:_MAX_LINE_LENGTH]


def read_test_records(output_directory: Path) -> list[dict[str, str]]:
    """Return the latest record of each test. Every process records all tests as not started."""
    path = output_directory / TEST_OUTCOMES_FILE
    if not path.exists():
        return []
    record_by_test: dict[str, dict[str, str]] = {}
    for line in path.read_text(encoding="utf-8").splitlines():
        with contextlib.suppress(json.JSONDecodeError):  # a killed process may leave a partial line
            record = json.loads(line)
            if record["outcome"] != NOT_STARTED or record["test"] not in record_by_test:
                record_by_test[record["test"]] = record
    return list(record_by_test.values())


def redact_user(text: str) -> str:
    """Replace the user's directories and name in `text` with placeholders."""
    placeholders = {REPOSITORY_ROOT: "<repository>", Path(sys.prefix): "<python>", Path.home(): "~"}
    for directory in sorted(placeholders, key=lambda path: len(path.parts), reverse=True):
        if directory != directory.parent:
            text = re.sub(rf"{re.escape(str(directory))}\b", placeholders[directory], text)
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "<user>", text)
    return text


def _summarize_tests(records: Sequence[dict[str, str]]) -> str:
    if not records:
        return "No test was collected."
    counts = Counter(record["outcome"] for record in records)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    failures = [record for record in records if record["outcome"] in ("failed", "unfinished")]
    if not failures:
        return summary

    lines = []
    for record in failures[:_MAX_LISTED_TESTS]:
        lines.append(f"{record['outcome']}: {record['test']}")
        lines += [f"    {line[:_MAX_LINE_LENGTH]}" for line in redact_user(record["message"]).splitlines()]
    if len(failures) > _MAX_LISTED_TESTS:
        lines.append(f"and {len(failures) - _MAX_LISTED_TESTS} more in {TEST_OUTCOMES_FILE}")
    return "\n".join([summary, "", "```text", *lines, "```"])
