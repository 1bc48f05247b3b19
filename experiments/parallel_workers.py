"""Measures how soon `workers=8` reaches the best value of Optuna's `n_jobs=8`, on a sleeping objective.

Each call sleeps for a log-normal duration. Both optimizers have their default settings and the same budget of
evaluations. torchswarm's time includes the startup of its workers, and ends with the batch that reaches
Optuna's final value.

    python -m experiments.parallel_workers
    python -m experiments.parallel_workers --simulate --seeds 15

The ratio of a single run varies tenfold. `--simulate` affords more seeds, as it only adds the durations up.
It omits each optimizer's own time, and the startup of the workers.

Optuna's workers never wait for each other, while torchswarm's iteration ends with its slowest call. With
these durations, the workers are busy about 33% of the time with 8 particles (the default below 800
evaluations), 43% with 16 and 60% with 32 (the default from 1,600 evaluations on). A small swarm nevertheless
reaches the value sooner, as its iterations are shorter: compare `--particles 16`.
"""

import argparse
import heapq
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import optuna

import torchswarm as ts

WORKER_COUNT = 8
DIMENSION = 5
BOUND = 5.0
BOUNDS = [(-BOUND, BOUND)] * DIMENSION
SHIFT = 1.3  # moves the optima away from the center of the box
LOG_DURATION_STD = 1.0

Objective = Callable[[Sequence[float]], float]


def compute_sphere(point: Sequence[float]) -> float:
    return sum((value - SHIFT) ** 2 for value in point)


def compute_rosenbrock(point: Sequence[float]) -> float:
    return sum(100 * (point[i + 1] - point[i] ** 2) ** 2 + (1 - point[i]) ** 2 for i in range(len(point) - 1))


def compute_rastrigin(point: Sequence[float]) -> float:
    return sum((value - SHIFT) ** 2 + 10 - 10 * math.cos(2 * math.pi * (value - SHIFT)) for value in point)


FUNCTIONS = {"sphere": compute_sphere, "rosenbrock": compute_rosenbrock, "rastrigin": compute_rastrigin}


def add_random_delay(function: Objective, median_seconds: float) -> Objective:
    def compute_cost(point: Sequence[float]) -> float:
        time.sleep(median_seconds * random.lognormvariate(0, LOG_DURATION_STD))
        return function(point)

    return compute_cost


def suggest_point(trial: optuna.Trial) -> list[float]:
    return [trial.suggest_float(f"x{index}", -BOUND, BOUND) for index in range(DIMENSION)]


def run_optuna(objective: Objective, evaluations: int, seed: int) -> tuple[float, float]:
    """Returns the best value and the wall time in seconds."""
    start_time = time.monotonic()
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(lambda trial: objective(suggest_point(trial)), n_trials=evaluations, n_jobs=WORKER_COUNT)
    return study.best_value, time.monotonic() - start_time


def run_torchswarm(objective: Objective, options: dict[str, Any]) -> tuple[float, float]:
    """Returns the best value and the seconds until `target`, which are inf if the budget ends first."""
    start_time = time.monotonic()
    result = ts.minimize(objective, BOUNDS, vectorized=False, workers=WORKER_COUNT, **options)
    return float(result.fun), time.monotonic() - start_time if result.success else math.inf


def simulate_optuna(
    function: Objective, evaluations: int, seed: int, median_seconds: float
) -> tuple[float, float]:
    """`run_optuna` in simulated time. A trial starts whenever another one ends."""
    generator = random.Random(f"optuna {seed}")
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    running_trials: list[tuple[float, int, float]] = []  # a heap of end times, trial numbers and values
    seconds = 0.0
    for finished_count in range(evaluations):
        while len(running_trials) < min(WORKER_COUNT, evaluations - finished_count):
            trial = study.ask()
            end_time = seconds + median_seconds * generator.lognormvariate(0, LOG_DURATION_STD)
            heapq.heappush(running_trials, (end_time, trial.number, function(suggest_point(trial))))
        seconds, trial_number, value = heapq.heappop(running_trials)
        study.tell(trial_number, value)
    return study.best_value, seconds


def simulate_torchswarm(
    function: Objective, options: dict[str, Any], median_seconds: float
) -> tuple[float, float]:
    """`run_torchswarm` in simulated time. Each point goes to the worker that is free first."""
    generator = random.Random(f"torchswarm {options['seed']}")
    swarm = ts.Swarm(BOUNDS, workers=WORKER_COUNT, **options)
    seconds = 0.0
    while not swarm.done:
        points = swarm.ask().tolist()
        end_times = [seconds] * WORKER_COUNT  # a heap
        for _ in points:
            duration = median_seconds * generator.lognormvariate(0, LOG_DURATION_STD)
            heapq.heapreplace(end_times, end_times[0] + duration)
        seconds = max(end_times)
        swarm.tell([function(point) for point in points])
    result = swarm.result
    return float(result.fun), seconds if result.success else math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluations", type=int, default=400)
    parser.add_argument("--median-seconds", type=float, default=0.75)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--particles", type=int, help="replaces the default swarm size")
    parser.add_argument("--simulate", action="store_true", help="add the durations up, and do not sleep")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    evaluations = arguments.evaluations
    median_seconds = arguments.median_seconds
    budget_options = {"max_evaluations": evaluations, "particles": arguments.particles}
    if not arguments.simulate:
        run_torchswarm(compute_sphere, budget_options | {"target": 1e-3})  # compiles and caches the kernels

    time_ratios = []
    print("function, seed, Optuna's best, Optuna's seconds, our best, our seconds, time ratio")
    for seed in range(arguments.seeds):
        for name, function in FUNCTIONS.items():
            options = budget_options | {"seed": seed}
            if arguments.simulate:
                target, optuna_seconds = simulate_optuna(function, evaluations, seed, median_seconds)
                best_value, seconds = simulate_torchswarm(
                    function, options | {"target": target}, median_seconds
                )
            else:
                objective = add_random_delay(function, median_seconds)
                target, optuna_seconds = run_optuna(objective, evaluations, seed)
                best_value, seconds = run_torchswarm(objective, options | {"target": target})
            time_ratios.append(seconds / optuna_seconds)
            print(
                f"{name}, {seed}, {target:.3g}, {optuna_seconds:.1f}, {best_value:.3g}, {seconds:.1f}, "
                f"{time_ratios[-1]:.2f}",
                flush=True,
            )
    print(f"median time ratio: {statistics.median(time_ratios):.2f}")


if __name__ == "__main__":
    main()
