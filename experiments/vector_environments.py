"""Compares policy searches in vector environments with EvoTorch's `VecGymNE` and PGPE, on one CPU core.

Both train a network with 8 tanh units and normalized observations, in the same `VectorEnv` class, until its
mean return on 32 new episodes reaches a target. PGPE's center is tested as it runs. torchswarm plans for its
budget, so whole searches run with growing `max_steps`, and the first success counts. The times exclude the
tests and compilation. Prints a Markdown table of medians over the seeds.
"""

from __future__ import annotations

import argparse
import functools
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

import torchswarm as ts

VectorEnvironment = gymnasium.vector.VectorEnv[Any, Any, Any]
EnvironmentFactory = Callable[..., VectorEnvironment]
BatchPolicy = Callable[[Tensor], Tensor]  # from observations to discrete actions

HIDDEN_SIZE = 8
TEST_EPISODES = 32
MAX_TRIAL_SECONDS = 8.0
BUDGET_GROWTH = 2  # the ratio of torchswarm's consecutive budgets
TEST_INTERVAL_GROWTH = 1.25  # PGPE is tested whenever its iteration count has grown by this factor


class PGPESettings(NamedTuple):
    population_size: int
    radius: float
    max_speed: float  # ClipUp's limit on a step


class Benchmark(NamedTuple):
    name: str
    create_environment: EnvironmentFactory
    target_return: float
    pgpe_settings: PGPESettings
    time_limit: int = 500


class Checkpoint(NamedTuple):
    """A policy to test, and what the search took to find it."""

    policy: BatchPolicy
    seconds: float
    steps: int


class TrialResult(NamedTuple):
    seconds_to_target: float  # infinite if the trial missed the target
    steps_to_target: float
    steps_per_second: float


Search = Callable[[Benchmark, int], Iterator[Checkpoint]]  # its second argument is the seed


class NumPyResults(gymnasium.vector.VectorWrapper):  # type: ignore[type-arg, unused-ignore]
    """Converts JAX arrays for EvoTorch 0.6, whose own conversion calls a function that JAX has removed."""

    def reset(self, **keywords: Any) -> Any:
        observations, info = self.env.reset(**keywords)
        return np.array(observations), info

    def step(self, actions: Any) -> Any:
        *arrays, info = self.env.step(actions)
        return *map(np.array, arrays), info


def create_cartpole(num_envs: int) -> VectorEnvironment:
    return gymnasium.make_vec("CartPole-v1", num_envs)


@functools.cache  # each instance compiles its own functions
def create_gymnax_acrobot(num_envs: int) -> VectorEnvironment:
    import gymnax
    from gymnax.wrappers.gym import GymnaxToVectorGymWrapper

    environment, parameters = gymnax.make("Acrobot-v1")
    return GymnaxToVectorGymWrapper(environment, num_envs, parameters)


PARTICLE_COUNTS = (16, 48)  # the default at these budgets, and a swarm that uses more of the batch
PGPE_GRID = [
    PGPESettings(size, radius, radius / divisor)
    for divisor in (2, 5, 15)  # ClipUp's authors suggest 15
    for size in (48, 192, 768)
    for radius in (4.5, 12.0)
]
# Each setting is the one in the grid that needed the fewest calls of `step`, weighted by its size,
# in torchswarm's simulator of the same task. --tune repeats the search in the vector environment itself.
BENCHMARKS = [
    Benchmark("Gymnasium CartPole-v1", create_cartpole, 475, PGPESettings(48, 4.5, 2.25)),
    Benchmark("gymnax Acrobot-v1", create_gymnax_acrobot, -100, PGPESettings(192, 4.5, 2.25)),
]


def search_with_torchswarm(benchmark: Benchmark, seed: int, particles: int) -> Iterator[Checkpoint]:
    task = ts.PolicyTask(
        benchmark.create_environment, HIDDEN_SIZE, vectorized=True, steps=benchmark.time_limit
    )
    max_steps = 4 * particles * benchmark.time_limit
    while True:
        start_time = time.process_time()
        result = ts.minimize(task, max_steps=max_steps, particles=particles, seed=seed)
        seconds = time.process_time() - start_time
        assert result.steps is not None
        yield Checkpoint(task.to_module(result.x), seconds, int(result.steps))
        max_steps *= BUDGET_GROWTH


def search_with_pgpe(benchmark: Benchmark, seed: int, settings: PGPESettings) -> Iterator[Checkpoint]:
    """Uses ClipUp, whose learning rate is proportional to its speed limit."""
    from evotorch.algorithms import PGPE
    from evotorch.neuroevolution import VecGymNE

    logging.getLogger("evotorch").setLevel(logging.ERROR)
    torch.manual_seed(seed)
    environment = NumPyResults(benchmark.create_environment(settings.population_size))
    environment.reset(seed=seed)

    network = f"Linear(obs_length, {HIDDEN_SIZE}) >> Tanh() >> Linear({HIDDEN_SIZE}, act_length)"
    problem = VecGymNE(lambda num_envs: environment, network, observation_normalization=True)
    searcher = PGPE(
        problem,
        popsize=settings.population_size,
        radius_init=settings.radius,
        center_learning_rate=0.75 * settings.max_speed,
        stdev_learning_rate=0.1,
        optimizer="clipup",
        optimizer_config={"max_speed": settings.max_speed},
    )

    def compute_actions(observations: Tensor) -> Tensor:
        module = problem.make_net(searcher.status["center"])
        return module(problem.get_observation_stats().normalize(observations)).argmax(-1)

    seconds = 0.0
    iteration_count = 0
    while True:
        new_iterations = math.ceil(max(iteration_count, 1) * (TEST_INTERVAL_GROWTH - 1))
        start_time = time.process_time()
        searcher.run(new_iterations)
        seconds += time.process_time() - start_time
        iteration_count += new_iterations
        yield Checkpoint(compute_actions, seconds, problem.interaction_count)


@torch.no_grad()
def evaluate_policy(benchmark: Benchmark, policy: BatchPolicy) -> float:
    """Returns the mean return of the test episodes, which are the same for every contender."""
    environment = benchmark.create_environment(TEST_EPISODES)
    observations, _ = environment.reset(seed=10**6)
    returns = np.zeros(TEST_EPISODES)
    is_active = np.ones(TEST_EPISODES, bool)
    while is_active.any():
        actions = policy(torch.tensor(np.asarray(observations))).numpy()
        observations, rewards, terminated, truncated, _ = environment.step(actions)
        returns += np.asarray(rewards) * is_active
        is_active &= ~np.logical_or(np.asarray(terminated), np.asarray(truncated))
    return float(returns.mean())


def run_trial(
    benchmark: Benchmark, search: Search, seed: int, max_seconds: float = MAX_TRIAL_SECONDS
) -> TrialResult:
    checkpoints = search(benchmark, seed)
    while True:
        policy, seconds, steps = next(checkpoints)
        if evaluate_policy(benchmark, policy) >= benchmark.target_return:
            return TrialResult(seconds, steps, steps / seconds)
        if seconds > max_seconds:
            return TrialResult(math.inf, math.inf, steps / seconds)


def measure_contender(benchmark: Benchmark, search: Search, trial_count: int) -> str:
    """Returns the cells of the contender's row."""
    next(search(benchmark, 0))  # compiles the kernels
    trials = [run_trial(benchmark, search, seed) for seed in range(trial_count)]
    seconds, steps, rate = map(statistics.median, zip(*trials, strict=True))
    success_count = sum(math.isfinite(trial.seconds_to_target) for trial in trials)
    return f"{rate:,.0f} | {seconds:.2f} | {steps:,.0f} | {success_count}/{trial_count}"


def tune_pgpe(benchmark: Benchmark, trial_count: int) -> PGPESettings:
    """Returns the setting with the shortest median time to the target. A trial stops once it is slower."""
    best_settings = PGPE_GRID[0]
    best_seconds = MAX_TRIAL_SECONDS
    for settings in PGPE_GRID:
        search = functools.partial(search_with_pgpe, settings=settings)
        next(search(benchmark, 0))  # compiles the environment
        durations = [
            run_trial(benchmark, search, seed, best_seconds).seconds_to_target for seed in range(trial_count)
        ]
        print(f"{benchmark.name}, {settings}: {statistics.median(durations):.2f} s", flush=True)
        if statistics.median(durations) < best_seconds:
            best_settings = settings
            best_seconds = statistics.median(durations)
    return best_settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--tune", action="store_true", help="print the best setting of PGPE's grid")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.tune:
        for benchmark in BENCHMARKS:
            print(f"{benchmark.name}, best: {tune_pgpe(benchmark, arguments.trials)}")
        return
    print("| environment, target | search | steps/s | seconds to target | steps to target | reached |")
    print("|---|---|--:|--:|--:|--:|")
    for benchmark in BENCHMARKS:
        contenders: dict[str, Search] = {
            f"torchswarm, {particles} particles": functools.partial(
                search_with_torchswarm, particles=particles
            )
            for particles in PARTICLE_COUNTS
        }
        settings = benchmark.pgpe_settings
        label = f"VecGymNE, PGPE of {settings.population_size}"
        contenders[label] = functools.partial(search_with_pgpe, settings=settings)
        for label, search in contenders.items():
            cells = measure_contender(benchmark, search, arguments.trials)
            print(f"| {benchmark.name}, {benchmark.target_return} | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
