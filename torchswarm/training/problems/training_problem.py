"""A problem for a batch of training runs, with the measure of error from which the rewards follow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchswarm.api.options import Options
from torchswarm.api.plan import SearchPlan, plan_search
from torchswarm.api.run_loop import RunLoop
from torchswarm.api.swarm import Swarm
from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.problem.problem import Problem
from torchswarm.swarm.controller import Controller
from torchswarm.swarm.engine import Engine
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.settings import Settings

HELD_OUT_SEEDS = range(10**6, 2 * 10**6)  # of the generated problems that no training draws

# The constants below were chosen empirically.
_MIN_INFEASIBLE_ERROR = 10.0  # the error of a point that barely violates a constraint
_VIOLATION_EXPONENT = 0.25  # that error grows with this power of the violation
_MAX_ITERATION_FACTOR = 10  # a budget of steps ends after this multiple of `Settings.iterations`

_MAX_ERROR = 1e300  # keeps the logarithm of an infinite error finite


class TrainingProblem(NamedTuple):
    """One problem for a batch of runs. The optimum shapes the reward, and is never an input of the actor.

    Attributes:
        problem: What is optimized.
        settings: The swarm's settings, whose seed `start_search` replaces.
        optimum: The best value of the objective, or an estimate that runs may beat.
        error_floor: Reducing an error that is well below this earns almost no reward.
        reward_weight: The weight of this problem's rewards, relative to those of other problems.
        noise_free_cost: For a noisy problem, a function that returns the cost [R] of each run's result.
        options: A user's options, which are resolved for each controller. The search then takes only `runs`
            from `settings`. A generated function has none, and receives the positions without decoding.
    """

    problem: Problem
    settings: Settings
    optimum: float = 0.0
    error_floor: float = 1e-8
    reward_weight: float = 1.0
    noise_free_cost: Callable[[Engine], Tensor] | None = None
    options: Options | None = None

    def with_run_count(self, run_count: int) -> TrainingProblem:
        return self._replace(settings=replace(self.settings, runs=run_count))

    def start_search(self, controller: Controller, seed: int, device: torch.device) -> RunLoop:
        """Returns the loop of a new swarm that has not run an iteration."""
        if self.options is None:
            plan = SearchPlan(replace(self.settings, seed=seed), controller)
        else:
            options = replace(self.options, runs=self.settings.runs, seed=seed, topology=controller)
            plan = plan_search(self.problem, options)
        create_evaluator = functools.partial(ProblemEvaluator, decodes=self.options is not None)
        return RunLoop(Swarm.from_plan(self.problem, plan, device), create_evaluator=create_evaluator)

    def run_search(self, controller: Controller, seed: int, device: torch.device) -> Score:
        """Runs a new swarm for the whole budget, and returns `compute_best_score`."""
        loop = self.start_search(controller, seed, device)
        while remaining_iterations := count_remaining_iterations(loop.swarm.engine):
            loop.run_iterations(remaining_iterations)
        return self.compute_best_score(loop.swarm.engine)

    def compute_best_score(self, engine: Engine) -> Score:
        """Returns the noise-free score [R] of each run's best point."""
        score = engine.state.found.score
        if self.noise_free_cost is None:
            return score
        return Score.from_raw_values(score.violation, self.noise_free_cost(engine))

    def compute_log_error(self, score: Score) -> Tensor:
        """Returns log10(error + error_floor), where the error is the cost minus the optimal cost.

        For a negative error, the curve is mirrored about its value at 0. It therefore keeps decreasing, and a
        run that beats an estimated optimum still earns a reward.
        """
        optimal_cost = -self.optimum if self.settings.maximize else self.optimum
        feasible_error = score.cost.double() - optimal_cost
        infeasible_error = _MIN_INFEASIBLE_ERROR * (1 + score.violation**_VIOLATION_EXPONENT)
        error = feasible_error.where(score.violation == 0, infeasible_error)
        log_magnitude = (error.abs().clamp(max=_MAX_ERROR) + self.error_floor).log10()
        return log_magnitude.where(error >= 0, 2 * math.log10(self.error_floor) - log_magnitude)


Curriculum = Callable[[np.random.Generator], Sequence[TrainingProblem]]  # draws the problems of one update


def count_remaining_iterations(engine: Engine) -> int:
    """Returns the number of iterations until the end of a training search.

    With a budget of steps, this is the largest estimate among the active runs. It is limited, so that runs
    whose episodes stay very short also end.
    """
    total_iterations = engine.settings.iterations
    if engine.settings.stopping.max_steps is not None:
        estimated_iterations = int((engine.state.constants.iterations * engine.state.active).max())
        total_iterations = min(estimated_iterations, _MAX_ITERATION_FACTOR * total_iterations)
    return max(0, total_iterations - engine.iteration)
