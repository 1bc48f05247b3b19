"""Detects that an objective changed between saving and resuming: a stored point gives another value.

The evaluations made here are not part of any search, and count towards no budget.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torchswarm.api.front import get_first_members
from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.problem.problem import Problem
from torchswarm.swarm.evaluation import Evaluation, EvaluationRequest, compute_violation

if TYPE_CHECKING:
    from torchswarm.api.swarm import Swarm


_FLOAT32_EPSILON = torch.finfo(torch.float32).eps
_RELATIVE_TOLERANCE = 256 * _FLOAT32_EPSILON  # also for float64, as an objective may use float32 inside
_FLOAT32_TOLERANCE = 1000 * _FLOAT32_EPSILON  # absolute, for cancellation in a value near 0
_FLOAT64_TOLERANCE = 1e-10
_REPEAT_COUNT = 8
_SPREAD_FACTOR = 20  # a search keeps its most favourable sample, which may be far outside 8 samples' range


class StoredPoints(NamedTuple):
    points: Tensor  # [R, D]
    values: Tensor  # [R], or [R, objectives]: NaN where there is nothing to compare
    is_feasible: Tensor  # [R]
    low: Tensor  # broadcasts to `points`
    high: Tensor


def preserve_random_state() -> AbstractContextManager[None]:
    """Restores torch's generators of the CPU and the current GPU, which a stochastic objective advances."""
    return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])


def find_changed_value(
    evaluate: Callable[[Tensor, int], Evaluation],
    stored: StoredPoints,
    equality_tolerance: float,
    vectorized: bool | None,
) -> str | None:
    """Describes a stored value that neither rounding nor randomness explains, or returns None.

    `evaluate` takes points [R * n, D] and n. After a mismatch, the points are evaluated again with their last
    bits perturbed. The spread of those values covers randomness, discontinuities and chaotic simulations.
    """
    run_count, dim = stored.points.shape
    # A vectorized objective may squeeze a batch of one row, and a square batch could be one point.
    copy_count = 1 if vectorized is False else 3 if dim == 2 else 2
    violations = torch.zeros(run_count).where(stored.is_feasible.cpu(), math.nan)
    expected = torch.column_stack([stored.values.double().cpu(), violations.double()])
    generator = torch.Generator().manual_seed(0)

    def measure(points: Tensor) -> Tensor:
        """[R, copy_count, objectives + 1]: each point's values and violation."""
        values = evaluate(points.repeat_interleave(copy_count, 0), copy_count)
        costs = values.costs.double()
        violation = costs.new_zeros(len(costs)) + compute_violation(
            values.inequalities, values.equalities, equality_tolerance
        )
        return torch.column_stack([costs, violation]).cpu().view(run_count, copy_count, -1)

    with preserve_random_state():
        samples = measure(stored.points)
        for _ in range(_REPEAT_COUNT):
            if not _find_mismatches(samples, expected).any():
                return None
            samples = torch.cat([samples, measure(_perturb_points(stored, generator))], 1)
    for run, column in _find_mismatches(samples, expected).nonzero().tolist():
        name = "constraint violation" if column == expected.shape[1] - 1 else "value"
        actual = samples[run, 0, column]
        return f"a stored point with the {name} {expected[run, column]:.9g} now gives {actual:.9g}"
    return None


def verify_stored_values(
    swarm: Swarm, problem: Problem, vectorized: bool | None, is_feasibility_known: bool
) -> None:
    """Raises ValueError if a run's best point no longer gives its value under `problem`."""
    settings = swarm.settings
    state = swarm.engine.state
    violation, cost = state.found.score
    has_value = cost.isfinite()
    if (
        not swarm.nit or state.reevaluation is not None or not has_value.any()
    ):  # noisy values are only estimates
        return
    constraints = problem.constraints
    if constraints is not None and constraints.keeps_feasible:
        has_value &= violation == 0  # the objective was not called at an infeasible point
    evaluator = ProblemEvaluator(problem, swarm.space, settings)
    swarm.constraint_usage.require_consistency(swarm.engine, constraints is not None, evaluator)
    positions = state.found.position
    values = (cost * state.constants.sign)[:, None]
    if state.archive is not None:
        positions, values = get_first_members(swarm.engine)
    stored = StoredPoints(
        points=positions.where(has_value[:, None], state.position[:, 0]),
        values=values.where(has_value[:, None], math.nan),
        is_feasible=has_value & (violation == 0) & is_feasibility_known,
        low=state.low,
        high=state.high,
    )

    def evaluate(positions: Tensor, copy_count: int) -> Evaluation:
        return evaluator.evaluate(positions, EvaluationRequest(copy_count, has_value))

    if change := find_changed_value(evaluate, stored, settings.equality_tolerance, vectorized):
        raise ValueError(
            f"the objective changed since this swarm was saved: {change}. "
            "Undo the change, start a new swarm, or pass accept_changes=True to mix old and new values."
        )


def _find_mismatches(samples: Tensor, expected: Tensor) -> Tensor:
    """[R, k]: where `expected` is too far from `samples` [R, n, k]."""
    is_float32 = (expected.float() == expected) & (samples.float() == samples).all(1)
    tolerance = torch.where(is_float32, _FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE)
    tolerance = tolerance + _RELATIVE_TOLERANCE * expected.abs()
    is_finite = samples.isfinite()
    spread = samples.where(is_finite, -math.inf).amax(1) - samples.where(is_finite, math.inf).amin(1)
    distance = (samples - expected[:, None]).abs().where(is_finite, math.inf).amin(1)
    return expected.isfinite() & (distance > tolerance + _SPREAD_FACTOR * spread.clamp(min=0))


def _perturb_points(stored: StoredPoints, generator: torch.Generator) -> Tensor:
    """Leaves integers as they are, and stays within the bounds."""
    points = stored.points
    noise = torch.rand(points.shape, generator=generator, device="cpu").to(points) - 0.5
    perturbed = points * (1 + 8 * _FLOAT32_EPSILON * noise)
    is_allowed = (points != points.round()) & (stored.low <= perturbed) & (perturbed <= stored.high)
    return perturbed.where(is_allowed, points)
