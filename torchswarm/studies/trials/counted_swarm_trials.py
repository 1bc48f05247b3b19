"""A batch of swarm trials on a task that sets its own budget.

Their evaluations are counted one by one, in the same way as those of other libraries' algorithms.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.api.run_loop import RunLoop
from torchswarm.problem.constraints import ConstraintValues
from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.problem.problem import Problem
from torchswarm.space.space import Space
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.task import Task
from torchswarm.studies.trials.evaluation_counter import EvaluationCounter
from torchswarm.studies.trials.swarm_trials import SwarmTrials
from torchswarm.studies.trials.trial_batch import TrialProgress
from torchswarm.swarm.evaluation import Evaluation, EvaluationRequest, compute_violation
from torchswarm.swarm.settings import Settings


class CountedSwarmTrials(SwarmTrials):
    """A `TrialBatch` in which each trial's curve and best point come from its `EvaluationCounter`."""

    verifies_compiled_code = False  # the counters call the objective, outside the `RunLoop`'s verification
    _uses_swarm_history = False

    def __init__(self, task: Task, method: Method, trials: range, device: torch.device) -> None:
        super().__init__(task, method, trials, device)
        self._counters = [EvaluationCounter(task, method, trial, device) for trial in trials]
        self._pending_costs: dict[int, Tensor] = {}  # by run: those that the current iteration has counted

    @property
    def done(self) -> bool:
        return super().done or all(counter.done for counter in self._counters)

    @property
    def progress(self) -> float:
        return max(counter.progress for counter in self._counters)

    def snapshot(self) -> dict[str, Any]:
        tallies = [counter.snapshot() for counter in self._counters]
        return super().snapshot() | {"tallies": tallies, "pending_costs": self._pending_costs}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self._pending_costs = snapshot.get("pending_costs", {})
        for counter, counter_snapshot in zip(self._counters, snapshot["tallies"], strict=True):
            counter.restore(counter_snapshot)

    def get_progress(self) -> TrialProgress:
        trials = [counter.get_progress() for counter in self._counters]
        length = min(trial.curve.shape[1] for trial in trials)
        curve = torch.cat([trial.curve[:, :length] for trial in trials])
        return TrialProgress(curve, sum(trial.evaluation_count for trial in trials))

    def get_best(self) -> dict[str, Tensor]:
        return _concatenate_rows([counter.get_best() for counter in self._counters])

    def build_outcome(self) -> dict[str, Tensor]:
        pairs = zip(self._counters, self._swarm.get_statuses(), strict=True)
        return _concatenate_rows([counter.build_outcome(status) for counter, status in pairs])

    def _create_loop(self) -> RunLoop:
        create_evaluator = partial(_CountingEvaluator, self._counters, self._pending_costs)
        return RunLoop(self._swarm, is_stepwise=True, create_evaluator=create_evaluator)


class _CountingEvaluator(ProblemEvaluator):
    """Passes each run's points to its counter, so that no point beyond the run's budget is evaluated."""

    def __init__(
        self,
        counters: Sequence[EvaluationCounter],
        pending_costs: dict[int, Tensor],
        problem: Problem,
        space: Space,
        settings: Settings,
    ) -> None:
        super().__init__(problem, space, settings)
        self.traces = None  # the `TrialRunner` verifies compiled code instead
        self._counters = counters
        self._pending_costs = pending_costs
        self._equality_tolerance = settings.equality_tolerance

    def get_compiled_evaluation(self, backend: str) -> None:
        """The objective is never fused into the swarm's kernel, which would bypass the counters."""
        return

    def evaluate(self, positions: Tensor, request: EvaluationRequest) -> Evaluation:
        self._project_onto_equalities(positions, request)
        points = self._space.to_points(positions)
        constraints = self.evaluate_constraints(points)
        points_by_run = points.view(len(self._counters), -1, self._space.dim).cpu().numpy()
        violations = self._compute_violations(positions, constraints)
        for run, counter in enumerate(self._counters):
            if counter.done or run in self._pending_costs:
                continue
            run_violations = None if violations is None else violations[run]
            run_costs, _ = counter.evaluate(points_by_run[run], run_violations)
            self._pending_costs[run] = torch.from_numpy(run_costs)

        costs = np.full(points_by_run.shape[:2], np.inf)  # stays infinite where a point is not evaluated
        for run, pending_costs in self._pending_costs.items():
            costs[run, : len(pending_costs)] = pending_costs.numpy()
        self._pending_costs.clear()
        for function in self._pointwise_functions:
            function.clear_finished_values()
        values = self._counters[0].sign * costs.ravel()
        return Evaluation(torch.from_numpy(values), *constraints)

    def _compute_violations(self, positions: Tensor, constraints: ConstraintValues) -> np.ndarray | None:
        """[runs, n]. None if there are no constraints, or if the counters must evaluate them again.

        They must for `keep_feasible`, so that the objective is not called at an excluded point.
        """
        is_unconstrained = self._constraints is None and self._space.linear is None
        if is_unconstrained or constraints.is_excluded is not None:
            return None
        violations = compute_violation(
            constraints.inequalities, constraints.equalities, self._equality_tolerance
        )
        if self._space.linear is not None:
            violations = violations + self._space.compute_linear_violation(positions)
        return torch.as_tensor(violations).view(len(self._counters), -1).cpu().numpy()


def _concatenate_rows(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {key: torch.cat([row[key] for row in rows]) for key in rows[0]}
