"""What a search found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.api.front import get_user_fronts
from torchswarm.api.history import History
from torchswarm.api.outcome import StopReason, compute_statuses, describe_statuses
from torchswarm.status import Status
from torchswarm.swarm.engine import Engine

NAN_RETURNS = "the policy x returns NaN in some episodes"


@dataclass
class Result:
    """What a search found, under SciPy's names.

    In a batch, `x`, `fun`, `violation`, `score`, `stderr`, `steps`, `status` and `converged` have a leading
    axis of runs.

    With several objectives, `x` is the k non-dominated points [k, D], or a list of them for named variables,
    and `fun` is their values [k, objectives], in the order of the first objective. As k differs between runs,
    a batch has a list of each. If no point was feasible, they are the least infeasible points.

    Attributes:
        x: The best point: a tensor, a dict for named variables, or a list if the variables hold a `Choice`.
        fun: The objective's value at `x`.
        nfev: The number of evaluations of the longest run.
        njev: With `jac`, the number of gradients of the run that needed the most.
        nit: The number of iterations of the longest run.
        success: Whether every run found a feasible point with a finite value, and reached any `target`.
        message: Why the search stopped, and what failed.
        violation: The summed excess of the constraints at `x`.
        score: For a `PolicyTask`, the mean return over episodes that the search never played.
        evaluations: [runs]: each run's own number of evaluations.
        history: The record of each iteration, with `history=True`.
        stderr: With `noisy=True`, the standard error of `fun`.
        steps: The number of simulated steps, in a search for a policy on new episodes.
        failed_evaluations: The calls that `on_error="skip"` skipped, of all runs together. The
            evaluations count them too. A call that returns NaN has not failed in this sense.
        status: Why the run stopped, or how it failed: a `Status`, or in a batch a tensor of their codes.
    """

    x: Any
    fun: Any
    nfev: int
    nit: int
    success: bool
    message: str
    violation: float | Tensor = 0.0
    score: float | Tensor | list[Tensor] | None = None
    evaluations: Tensor | None = field(default=None, repr=False)
    history: History | None = field(default=None, repr=False)
    stderr: float | Tensor | None = None
    steps: int | Tensor | None = None
    failed_evaluations: int = 0
    status: Status | Tensor = Status.RUNNING
    njev: int = 0

    @property
    def converged(self) -> bool | Tensor:
        """Whether `status` is `Status.CONVERGED`. A run that spends a stated budget makes no such test."""
        return self.status == Status.CONVERGED


def drop_run_axis(values: Tensor, is_batched: bool) -> Any:
    """`values` [runs, ...] as users get them: for a single run, that run's tensor or number."""
    if is_batched:
        return values
    return values[0] if values.ndim > 1 else values.item()


def get_best_values(engine: Engine) -> Tensor:
    """[runs]: the objective's value at each run's best point, or NaN where it has none."""
    violation, cost = engine.state.found.score
    values = cost * engine.state.constants.sign
    if any(engine.constraint_counts):
        is_excluded = (violation > 0) & (cost == torch.finfo(cost.dtype).max)
        values.masked_fill_(is_excluded, math.nan)
    if (has_no_estimate := _find_runs_without_estimate(engine)) is not None:
        values.masked_fill_(has_no_estimate, math.nan)
    return values


def build_result(
    engine: Engine,
    stop_reason: StopReason | None,
    history: History | None,
    unverified_costs: Tensor | None,
    is_batched: bool,
) -> Result:
    """`unverified_costs` are those of personal bests that may never have been shown to the constraints."""
    state = engine.state
    settings = engine.settings
    violation, cost = state.found.score
    if unverified_costs is not None:
        is_unverified = (cost[:, None] == unverified_costs).any(1) & (violation == 0)
        violation = violation.masked_fill(is_unverified, math.nan)
    points = engine.space.to_points(state.found.position, best=True)
    iteration_count = max(state.age.tolist())
    failures = _describe_failures(engine, points, violation) if iteration_count else []
    statuses = compute_statuses(engine, stop_reason)
    sentences = [*failures, _describe_stop(engine, stop_reason, statuses)]
    if len(statuses) > 1 and statuses.any():
        sentences.append(describe_statuses(statuses))
    result = Result(
        x=engine.space.domain.to_user_points(drop_run_axis(points, is_batched)),
        fun=drop_run_axis(get_best_values(engine), is_batched),
        nfev=settings.count_evaluations(iteration_count),
        nit=iteration_count,
        success=iteration_count > 0 and not failures,
        message=" ".join(sentences),
        violation=drop_run_axis(violation.clone(), is_batched),
        evaluations=settings.count_evaluations(state.age.long()),
        history=history,
        status=torch.from_numpy(statuses).to(points.device) if is_batched else Status(statuses[0]),
    )
    if state.archive is not None:
        result.x, result.fun = get_user_fronts(engine, is_batched)
    if state.reevaluation is not None:
        result.stderr = drop_run_axis(state.reevaluation.standard_error.clone(), is_batched)
        if not settings.episodes_per_point and (fraction := state.reevaluation.failure_fraction.max()):
            result.message += (
                f" Up to {fraction:.0%} of the samples at x were not finite, and fun leaves them out."
            )
    if settings.has_detected_noise:
        result.message += " The objective is random, so the search continued as with noisy=True."
    if state.derivatives is not None:
        result.njev = int(state.derivatives.evaluation_count.max())
    if state.step_counters is not None:
        result.steps = drop_run_axis(state.step_counters.step_count.clone(), is_batched)
    return result


def _describe_stop(engine: Engine, stop_reason: StopReason | None, statuses: np.ndarray) -> str:
    if stop_reason is None:
        return f"Running: {engine.iteration} iterations are done."
    if (statuses == Status.CONVERGED).all():
        return f"Converged: {stop_reason.description}."
    return f"Stopped: {stop_reason.description}."


def _find_runs_without_estimate(engine: Engine) -> Tensor | None:
    """A mask [runs] of the noisy runs whose best point has no valid estimate. None without noise.

    One NaN return makes a policy's mean NaN. A noisy function's failed samples are left out of its mean.
    """
    if engine.state.reevaluation is None:
        return None
    fractions = engine.state.reevaluation.failure_fraction
    return fractions > 0 if engine.settings.episodes_per_point else fractions == 1


def _describe_failures(engine: Engine, points: Tensor, violation: Tensor) -> list[str]:
    """A sentence for each kind of failure that occurred in any run."""
    settings = engine.settings
    cost = engine.state.found.score.cost
    costs = cost.tolist()  # for a few runs, Python is faster than torch
    violations = violation.tolist()
    counts = {
        "the objective was never finite (or a constraint was NaN)": costs.count(math.inf),
        "the objective is unbounded at x": costs.count(-math.inf),
        "x is infeasible, as no point met the constraints": sum(0 < value < math.inf for value in violations),
        "x comes from a file that does not say if it had constraints": sum(map(math.isnan, violations)),
    }
    if engine.space.domain.is_unbounded:
        diverged_count = int(engine.space.is_at_open_limit(points).sum())
        counts["x diverged towards an infinite bound, so there may be no optimum"] = diverged_count
    if (target := settings.stopping.target) is not None:
        has_missed = (cost > engine.state.constants.target) | (violation != 0)
        counts[f"the target {target} was not reached"] = int(has_missed.sum())
    if (has_no_estimate := _find_runs_without_estimate(engine)) is not None:
        counts[NAN_RETURNS if settings.episodes_per_point else "no sample at x was finite"] = int(
            has_no_estimate.sum()
        )
    if settings.runs == 1:
        return [f"Failed: {failure}." for failure, count in counts.items() if count]
    return [
        f"Failed: {failure} in {count} of {settings.runs} runs." for failure, count in counts.items() if count
    ]
