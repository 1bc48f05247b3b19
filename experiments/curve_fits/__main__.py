"""Time batches of curve fits on one core, and print Markdown tables. The peers need the `peers` extra."""

import argparse
import os

import torch

from experiments.benchmark.report import format_grid
from experiments.curve_fits.comparison import compare_libraries
from experiments.curve_fits.models import CASES
from experiments.curve_fits.scaling import measure_whole_calls


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.curve_fits", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*CASES, "scaling"], help="by default, all")
    parts = parser.parse_args().parts or [*CASES, "scaling"]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # before JAX starts its threads
    torch.set_num_threads(1)

    rows = [compare_libraries(CASES[name]) for name in parts if name in CASES]
    if rows:
        print(format_grid([list(rows[0]), *(list(row.values()) for row in rows)]), end="\n\n", flush=True)
    if "scaling" in parts:
        print(format_grid(measure_whole_calls()))


if __name__ == "__main__":
    main()
