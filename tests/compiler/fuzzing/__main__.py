"""The long form of the fuzzer, which `make fuzz` runs. Cases run in a child process, which may crash."""

import argparse
import collections
import os
import sys
import tempfile
import warnings

import torch

from tests.compiler.fuzzing.compositions import check_composition
from tests.compiler.fuzzing.databases import check_layer, check_operator
from tests.compiler.fuzzing.isolation import run_isolated

# By name: the function that checks one seed, and the default number of seeds.
SUITES = {
    "compositions": (check_composition, 800),
    "operators": (check_operator, 4000),
    "layers": (check_layer, 450),
}
FAILURES = ("mismatch", "crash")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.compiler.fuzzing", description=__doc__)
    parser.add_argument("--suite", choices=SUITES, help="run only this suite")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, help="the number of seeds in each suite")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    failure_count = 0
    for suite in [options.suite] if options.suite else SUITES:
        check, default_count = SUITES[suite]
        seeds = range(options.seed, options.seed + (options.count or default_count))
        counts = collections.Counter()
        for seed, outcome in run_isolated(check, seeds):
            counts[outcome.status] += 1
            if outcome.status in FAILURES:
                failure_count += 1
                command = f"--suite {suite} --seed {seed} --count 1"
                print(f"{outcome.status} in {outcome.name} ({command}): {outcome.detail}", flush=True)
        print(f"{suite}: {len(seeds)} seeds, {dict(counts)}", flush=True)
    return int(failure_count > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TORCHSWARM_CACHE"] = cache_directory  # these kernels are never used again
        sys.exit(main())
