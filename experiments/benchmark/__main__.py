"""Time torchswarm and its peers in one process, with equal dtypes, and print Markdown tables."""

import argparse
import csv
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import torch

from experiments.benchmark import report, timing
from experiments.benchmark.machine import describe_machine
from experiments.benchmark.precompile import precompile_contenders
from experiments.benchmark.suites import DEFAULT_CUDA_SUITES, SUITES
from experiments.benchmark.tables import Table

_METHOD_DESCRIPTION = (
    f"Each value comes from the fastest of at least {timing.MIN_CALL_COUNT} calls (fewer once they exceed "
    f"{timing.MAX_SECONDS:.0f} s in total) of the contender's fastest variant, excluding compilation. "
    "Speed-up is the fastest peer's time divided by torchswarm's. "
    'A peer marked "poly" uses polynomial sin and cos instead of its own.'
)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse_arguments(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: --device cuda needs a CUDA GPU, but torch.cuda.is_available() is False")
    selected_tables = _select_tables(arguments.suites, arguments.device, arguments.only)
    if not selected_tables:
        sys.exit(f"error: no table title or case label contains {arguments.only!r}")
    if not os.path.isdir(os.path.dirname(arguments.csv) or "."):
        sys.exit(f"error: the parent directory of --csv {arguments.csv} does not exist")
    _run_tables(selected_tables, arguments.device, arguments.csv)


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        choices=SUITES,
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: all; on CUDA, {', '.join(DEFAULT_CUDA_SUITES)})",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--only",
        default="",
        metavar="SUBSTRING",
        help="run only the cases whose table title or label contains SUBSTRING",
    )
    parser.add_argument(
        "--csv",
        default=os.devnull,
        metavar="FILE",
        help="also write every measurement and its fastest variant to FILE",
    )
    return parser.parse_args(argv)


def _select_tables(suite_names: Sequence[str], device: str, substring: str) -> list[tuple[str, Table]]:
    """Return (suite name, table) pairs that hold only the cases matching `substring`.

    An empty `suite_names` selects the default suites for `device`.
    """
    if not suite_names:
        suite_names = DEFAULT_CUDA_SUITES if device == "cuda" else list(SUITES)
    selected_tables = []
    for suite_name in suite_names:
        for table in SUITES[suite_name](device):
            cases = [case for case in table.cases if substring in f"{table.title} {case.label}"]
            if cases:
                selected_tables.append((suite_name, replace(table, cases=cases)))
    return selected_tables


def _run_tables(tables: Sequence[tuple[str, Table]], device: str, csv_path: str) -> None:
    """Measure every case. Each row is written to `csv_path`, and each table is printed, once complete."""
    all_cases = [case for _, table in tables for case in table.cases]
    with (
        open(csv_path, "w", newline="", encoding="utf-8") as csv_file,
        precompile_contenders(all_cases, device),
    ):
        writer = csv.writer(csv_file)
        writer.writerow(report.CSV_FIELDS)
        print(f"{describe_machine(device)}\n\n{_METHOD_DESCRIPTION}", flush=True)
        for suite_name, table in tables:
            rows = []
            for case in table.cases:
                _show_progress(f"{suite_name}: {case.label}")
                row = case.measure_row()
                rows.append(row)
                writer.writerows(report.build_csv_records(suite_name, table, row))
                csv_file.flush()
            _show_progress("")
            print(f"\n{report.format_markdown(table, rows)}", flush=True)


def _show_progress(text: str) -> None:
    """Overwrite the current line of stderr with `text`, if stderr is a terminal."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
