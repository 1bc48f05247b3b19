"""Run one suite and print its tables. Needs the `peers` extra, and for `policies` also `environments`."""

import argparse
import importlib

SUITE_NAMES = ("tuning", "constrained", "noisy", "policies")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITE_NAMES)
    parser.add_argument("--trials", type=int, help="number of trials per problem (default: set by the suite)")
    parser.add_argument("--methods", nargs="+", help="methods to run (default: all methods of the suite)")
    arguments = parser.parse_args()

    suite = importlib.import_module(f"experiments.stated.{arguments.suite}")
    method_names = arguments.methods or list(suite.METHODS)
    unknown_names = [name for name in method_names if name not in suite.METHODS]
    if unknown_names:
        parser.error(f"unknown --methods {', '.join(unknown_names)}; choose from {', '.join(suite.METHODS)}")

    methods = {name: suite.METHODS[name] for name in method_names}
    trial_count = arguments.trials or suite.DEFAULT_TRIAL_COUNT
    for table in suite.generate_tables(methods, trial_count):
        print(table.to_string(float_format="{:.4g}".format), end="\n\n")


if __name__ == "__main__":
    main()
