"""The benchmark's command line, and the tables and CSV records that it writes."""

import csv
import math
from dataclasses import replace

import pytest
import torch

from experiments.benchmark import report, timing
from experiments.benchmark.__main__ import main
from experiments.benchmark.contenders.variants import ElapsedTime, load_entry_point
from experiments.benchmark.suites import SUITES
from experiments.benchmark.tables import TORCHSWARM, Case, Contender, Row, Table
from experiments.benchmark.timing import Timing
from experiments.benchmark.workloads import RolloutWorkload


def make_fake_variant(*durations):
    """Return a variant whose successive calls report `durations`, in seconds."""

    def prepare_call():
        remaining_durations = iter(durations)
        return lambda: ElapsedTime(next(remaining_durations))

    return prepare_call


def prepare_failing_call():
    raise ValueError("first line\nsecond line")


@pytest.fixture
def _register_fake_suite(monkeypatch):
    """Add the suite "fake", whose contenders report fixed durations, fail, or are not installed."""
    fake_variants = {
        "fake_torchswarm": {"": make_fake_variant(9.0, 2.0, 3.0)},
        "fake_peer": {
            "slow": make_fake_variant(8.0, 8.0, 8.0),
            "failing": prepare_failing_call,
            "fast": make_fake_variant(7.0, 6.0, 5.0),
        },
    }

    def load_fake_entry_point(entry_point):
        if entry_point in fake_variants:
            return lambda _workload: fake_variants[entry_point]
        return load_entry_point(entry_point)

    monkeypatch.setattr(timing, "load_entry_point", load_fake_entry_point)
    monkeypatch.setattr(timing, "MIN_SECONDS", 0)
    monkeypatch.setattr(timing, "MAX_SECONDS", math.inf)
    monkeypatch.setattr(timing, "COOLDOWN_SECONDS", 0)

    workload = RolloutWorkload(1)
    contenders = {
        TORCHSWARM: Contender("fake_torchswarm", workload),
        "peer": Contender("fake_peer", workload),
        "missing": Contender("missing.build_variants", workload),
    }
    cases = [Case("kept", contenders), Case("dropped", contenders)]
    monkeypatch.setitem(SUITES, "fake", lambda _device: [Table("Fake", "s", cases)])


def test_markdown_matches_expected_text():
    missing_timing = Timing(errors=("no module",), is_installed=False)
    failed_timing = Timing(errors=("ValueError: no",))
    rows = [
        Row(
            "one",
            timings={TORCHSWARM: Timing(2), "a": Timing(9), "b": Timing(5)},
            values={TORCHSWARM: 4500, "a": 1000, "b": 1800},
        ),
        Row(
            "two",
            timings={TORCHSWARM: Timing(4.0), "a": Timing(1.0), "b": missing_timing},
            values={TORCHSWARM: 0.25, "a": 1},
        ),
        Row("three", timings={TORCHSWARM: failed_timing, "a": Timing(3.0)}, values={"a": 1 / 3}),
    ]
    table = Table("Title", "per s", [], "Note.")
    assert report.format_markdown(table, rows).splitlines() == [
        "### Title (per s)",
        "",
        "Note.",
        "",
        "| case  | torchswarm |     a |             b | speed-up |",
        "| ----- | ---------: | ----: | ------------: | -------: |",
        "| one   |      4,500 | 1,000 |         1,800 |     2.5× |",
        "| two   |       0.25 |     1 | not installed |    0.25× |",
        "| three |     failed | 0.333 |             – |        – |",
        "",
        "- b: no module",
        "- three, torchswarm: ValueError: no",
    ]
    assert "|  2,700 |" in report.format_markdown(replace(table, summary="excess"), rows)


def test_markdown_adds_speedup_without_polynomial_peers():
    seconds = {TORCHSWARM: 2.0, "a": 8.0, "a, poly": 3.0}
    row = Row("one", {column: Timing(value) for column, value in seconds.items()}, seconds)
    header, _, body = report.format_markdown(Table("Title", "s", []), [row]).splitlines()[2:]
    assert header.endswith("| speed-up | without poly |")
    assert body.endswith("|     1.5× |           4× |")


@pytest.mark.usefixtures("_register_fake_suite")
def test_main_reports_shortest_call_of_fastest_variant(tmp_path, capsys):
    csv_path = tmp_path / "measurements.csv"
    main(["fake", "--only", "kept", "--csv", str(csv_path)])

    output = capsys.readouterr().out
    assert "| kept |          2 |    5 | not installed |     2.5× |" in output
    assert "- kept, peer: failing: ValueError: first line\n" in output
    assert "dropped" not in output

    records = csv.DictReader(csv_path.read_text(encoding="utf-8").splitlines())
    fields = ("contender", "seconds", "variant", "speedup")
    assert [tuple(record[field] for field in fields) for record in records] == [
        (TORCHSWARM, "2.0", "", "2.5"),
        ("peer", "5.0", "fast", ""),
        ("missing", "", "", ""),
    ]


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["--device", "cuda"], "needs a CUDA GPU"),
        (["--only", "nothing"], "no table title or case"),
        (["--csv", "missing/measurements.csv"], "does not exist"),
    ],
)
def test_invalid_argument_exits_with_one_line_error(argv, expected_message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=rf"^error: [^\n]*{expected_message}[^\n]*$"):
        main(argv)
