"""Evaluates a checkpoint's best points again, to detect a change in a file that the objective reads."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchswarm.api.objective_check import StoredPoints, find_changed_value, preserve_random_state
from torchswarm.policies.simulators import SIMULATORS
from torchswarm.studies.config.task import Task
from torchswarm.studies.trials.trial_evaluator import TrialEvaluator
from torchswarm.swarm.evaluation import Evaluation, compute_violation
from torchswarm.swarm.settings import Settings

_MAX_CHECKED_TRIALS = 3  # in each checkpoint, which bounds the extra evaluations on resuming

# `sample_objective` tries evenly spaced points on this part of the box's diagonal. The values are arbitrary.
_SAMPLE_COUNT = 7
_SAMPLE_RANGE = (0.3, 0.8)


def sample_objective(task: Task, settings: Settings, device: torch.device) -> dict[str, Tensor] | None:
    """A feasible point "x" and its "value", for an agent's training, which has no best point to store.

    Returns None if the objective is not checked, or if no sampled point is feasible with a finite value.
    """
    if not _is_checkable(task, settings):
        return None
    evaluator = TrialEvaluator(task, task.problem, 0, settings, device)
    space = evaluator.space
    fractions = torch.linspace(*_SAMPLE_RANGE, _SAMPLE_COUNT).to(space.low)
    points = space.to_points(space.low.lerp(space.high, fractions[:, None]))
    with preserve_random_state():
        evaluation = evaluator.evaluate(points)
    violations = compute_violation(
        evaluation.inequalities, evaluation.equalities, settings.equality_tolerance
    )
    is_usable = evaluation.costs.isfinite() & (violations == 0)
    if not is_usable.any():
        return None
    return {"x": points[is_usable][:1].cpu(), "value": evaluation.costs[is_usable][:1].cpu()}


def find_objective_change(
    task: Task, settings: Settings, device: torch.device, snapshot: dict[str, Any]
) -> str | None:
    """Describes a value in `snapshot` that the objective no longer gives, or returns None.

    `snapshot` is that of a `TrialRunner` or of an `AgentTraining`.
    """
    batches = _list_stored_bests(snapshot)
    if not batches or not _is_checkable(task, settings):
        return None
    points = torch.cat([batch["x"] for batch in batches])
    values = torch.cat([batch["value"] for batch in batches])
    feasible_trials = values.view(len(values), -1).isfinite().all(1).nonzero().flatten().tolist()
    for trial in feasible_trials[:_MAX_CHECKED_TRIALS]:
        evaluator = TrialEvaluator(task, task.problem, trial, settings, device)
        bounds = torch.tensor(evaluator.problem.domain.bounds).reshape(task.dim, 2).to(device)
        stored_point = StoredPoints(
            points=points[[trial]].to(device),
            values=values[[trial]],
            is_feasible=torch.tensor([True]),
            low=bounds[:, 0],
            high=bounds[:, 1],
        )
        evaluate = partial(_evaluate_points, evaluator)
        change = find_changed_value(
            evaluate, stored_point, settings.equality_tolerance, task.config.vectorized
        )
        if change is not None:
            return change
    return None


def _list_stored_bests(snapshot: dict[str, Any]) -> list[dict[str, Tensor]]:
    """The best points "x" and their "value" in each batch of trials, in the order of the trials."""
    batches = [
        {"x": outcome["x"], "value": outcome.get("value", outcome["curve"][:, -1])}
        for outcome in snapshot.get("parts", [])
    ]
    if snapshot.get("best"):  # of the unfinished batch; releases up to 0.2.0 did not store this key
        batches.append(snapshot["best"])
    return batches


def _evaluate_points(evaluator: TrialEvaluator, points: Tensor, point_count: int) -> Evaluation:
    """`evaluator.evaluate` with the signature that `find_changed_value` calls."""
    return evaluator.evaluate(points)


def _is_checkable(task: Task, settings: Settings) -> bool:
    """False for a noisy search, which stores only estimates, and for a task that runs no user code."""
    if settings.noisy or settings.episodes_per_point:
        return False
    config = task.config
    if config.module or task.constraints or task.equalities:
        return True
    is_built_in_function = isinstance(config.function, str)
    is_built_in_simulator = isinstance(config.policy, str) and config.policy in SIMULATORS
    return not (is_built_in_function or is_built_in_simulator)
