"""Selects the open-loop baselines for the learned controller, and compares them with it on unseen problems.

The baselines are the best constant action and the best timetable, which is a fixed sequence of actions.
Both are selected on training problems.

The selection uses 80 problems, and the comparison 300 held-out problems with 6 runs each. With `--policies`,
the comparison has 50 held-out tasks with 24 runs each. A run's shortfall is then its distance from the best
of 12 pilot runs, as a fraction of that pilot run's gain over an idle policy.
"""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import torchswarm as ts
from torchswarm.controllers import learned
from torchswarm.training import general, policy_search
from torchswarm.training.problems import general_curriculum, policy_curriculum
from torchswarm.training.problems.training_problem import HELD_OUT_SEEDS, TrainingProblem

_SEED = 1
_DEVICE = torch.device("cpu")
_TIMETABLE_LENGTH = 4  # actions in a timetable
_COORDINATE_DESCENT_PASSES = 2  # passes over the timetable, which optimize one action at a time

# The sample sizes: the number of problems, and the number of runs on each problem.
_TRAINING_FUNCTION_COUNT = 80
_RUNS_PER_TRAINING_FUNCTION = 2
_TEST_FUNCTION_COUNT = 300
_RUNS_PER_TEST_FUNCTION = 6
_TRAINING_TASK_COUNT = 24
_RUNS_PER_TRAINING_TASK = 12
_TEST_TASK_COUNT = 50
_RUNS_PER_TEST_TASK = 24


def compute_mean_log_error(controller: ts.Controller, problems: Sequence[TrainingProblem]) -> float:
    """Return the mean over `problems` of the mean log10 error of each problem's runs."""
    log_errors = []
    for problem in problems:
        best_scores = problem.run_search(controller, _SEED, _DEVICE)
        log_errors.append(problem.compute_log_error(best_scores).mean())
    return float(np.mean(log_errors))


def compute_relative_regrets(controller: ts.Controller, problem: TrainingProblem) -> np.ndarray:
    """Return each run's regret in a policy search, where 0 is the best pilot run and 1 is the zero policy."""
    returns = -problem.run_search(controller, _SEED, _DEVICE).cost.numpy()
    return (problem.optimum - returns) * policy_curriculum.RELATIVE_ERROR_FLOOR / problem.error_floor


def tune_function_baselines() -> None:
    """Select and test the baselines of the controller that optimizes functions."""
    rng = np.random.default_rng(_SEED)
    training_problems = [
        general_curriculum.draw_function_problem(rng, _RUNS_PER_TRAINING_FUNCTION)
        for _ in range(_TRAINING_FUNCTION_COUNT)
    ]

    @functools.cache
    def compute_training_error(action_names: tuple[str, ...]) -> float:
        return compute_mean_log_error(general.build_timetable(*action_names), training_problems)

    constant_sequences = [(name,) * _TIMETABLE_LENGTH for name in general.ACTIONS]
    best_sequence = min(constant_sequences, key=compute_training_error)
    best_constant = best_sequence[0]
    print(f"constant: {best_constant} ({compute_training_error(best_sequence):.2f})")

    for _ in range(_COORDINATE_DESCENT_PASSES):
        for index in range(_TIMETABLE_LENGTH):
            prefix = best_sequence[:index]
            suffix = best_sequence[index + 1 :]
            candidates = [(*prefix, name, *suffix) for name in general.ACTIONS]
            best_sequence = min(candidates, key=compute_training_error)
    print(f"timetable: {', '.join(best_sequence)} ({compute_training_error(best_sequence):.2f})")

    test_problems = [
        general_curriculum.draw_function_problem(rng, _RUNS_PER_TEST_FUNCTION, HELD_OUT_SEEDS)
        for _ in range(_TEST_FUNCTION_COUNT)
    ]
    controllers = {
        "constant": general.build_timetable(best_constant),
        "timetable": general.build_timetable(*best_sequence),
        "learned": learned.load_default_controller(),
    }
    for name, controller in controllers.items():
        print(f"{name}, on unseen problems: {compute_mean_log_error(controller, test_problems):.2f}")


def tune_policy_baselines(controller_path: Path | None) -> None:
    """Select and test the baseline of the controller for policy search.

    There is no timetable baseline, because a step budget does not determine the iteration count.
    """
    rng = np.random.default_rng(_SEED)
    constant_controllers = {
        name: ts.Timetable([action]) for name, action in policy_search.ACTIONS.items() if not action.restart
    }
    training_problems = policy_curriculum.draw_problems(rng, _TRAINING_TASK_COUNT, _RUNS_PER_TRAINING_TASK)
    training_errors = {
        name: compute_mean_log_error(controller, training_problems)
        for name, controller in constant_controllers.items()
    }
    best_constant = min(training_errors, key=training_errors.__getitem__)

    test_problems = policy_curriculum.draw_problems(
        rng, _TEST_TASK_COUNT, _RUNS_PER_TEST_TASK, HELD_OUT_SEEDS
    )
    controllers: dict[str, ts.Controller] = {
        "default": constant_controllers["default"],
        f"constant ({best_constant})": constant_controllers[best_constant],
    }
    if controller_path is not None:
        controllers["learned"] = ts.Learned.load(controller_path)
    for name, controller in controllers.items():
        regrets = np.concatenate([compute_relative_regrets(controller, problem) for problem in test_problems])
        failure_rate = (regrets > 0.5).mean()
        summary = f"mean regret {regrets.mean():.1%}, above 50% in {failure_rate:.1%} of runs"
        print(f"{name}, on unseen tasks: {summary}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", action="store_true", help="tune for policy search instead of functions")
    parser.add_argument(
        "--controller", type=Path, metavar="FILE", help="a controller to test with --policies"
    )
    arguments = parser.parse_args()
    if arguments.policies:
        tune_policy_baselines(arguments.controller)
    else:
        tune_function_baselines()


if __name__ == "__main__":
    main()
