"""The distribution of problems on which the default controller trains. It has no BBOB or CEC function.

All weights, ranges and probabilities in this module were chosen empirically.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from torchswarm.controllers.sizing import adapt_settings, choose_particle_count, should_use_surrogate
from torchswarm.objectives.fused import Fused
from torchswarm.objectives.objective import Objective
from torchswarm.policies.task import PolicyTask
from torchswarm.problem.problem import Problem, build_problem
from torchswarm.space.domain import Domain
from torchswarm.space.variables import Variable
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.stopping import StoppingCriteria
from torchswarm.training.problems.distributions import (
    draw_bernoulli,
    draw_element,
    draw_log_uniform,
    draw_weighted,
)
from torchswarm.training.problems.function_variants import (
    ConstrainedFunction,
    NoisyFunction,
    draw_discrete_function,
    draw_unbounded_function,
)
from torchswarm.training.problems.synthetic_functions import draw_bounds, draw_curve_fit, draw_function
from torchswarm.training.problems.training_problem import TrainingProblem

# Each new function and size is traced, so functions come from a fixed pool and sizes from short lists.
_TRAINING_SEEDS = range(3000)
_CATEGORY_WEIGHTS = {"plain": 60, "fit": 6, "constrained": 12, "discrete": 9, "noisy": 8, "unbounded": 5}
_DIM_WEIGHTS = {
    1: 1,
    2: 6,
    3: 5,
    4: 4,
    6: 9,
    10: 10,
    16: 10,
    24: 9,
    36: 6,
    60: 2,
    100: 1,
    300: 0.7,
    1000: 0.3,
}
_LOW_DIM_WEIGHTS = {2: 4, 3: 4, 4: 4, 6: 6, 10: 5, 16: 3, 24: 1}  # if constrained, discrete or noisy
_DEFAULT_SIZE_PROBABILITY = 0.65  # that a swarm has the size that `minimize` would choose
_PARTICLE_COUNT_WEIGHTS = {10: 1, 20: 1, 40: 5, 100: 1}  # otherwise

_EVALUATIONS_PER_DIM_RANGE = (20, 20_000)
_EVALUATION_LIMITS = (50, 1_000_000)
_TYPICAL_WORK = 4e5  # evaluations × dimensions; a budget with more work is accepted proportionally less often
_OVERHEAD_DIMS = 8  # added to the dimension in that estimate of the work
_MIN_ITERATIONS = 6
_MAX_UNFUSED_ITERATIONS = 1000  # for an objective that returns to Python in each iteration

_TUNING_PROBABILITY = 0.6  # that a discrete problem gets the small budget of hyperparameter tuning
_TUNING_EVALUATION_RANGE = (30, 600)
_NOISY_TUNING_PROBABILITY = 0.1

_ERROR_FLOOR_RANGE = (1e-14, 1e-9)
_SURROGATE_ERROR_FLOOR = 1e-7  # the lower limit for a problem that uses the surrogate model
_TARGET_DIVISOR = 10  # a run stops when its cost reaches the error floor divided by this

_POLICY_PERIOD = 6  # one problem in this many is a policy task
_POLICY_REWARD_WEIGHT = 2.5  # their errors span few decades
_POLICY_HIDDEN_SIZES = (4, 8, 8, 16)
_POLICY_EVALUATION_RANGE = (1_500, 6_000)
_POLICY_PARTICLE_COUNTS = (24, 40, 50, 50)  # beside the size that `minimize` would choose
_POLICY_DEFAULT_WALLS_PROBABILITY = 0.4  # otherwise positions are clipped, and there is no speed limit


class _PolicyTaskSpec(NamedTuple):
    name: str
    best_return: float
    error_floor: float


_POLICY_TASK_WEIGHTS = {
    _PolicyTaskSpec("pendulum_swingup", best_return=0.8347, error_floor=0.02): 7,
    _PolicyTaskSpec("CartPole-v1", best_return=500.0, error_floor=50.0): 1,
}


class _GeneratedFunction(NamedTuple):
    category: str  # a key of `_CATEGORY_WEIGHTS`
    objective: Objective
    bounds: Tensor | np.ndarray | list[Variable]
    x0: np.ndarray | None = None


def draw_problems(rng: Generator, problem_count: int, run_count: int) -> list[TrainingProblem]:
    """Draws the problems of one update: synthetic functions, and a few policy tasks with bounds."""
    problems = []
    for number in range(1, problem_count + 1):
        if number % _POLICY_PERIOD == 0:
            problems.append(_draw_policy_problem(rng, run_count))
        else:
            problems.append(draw_function_problem(rng, run_count))
    return problems


def draw_function_problems(
    rng: Generator, problem_count: int, run_count: int, seeds: Sequence[int]
) -> list[TrainingProblem]:
    return [draw_function_problem(rng, run_count, seeds) for _ in range(problem_count)]


def draw_function_problem(
    rng: Generator, run_count: int, seeds: Sequence[int] = _TRAINING_SEEDS
) -> TrainingProblem:
    """Draws the synthetic function of one of `seeds`, with a new budget, swarm size and error floor."""
    category, objective, bounds, x0 = _generate_function(draw_element(rng, seeds))
    domain = Domain(bounds, None, x0)
    dim = len(bounds)

    if category == "discrete" and draw_bernoulli(rng, _TUNING_PROBABILITY):
        evaluations = round(draw_log_uniform(rng, *_TUNING_EVALUATION_RANGE))
        is_noisy = draw_bernoulli(rng, _NOISY_TUNING_PROBABILITY)
    else:
        evaluations = _draw_evaluation_budget(rng, dim)
        is_noisy = category == "noisy"

    uses_surrogate = should_use_surrogate(domain, evaluations)
    if uses_surrogate or draw_bernoulli(rng, _DEFAULT_SIZE_PROBABILITY):
        particle_count = choose_particle_count(dim, evaluations, uses_surrogate, is_noisy)
    else:
        particle_count = draw_weighted(rng, _PARTICLE_COUNT_WEIGHTS)

    error_floor = draw_log_uniform(rng, *_ERROR_FLOOR_RANGE)
    if uses_surrogate:
        error_floor = max(error_floor, _SURROGATE_ERROR_FLOOR)

    noise_free_cost = None
    if is_noisy:
        objective = NoisyFunction(rng, objective)
        noise_free_cost = objective.compute_noise_free_cost
    problem = Problem(domain, objective, initial_points=domain.parse_initial_points(x0, None))
    if isinstance(objective, ConstrainedFunction):
        problem = objective.add_constraints(problem)
        error_floor = max(error_floor, objective.error_floor)

    iterations = max(evaluations // particle_count, _MIN_ITERATIONS)
    if not isinstance(objective, Fused):
        iterations = min(iterations, _MAX_UNFUSED_ITERATIONS)
    settings = Settings(
        particle_count,
        iterations,
        run_count,
        stopping=StoppingCriteria(target=None if is_noisy else error_floor / _TARGET_DIVISOR),
        noisy=is_noisy,
        use_surrogate=uses_surrogate,
    )
    return TrainingProblem(
        problem, adapt_settings(domain, settings), error_floor=error_floor, noise_free_cost=noise_free_cost
    )


@functools.cache
def _generate_function(seed: int) -> _GeneratedFunction:
    """Returns the function of `seed`. For the category "noisy", the caller adds the noise."""
    rng = np.random.default_rng(seed)
    category = draw_weighted(rng, _CATEGORY_WEIGHTS)
    dim = draw_weighted(rng, _DIM_WEIGHTS)
    if category == "fit":
        fit, bounds = draw_curve_fit(rng)
        return _GeneratedFunction(category, Fused(fit), torch.stack(bounds, 1))
    if category == "unbounded":
        function, open_bounds, x0 = draw_unbounded_function(rng, dim)
        return _GeneratedFunction(category, Fused(function), open_bounds, x0)

    if category != "plain":
        dim = draw_weighted(rng, _LOW_DIM_WEIGHTS)
    if category == "discrete":
        discrete_function, variables = draw_discrete_function(rng, dim)
        return _GeneratedFunction(category, Fused(discrete_function), variables)
    bounds = draw_bounds(rng, dim)
    if category == "constrained":
        return _GeneratedFunction(category, ConstrainedFunction(rng, bounds), torch.stack(bounds, 1))
    return _GeneratedFunction(category, Fused(draw_function(rng, bounds)), torch.stack(bounds, 1))


def _draw_evaluation_budget(rng: Generator, dim: int) -> int:
    """Draws a budget by rejection sampling, which makes expensive problems rare."""
    while True:
        evaluations = np.clip(dim * draw_log_uniform(rng, *_EVALUATIONS_PER_DIM_RANGE), *_EVALUATION_LIMITS)
        if rng.random() * evaluations * (dim + _OVERHEAD_DIMS) < _TYPICAL_WORK:
            return int(evaluations)


@functools.cache
def _get_policy_task(name: str, hidden_size: int) -> PolicyTask:
    return PolicyTask(name, hidden_size, episodes=1)


def _draw_policy_problem(rng: Generator, run_count: int) -> TrainingProblem:
    task_spec = draw_weighted(rng, _POLICY_TASK_WEIGHTS)
    task = _get_policy_task(task_spec.name, int(rng.choice(_POLICY_HIDDEN_SIZES)))
    evaluations = round(draw_log_uniform(rng, *_POLICY_EVALUATION_RANGE))
    particle_count = int(rng.choice([choose_particle_count(task.dim, evaluations), *_POLICY_PARTICLE_COUNTS]))
    settings = Settings(
        particle_count, evaluations // particle_count, run_count, dtype=torch.float32, maximize=True
    )
    if not draw_bernoulli(rng, _POLICY_DEFAULT_WALLS_PROBABILITY):
        settings = replace(settings, walls="clip", speed_limit=None)
    return TrainingProblem(
        build_problem(task, noisy=False),
        settings,
        optimum=task_spec.best_return,
        error_floor=task_spec.error_floor,
        reward_weight=_POLICY_REWARD_WEIGHT,
    )
