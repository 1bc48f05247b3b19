"""The distribution of tasks on which a controller of policy search trains.

It has no Box2D or MuJoCo task. All weights, ranges and probabilities in this module were chosen empirically.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from torchswarm.api.options import Options
from torchswarm.api.plan import plan_search
from torchswarm.api.run_loop import RunLoop
from torchswarm.api.swarm import Swarm
from torchswarm.compiler.runtime.dispatch import CPU
from torchswarm.controllers.actions import Timetable
from torchswarm.policies.simulator import Simulator
from torchswarm.policies.task import PolicyTask
from torchswarm.problem.problem import Problem, build_problem
from torchswarm.swarm.engine import Engine
from torchswarm.training import policy_search
from torchswarm.training.problems import synthetic_simulators
from torchswarm.training.problems.distributions import (
    draw_bernoulli,
    draw_element,
    draw_log_uniform,
    draw_weighted,
)
from torchswarm.training.problems.training_problem import TrainingProblem, count_remaining_iterations

RELATIVE_ERROR_FLOOR = 0.1  # as a fraction of the best pilot run's gain over the zero policy

_TRAINING_SEEDS = range(130)
# Each key is a function that draws a simulator, or the name of a built-in simulator.
_SIMULATOR_WEIGHTS: dict[Callable[[Generator], Simulator] | str, float] = {
    synthetic_simulators.draw_hopper: 8,
    synthetic_simulators.draw_crawler: 4,
    synthetic_simulators.draw_boat: 4,
    synthetic_simulators.draw_balancer: 1.5,
    synthetic_simulators.draw_reacher: 0.5,
    "Pendulum-v1": 2,
    "Acrobot-v1": 0.5,
    "MountainCarContinuous-v0": 0.7,
    "CartPole-v1": 0.3,
}
_HIDDEN_SIZE_WEIGHTS = {(): 6, (8,): 3.5, (16, 16): 0.5}
_EPISODE_BUDGET_RANGE = (150, 8000)  # in episodes of full length
_TYPICAL_STEP_BUDGET = 3e5  # a larger budget is accepted proportionally less often

_PILOT_RUNS = 12
_PILOT_CHUNK_ITERATIONS = 50  # between updates of the estimate of the remaining iterations
_MAX_PILOT_ITERATIONS = 600  # a longer search is rejected as too slow, since each iteration returns to Python
_MIN_PILOT_REGRET = 0.01  # a task is rejected unless the pilot runs' mean regret is this fraction of the gain
_SIMULATOR_REDRAW_PROBABILITY = 0.3  # after a rejection

_INTERIM_SCORE_EPISODES = 3  # that estimate a policy's return during a search
_FINAL_SCORE_EPISODES = 24  # that estimate it at the end


def draw_problems(
    rng: Generator, problem_count: int, run_count: int, seeds: Sequence[int] = _TRAINING_SEEDS
) -> list[TrainingProblem]:
    """Draws the tasks of `problem_count` of `seeds`, with `run_count` runs each."""
    return [
        _generate_problem(draw_element(rng, seeds)).with_run_count(run_count) for _ in range(problem_count)
    ]


@functools.cache
def _generate_problem(seed: int) -> TrainingProblem:
    """Returns the task of `seed`: the first one drawn that `_calibrate_problem` accepts."""
    rng = np.random.default_rng(seed)
    source = draw_weighted(rng, _SIMULATOR_WEIGHTS)
    while True:
        simulator = source if isinstance(source, str) else source(rng)
        task = PolicyTask(simulator, draw_weighted(rng, _HIDDEN_SIZE_WEIGHTS))
        options = Options(max_steps=_draw_step_budget(rng, task.rollout.steps), dtype=torch.float32)
        problem = _calibrate_problem(task, options, seed)
        if problem is not None:
            return problem
        if draw_bernoulli(rng, _SIMULATOR_REDRAW_PROBABILITY):
            source = draw_weighted(rng, _SIMULATOR_WEIGHTS)


def _draw_step_budget(rng: Generator, episode_length: int) -> int:
    """Draws a budget by rejection sampling, which makes expensive tasks rare."""
    while True:
        uniform = rng.random()
        step_budget = round(episode_length * draw_log_uniform(rng, *_EPISODE_BUDGET_RANGE))
        if uniform * step_budget <= _TYPICAL_STEP_BUDGET:
            return step_budget


def _calibrate_problem(task: PolicyTask, options: Options, seed: int) -> TrainingProblem | None:
    """Estimates the optimum of `task` as the best return of some pilot runs.

    Returns None if those runs are too long, do not beat the zero policy, or all end alike. In the last two
    cases the actions have no effect to learn from.
    """
    problem = build_problem(task)
    engine = _run_pilot_search(problem, options, seed)
    if count_remaining_iterations(engine):
        return None
    estimate_costs = functools.partial(_estimate_costs, task)
    returns = -estimate_costs(engine)
    best_return = float(returns.max())
    gain = best_return - float(task.score(torch.zeros(task.dim), _FINAL_SCORE_EPISODES))
    mean_regret = best_return - float(returns.mean())
    if not (gain > 0 and mean_regret > _MIN_PILOT_REGRET * gain):
        return None
    return TrainingProblem(
        problem,
        engine.settings,
        optimum=best_return,
        error_floor=RELATIVE_ERROR_FLOOR * gain,
        noise_free_cost=estimate_costs,
        options=options,
    )


def _run_pilot_search(problem: Problem, options: Options, seed: int) -> Engine:
    """Runs the default action until the budget ends, or for about `_MAX_PILOT_ITERATIONS`."""
    controller = Timetable([policy_search.ACTIONS["default"]])
    plan = plan_search(problem, replace(options, runs=_PILOT_RUNS, seed=seed, topology=controller))
    loop = RunLoop(Swarm.from_plan(problem, plan, CPU))
    engine = loop.swarm.engine
    while engine.iteration < _MAX_PILOT_ITERATIONS:
        remaining_iterations = count_remaining_iterations(engine)
        if not remaining_iterations:
            break
        loop.run_iterations(min(remaining_iterations, _PILOT_CHUNK_ITERATIONS))
    return engine


def _estimate_costs(task: PolicyTask, engine: Engine) -> Tensor:
    """Returns the negative return [R] of each run's result, on test episodes.

    While a run is active, the mean of its move may still become the result, so the better of the two counts.
    """
    state = engine.state
    result_weights = engine.space.to_points(state.found.position, best=True)
    mean_weights = engine.space.to_points(state.moves[-1].state.mean)
    episode_count = _INTERIM_SCORE_EPISODES if count_remaining_iterations(engine) else _FINAL_SCORE_EPISODES
    result_returns, mean_returns = task.score(torch.stack([result_weights, mean_weights]), episode_count)
    return -torch.maximum(result_returns, mean_returns).where(state.active > 0, result_returns)
