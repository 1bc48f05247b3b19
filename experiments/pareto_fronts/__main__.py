"""Compares Pareto fronts and times with pymoo's and EvoX's, and prints Markdown tables."""

import argparse
import statistics

import numpy as np

import torchswarm as ts
from experiments.pareto_fronts import cases, generated, peers, quality, timing
from experiments.pareto_fronts.tables import format_header, format_row

_GENERATED_SIZES = ((2, 10), (2, 24), (3, 12), (3, 24), (5, 24))  # objectives and variables


def print_quality(arguments: argparse.Namespace) -> None:
    outcomes = peers.read_outcomes()
    comparisons = [
        quality.compare_case(case, evaluations, arguments.trials, outcomes)
        for evaluations in arguments.evaluations
        for case in cases.build_cases()
    ]
    print(quality.format_tables(comparisons))


def run_peers(arguments: argparse.Namespace) -> None:
    for evaluations in sorted(arguments.evaluations, reverse=True):
        peers.run_missing_trials(cases.build_cases(), list(peers.ALGORITHMS), evaluations, arguments.trials)


def print_generated_scores(arguments: argparse.Namespace) -> None:
    """Each trial has its own problems."""
    print(format_header(["objectives", "variables", "evaluations", "median score"]))
    for objective_count, dim in _GENERATED_SIZES:
        for evaluations in arguments.evaluations:
            scores = []
            for seed in range(arguments.trials):
                problems = generated.generate_problems(objective_count, dim, seed)
                swarm = ts.Swarm(
                    [(0, 1)] * dim,
                    objectives=objective_count,
                    runs=len(problems),
                    max_evaluations=evaluations // 2,
                )
                while not swarm.done:
                    pairs = zip(problems, swarm.ask().numpy(), strict=True)
                    swarm.tell(np.stack([problem.evaluate(points) for problem, points in pairs]))
                fronts = zip(problems, swarm.result.fun, strict=True)
                scores += [problem.score_front(values.numpy()) for problem, values in fronts]
            sizes = [f"{size:,}" for size in (objective_count, dim, evaluations // 2)]
            print(format_row([*sizes, f"{statistics.median(scores):.3f}"]), flush=True)


def print_times(arguments: argparse.Namespace) -> None:
    timing.print_table(arguments.compile)


def main() -> None:
    commands = {
        "quality": print_quality,
        "peers": run_peers,
        "generated": print_generated_scores,
        "timing": print_times,
    }
    parser = argparse.ArgumentParser(prog="python -m experiments.pareto_fronts", description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--trials", type=int, default=11)
    parser.add_argument(
        "--evaluations",
        type=int,
        nargs="+",
        choices=peers.BUDGETS,
        default=peers.BUDGETS,
        help="pymoo's budgets, of which torchswarm gets half",
    )
    parser.add_argument("--compile", action="store_true", help="also time EvoX under torch.compile")
    arguments = parser.parse_args()
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
