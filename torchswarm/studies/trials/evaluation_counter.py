"""Evaluates and counts one trial's points, for any algorithm. No point beyond the budget is evaluated.

A cost is the objective's value times `sign`, so lower is always better. A score is the tuple
(violation, cost), whose order puts feasible points first.
"""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.analysis.targets import TARGETS
from torchswarm.problem.function_adapter import FunctionAdapter
from torchswarm.status import Status
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.task import Task
from torchswarm.studies.trials.trial_batch import TrialProgress
from torchswarm.studies.trials.trial_evaluator import TrialEvaluator
from torchswarm.swarm.evaluation import compute_violation

_WORST_SCORE = (math.inf, math.inf)


class EvaluationCounter:
    """Keeps a trial's best point and its best cost at each count of `curve_grid`, and decides when it stops.

    Its methods mirror those of `TrialBatch`, for a batch of one trial.
    """

    def __init__(self, task: Task, method: Method, trial: int, device: torch.device) -> None:
        self.evaluator = TrialEvaluator(task, method.problem, trial, method.settings, device)
        self.budget = method.budget
        self.sign = -1.0 if task.problem.maximize else 1.0
        self._task = task
        self._device = device
        self._settings = method.settings
        self._grid = method.curve_grid
        self._target_cost = self._choose_target_cost()
        self._start_time: float | None = None  # of the first evaluation in this process
        self._reset_counts()

    def _reset_counts(self) -> None:
        self.evaluation_count = 0
        self._curve = np.full(len(self._grid), np.inf)
        self._curve_length = 0  # the number of entries of `_grid` that have been reached
        self._best_score = _WORST_SCORE
        self._best_point = np.zeros(self._task.dim)
        self._first_best_point = self._best_point  # among the points of the first call of `evaluate`
        # For `patience`: the last improvement by more than `tolerance`, and the evaluation count after it.
        self._last_improvement_score = _WORST_SCORE
        self._last_improvement_count = 0

    def _choose_target_cost(self) -> float | None:
        target = self._settings.stopping.target
        if target is not None:
            return self.sign * target
        if self._task.budget is not None and self._task.is_error_from_optimum:
            return float(TARGETS[0])  # the smallest error that the report distinguishes
        return None

    @property
    def done(self) -> bool:
        """Whether the budget is spent or a stopping criterion is met."""
        return self._find_stopping_criterion() is not None

    def _find_stopping_criterion(self) -> Status | None:
        violation, cost = self._best_score
        if self._target_cost is not None and not violation and cost <= self._target_cost:
            return Status.TARGET_REACHED
        stopping = self._settings.stopping
        if stopping.patience is not None:
            # `patience` counts iterations, each of which is `particles` evaluations for any algorithm.
            stalled_evaluations = self.evaluation_count - self._last_improvement_count
            if stalled_evaluations >= stopping.patience * self._settings.particles:
                return Status.STALLED
        if self.evaluation_count >= self.budget:
            return Status.BUDGET_EXHAUSTED
        if self._start_time is not None and stopping.is_out_of_time(time.monotonic() - self._start_time):
            return Status.TIME_LIMIT
        return None

    def _get_status(self, default: Status) -> Status:
        """As for a swarm's run, a failure overrides the criterion that stopped the trial."""
        violation, cost = self._best_score
        if cost == math.inf:
            return Status.NOT_FINITE
        if violation:
            return Status.INFEASIBLE
        if cost == -math.inf:
            return Status.DIVERGED
        return self._find_stopping_criterion() or default

    @property
    def progress(self) -> float:
        return self.evaluation_count / self.budget

    @property
    def _best_feasible_cost(self) -> float:
        violation, cost = self._best_score
        return math.inf if violation else cost

    def evaluate(self, points: np.ndarray, known_violations: np.ndarray | None = None) -> np.ndarray:
        """Returns the costs and the violations, [2, n], of the first n `points` that fit in the budget.

        Args:
            points: [at least n, D].
            known_violations: If given, the constraints are not evaluated, so no point can be excluded.
        """
        previous_count = self.evaluation_count
        points = points[: self.budget - previous_count]
        values = self._compute_values(points, known_violations)
        self.evaluation_count += len(points)
        self._extend_curve(values, previous_count)
        self._update_best(points, values, is_first_call=previous_count == 0)
        return values

    def get_progress(self) -> TrialProgress:
        curve = self._get_padded_curve() if self.done else self._curve[: self._curve_length]
        return TrialProgress(torch.from_numpy(self.sign * curve[None]), self.evaluation_count)

    def get_best(self) -> dict[str, Tensor]:
        value = torch.tensor([self.sign * self._best_feasible_cost], dtype=torch.float64)
        return {"x": torch.tensor(self._best_point[None]), "value": value}

    def build_outcome(self, default_status: Status) -> dict[str, Tensor]:
        """`default_status` applies if the algorithm has stopped before this counter is `done`."""
        return {
            "status": torch.tensor([self._get_status(default_status)]),
            "curve": torch.tensor(self.sign * self._get_padded_curve()[None]),
            "evaluations": torch.tensor([self.evaluation_count]),
            "x": torch.tensor(self._best_point[None]),
            "first": torch.tensor(self._first_best_point[None]),
        }

    def snapshot(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        return {
            "spent": self.evaluation_count,
            "_curve": torch.tensor(self._curve),
            "_filled": self._curve_length,
            "_record": self._best_score,
            "_x": torch.tensor(self._best_point),
            "_first": torch.tensor(self._first_best_point),
            "_to_beat": self._last_improvement_score,
            "_improved_at": self._last_improvement_count,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.evaluation_count = snapshot["spent"]
        self._curve = snapshot["_curve"].numpy().copy()
        self._curve_length = snapshot["_filled"]
        self._best_score = snapshot["_record"]
        self._best_point = snapshot["_x"].numpy().copy()
        self._first_best_point = snapshot["_first"].numpy().copy()
        self._last_improvement_score = snapshot["_to_beat"]
        self._last_improvement_count = snapshot["_improved_at"]

    def _get_padded_curve(self) -> np.ndarray:
        """The whole curve, in which a trial that stopped early keeps its best cost until the budget."""
        curve = self._curve.copy()
        curve[self._curve_length :] = self._best_feasible_cost
        return curve

    def _extend_curve(self, values: np.ndarray, previous_count: int) -> None:
        """Fills the entries that `values` reach. `_best_score` must not include `values` yet."""
        start = self._curve_length
        if start == len(self._grid) or self._grid[start] > self.evaluation_count:
            return
        stop = int(np.searchsorted(self._grid, self.evaluation_count, "right"))
        costs, violations = values
        running_minimum = np.minimum.accumulate(np.where(violations > 0, np.inf, costs))
        indices = self._grid[start:stop] - previous_count - 1
        self._curve[start:stop] = np.minimum(running_minimum[indices], self._best_feasible_cost)
        self._curve_length = stop

    def _update_best(self, points: np.ndarray, values: np.ndarray, is_first_call: bool) -> None:
        costs, violations = values
        best_index = np.lexsort(values)[0]  # the last row, the violations, is the primary key
        score = (float(violations[best_index]), float(costs[best_index]))
        if is_first_call or score < self._best_score:
            self._best_score = score
            self._best_point = points[best_index].copy()
        if is_first_call:
            self._first_best_point = self._best_point

        last_violation, last_cost = self._last_improvement_score
        required_score = (last_violation, last_cost - self._settings.stopping.tolerance)
        if is_first_call or self._best_score < required_score:
            self._last_improvement_score = self._best_score
            self._last_improvement_count = self.evaluation_count

    def _compute_values(self, points: np.ndarray, known_violations: np.ndarray | None) -> np.ndarray:
        """[2, n]: the costs and the violations. A NaN in either, or a cost of +inf, makes both infinite."""
        if self._start_time is None:
            self._start_time = time.monotonic()
        values = np.zeros((2, len(points)))
        problem = self.evaluator.problem
        suite_function = self._task.suite_function
        # Any other objective is distributed over Ray's actors, which a single point does not need.
        is_local = len(points) == 1 or isinstance(problem.objective, FunctionAdapter)
        if suite_function is not None and is_local and problem.constraints is None:
            values[0] = self.sign * suite_function(points)  # converting to tensors would take longer
        else:
            self._evaluate_tensors(points, values, with_constraints=known_violations is None)
        if known_violations is not None:
            values[1] = known_violations[: len(points)]
        if not np.isfinite(values).all():
            is_invalid = np.isnan(values).any(0) | (values[0] == np.inf)
            values[:, is_invalid] = np.inf
        return values

    def _evaluate_tensors(self, points: np.ndarray, values: np.ndarray, with_constraints: bool) -> None:
        """Writes the costs and the violations at `points` into `values`."""
        tensor = torch.from_numpy(points.copy()).to(self._device)
        evaluation = self.evaluator.evaluate(tensor, with_constraints)
        violations = compute_violation(
            evaluation.inequalities, evaluation.equalities, self._settings.equality_tolerance
        )
        values[0] = self.sign * evaluation.costs.double().cpu().numpy()
        values[1] = torch.as_tensor(violations).cpu().numpy()
        if evaluation.is_excluded is not None:
            # The objective was not called there. A finite cost keeps these points ranked by their violations.
            values[0, evaluation.is_excluded.cpu().numpy()] = np.finfo(np.float64).max


class ReplayingEvaluationCounter(EvaluationCounter):
    """For an algorithm whose state can't be saved: it runs again with its seed, and gets the logged values.

    A snapshot is the log alone, so a replay never calls the objective.
    """

    def __init__(self, task: Task, method: Method, trial: int, device: torch.device) -> None:
        super().__init__(task, method, trial, device)
        self._logged_values = np.zeros((2, self.budget))
        self._logged_count = 0

    @property
    def is_replaying(self) -> bool:
        return self.evaluation_count < self._logged_count

    @property
    def done(self) -> bool:
        return not self.is_replaying and super().done  # `max_time` must not cut a replay short

    def get_progress(self) -> TrialProgress:
        return TrialProgress(super().get_progress().curve, self._logged_count)

    def rewind(self) -> None:
        """Returns to the first evaluation. The log and the clock for `max_time` are kept."""
        self._reset_counts()

    def snapshot(self) -> dict[str, Any]:
        return {"answers": torch.from_numpy(self._logged_values[:, : self._logged_count])}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._logged_count = snapshot["answers"].shape[1]
        self._logged_values[:, : self._logged_count] = snapshot["answers"].numpy()

    def _compute_values(self, points: np.ndarray, known_violations: np.ndarray | None) -> np.ndarray:
        start = self.evaluation_count
        stop = start + len(points)
        if stop > self._logged_count:
            self._logged_values[:, start:stop] = super()._compute_values(points, known_violations)
            self._logged_count = stop
        return self._logged_values[:, start:stop]
