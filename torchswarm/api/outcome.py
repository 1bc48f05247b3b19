"""Why a search has stopped, and the status of each of its runs."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from torchswarm.status import Status
from torchswarm.swarm.engine import Engine

_PHRASES = {
    Status.RUNNING: "still running",
    Status.CONVERGED: "converged",
    Status.TARGET_REACHED: "reached the target",
    Status.BUDGET_EXHAUSTED: "exhausted the budget",
    Status.TIME_LIMIT: "reached the time limit",
    Status.STALLED: "stalled",
    Status.STOPPED_BY_CALLBACK: "stopped by the callback",
    Status.INFEASIBLE: "infeasible",
    Status.NOT_FINITE: "never finite",
    Status.DIVERGED: "diverged",
}


class StopReason(NamedTuple):
    """Why a whole search has stopped."""

    status: Status  # of the runs that no criterion of their own has stopped
    description: str


STOPPED_BY_CALLBACK = StopReason(Status.STOPPED_BY_CALLBACK, "the callback asked to stop")


def find_stop_reason(engine: Engine, end: int, elapsed_seconds: float) -> StopReason | None:
    """Why the search must not go on towards iteration `end`, or None."""
    settings = engine.settings
    stopping = settings.stopping
    iteration = engine.iteration
    if stopping.stops_runs_separately and not engine.state.active.any():
        return StopReason(Status.BUDGET_EXHAUSTED, _describe_stopped_runs(engine))
    if iteration >= end:
        evaluations = settings.count_evaluations(iteration)
        description = f"{iteration} iterations, or {evaluations} evaluations, are done"
        if stopping.at_convergence and settings.runs == 1 and not _find_converged_runs(engine).any():
            description += ", without convergence"
        return StopReason(Status.BUDGET_EXHAUSTED, description)
    if iteration and stopping.is_out_of_time(elapsed_seconds):
        return StopReason(Status.TIME_LIMIT, f"the time limit of {stopping.max_time} s has passed")
    return None


def compute_statuses(engine: Engine, stop_reason: StopReason | None) -> np.ndarray:
    """Returns the `Status` code [R] of each run. A failure overrides the criterion that stopped the run."""
    state = engine.state
    statuses = _find_stopping_criteria(engine, Status.RUNNING if stop_reason is None else stop_reason.status)
    has_stopped = statuses != Status.RUNNING
    violations, costs = (values.numpy(force=True) for values in state.found.score)
    has_diverged = costs == -math.inf
    if engine.space.domain.is_unbounded:
        points = engine.space.to_points(state.found.position, best=True)
        has_diverged |= engine.space.is_at_open_limit(points).numpy(force=True)
    statuses[has_stopped & has_diverged] = Status.DIVERGED
    statuses[has_stopped & (violations > 0)] = Status.INFEASIBLE
    statuses[has_stopped & (costs == math.inf)] = Status.NOT_FINITE
    return statuses


def describe_statuses(statuses: np.ndarray) -> str:
    """Returns a sentence such as "Of 10 runs: 9 converged, 1 infeasible."."""
    counts = Counter(statuses.tolist())
    parts = [f"{counts[status]} {phrase}" for status, phrase in _PHRASES.items() if counts[status]]
    return f"Of {len(statuses)} runs: {', '.join(parts)}."


def _find_converged_runs(engine: Engine) -> np.ndarray:
    convergence = engine.state.convergence
    if convergence is None:
        return np.zeros(engine.settings.runs, bool)
    return convergence.has_converged.numpy(force=True) != 0


def _find_stopping_criteria(engine: Engine, default: Status) -> np.ndarray:
    """Returns the criterion [R] that each run has met, or else `default`."""
    state = engine.state
    stopping = engine.settings.stopping
    statuses = np.full(engine.settings.runs, default, np.int64)
    if not stopping.stops_runs_separately:
        return statuses
    is_stopped = state.active.numpy(force=True) == 0
    if stopping.target is not None:
        statuses[is_stopped] = Status.TARGET_REACHED
    if stopping.max_steps is not None:
        statuses[is_stopped & (state.age >= state.constants.iterations).numpy(force=True)] = (
            Status.BUDGET_EXHAUSTED
        )
    if stopping.patience is not None:
        has_stalled = state.idle.numpy(force=True) >= stopping.patience
        if stopping.target is None and stopping.max_steps is None:
            has_stalled[:] = True  # the final estimate of a noisy run may have reset `idle`
        statuses[is_stopped & has_stalled] = Status.STALLED
    if stopping.at_convergence:
        statuses[(is_stopped | (default != Status.RUNNING)) & _find_converged_runs(engine)] = Status.CONVERGED
    return statuses


def _describe_stopped_runs(engine: Engine) -> str:
    stopping = engine.settings.stopping
    descriptions = {
        Status.CONVERGED: "independent restarts found no better point",
        Status.TARGET_REACHED: f"the target {stopping.target} was reached",
        Status.BUDGET_EXHAUSTED: f"the budget of {stopping.max_steps} steps is spent",
        Status.STALLED: f"no improvement in {stopping.patience} iterations (patience)",
    }
    statuses = _find_stopping_criteria(engine, Status.BUDGET_EXHAUSTED)
    return ", or ".join(text for status, text in descriptions.items() if (statuses == status).any())
