"""Compare torchswarm's default policy search with a tuned, fully compiled JAX search, in Markdown tables."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from experiments.benchmark import report
from experiments.benchmark.machine import describe_machine
from experiments.policy_search import throughput
from experiments.policy_search.cases import CASES, SearchCase

_TABLE_NAMES = ("rate", "target", "startup")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse_arguments(argv)
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: --device cuda needs a CUDA GPU, but torch.cuda.is_available() is False")
    if importlib.util.find_spec("jax") is None:
        sys.exit("error: the comparison needs JAX, which the `peers` extra installs")
    cases = [case for case in CASES if arguments.only in throughput.format_label(case.build_workload(device))]
    if not cases:
        sys.exit(f"error: no case label contains {arguments.only!r}")
    if arguments.chart is not None and not arguments.chart.parent.is_dir():
        sys.exit(f"error: the parent directory of --chart {arguments.chart} does not exist")
    if arguments.tune:
        _print_tuned_cases(cases, arguments)
        return

    print(describe_machine(device), flush=True)
    workloads = [case.build_workload(device) for case in cases]
    table_names = arguments.tables or _TABLE_NAMES
    if "rate" in table_names:
        table = throughput.build_rate_table("Whole policy searches", workloads)
        rows = [case.measure_row() for case in table.cases]
        print(f"\n{throughput.format_rate_table(table, rows)}", flush=True)
    if "target" in table_names or arguments.chart is not None:
        _report_learning(cases, arguments)
    if "startup" in table_names:
        table = throughput.build_first_call_table(workloads[:1])
        print(f"\n{report.format_markdown(table, [case.measure_row() for case in table.cases])}")


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.policy_search", description=__doc__)
    parser.add_argument(
        "tables", nargs="*", choices=_TABLE_NAMES, help="the tables to measure (default: all)"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--only", default="", metavar="SUBSTRING", help="run only the cases whose label contains SUBSTRING"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw return against seconds in FILE")
    parser.add_argument(
        "--seeds", type=_parse_count, default=5, help="searches per method and budget (default: %(default)s)"
    )
    parser.add_argument(
        "--max-seconds",
        type=float,
        default=1.0,
        help="try no larger budget after a median search of this duration (default: %(default)s)",
    )
    group = parser.add_argument_group("tuning")
    group.add_argument("--tune", action="store_true", help="tune JAX, and print the lines of cases.CASES")
    group.add_argument(
        "--populations",
        type=_parse_population,
        nargs="+",
        default=[16, 8, 32, 64, 128],
        metavar="COUNT",
        help="the populations to try (default: %(default)s)",
    )
    group.add_argument(
        "--candidates",
        type=_parse_count,
        default=16,
        help="new settings per population and budget (default: %(default)s)",
    )
    return parser.parse_args(argv)


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _parse_population(text: str) -> int:
    population = _parse_count(text)
    if population % 2:
        raise argparse.ArgumentTypeError(f"mirrored sampling needs an even population, not {population}")
    return population


def _print_tuned_cases(cases: Sequence[SearchCase], arguments: argparse.Namespace) -> None:
    from experiments.policy_search.tuning import tune_case  # imports JAX

    for case in cases:
        strategy = tune_case(
            case, arguments.device, arguments.populations, arguments.candidates, arguments.max_seconds
        )
        print(case._replace(strategy=strategy).format_source(), flush=True)


def _report_learning(cases: Sequence[SearchCase], arguments: argparse.Namespace) -> None:
    from experiments.policy_search import learning  # imports JAX

    curves_by_case = {
        case: learning.measure_curves(case, arguments.device, arguments.seeds, arguments.max_seconds)
        for case in cases
    }
    print(f"\n{learning.format_target_table(curves_by_case)}", flush=True)
    if arguments.chart is not None:
        from experiments.charts import DPI  # imports Matplotlib
        from experiments.policy_search.chart import draw_return_chart

        draw_return_chart(curves_by_case).savefig(arguments.chart, dpi=DPI)


if __name__ == "__main__":
    main()
