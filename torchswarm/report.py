"""`python -m torchswarm.report DIRECTORY`: rebuild a run's report, or compare a sweep's runs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torchswarm.studies.errors import RunError
from torchswarm.studies.report import write_report, write_sweep_report
from torchswarm.studies.store.layout import RESULTS_ARCHIVE


def main(arguments: Sequence[str] | None = None) -> int:
    """Print the path of each report written, and return 1 if any directory gave no report."""
    parser = argparse.ArgumentParser(
        prog="python -m torchswarm.report",
        description="Rebuild a run's report, or compare a sweep's runs, from stored results.",
    )
    parser.add_argument(
        "directories", nargs="+", type=Path, metavar="DIRECTORY", help="the directory of a run or a sweep"
    )
    parser.add_argument("--compare", type=Path, metavar="OUTPUT", help="compare the given runs in OUTPUT")
    options = parser.parse_args(arguments)
    output_directories = [options.compare] if options.compare else options.directories
    exit_code = 0
    for directory in output_directories:
        try:
            if options.compare:
                report = write_sweep_report(directory, options.directories)
            elif (directory / RESULTS_ARCHIVE).exists():
                report = write_report(directory)
            else:
                report = write_sweep_report(directory)
        except (RunError, ValueError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            exit_code = 1
        else:
            print(report.html)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
