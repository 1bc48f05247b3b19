"""Evaluates one trial's problem at points, for code that has no swarm."""

from dataclasses import replace

import torch
from torch import Tensor

from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.problem.problem import Problem
from torchswarm.space.space import Space
from torchswarm.studies.config.task import Task
from torchswarm.swarm.evaluation import Evaluation, EvaluationRequest
from torchswarm.swarm.settings import Settings


class TrialEvaluator:
    """Neither decodes nor projects the points, so linear equalities count as ordinary constraints.

    Args:
        problem: `task.problem`, or a copy whose functions run in workers or on Ray's actors.
        trial: Selects the row of any data, bounds or initial points that differ between trials.

    Attributes:
        problem: That of this trial alone.
        space: Converts this trial's positions to points.
    """

    def __init__(
        self, task: Task, problem: Problem, trial: int, settings: Settings, device: torch.device
    ) -> None:
        problem = problem.select_runs(range(trial, trial + 1))
        self.problem = problem
        if problem.linear_equalities is not None:
            self.problem = replace(problem, constraints=task.all_constraints, linear_equalities=None)
        self.space = Space(problem.domain, settings.dtype, device)
        settings = replace(settings, episodes_per_point=0)  # a policy is evaluated on its fixed episodes
        self._evaluator = ProblemEvaluator(self.problem, self.space, settings, decodes=False)
        unconstrained = replace(self.problem, constraints=None)
        self._objective_evaluator = ProblemEvaluator(unconstrained, self.space, settings, decodes=False)

    def evaluate(self, points: Tensor, with_constraints: bool = True) -> Evaluation:
        evaluator = self._evaluator if with_constraints else self._objective_evaluator
        return evaluator.evaluate(points, EvaluationRequest(len(points)))

    def get_initial_position(self) -> Tensor | None:
        """[D]: the position of the trial's first point in `x0`, or None without `x0`."""
        if self.problem.initial_points is None:
            return None
        positions = self.space.encode_initial_points(self.problem.initial_points, 1)
        return positions.reshape(-1, self.space.dim)[0]
