"""Gives an engine the points whose values `y0` holds, which its first iteration does not evaluate."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from torchswarm.api.constraint_usage import evaluate_violations
from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.swarm.engine import Engine
from torchswarm.swarm.known_points import KnownPoints


def set_known_points(engine: Engine, positions: Tensor, values: np.ndarray) -> None:
    """`positions` [n, D] and `values` [n] may have an axis of runs in front."""
    runs = engine.settings.runs
    costs = torch.from_numpy(values).to(positions).expand(runs, -1)
    engine.set_known_points(KnownPoints(positions.expand(runs, -1, -1), costs, torch.zeros_like(costs)))


def rank_known_points(engine: Engine, evaluator: ProblemEvaluator | None = None) -> None:
    """Before the first iteration: ranks the known points by their constraints as well.

    Raises:
        ValueError: If such a point would be projected, which would invalidate its value.
    """
    known_points = engine.known_points
    if known_points is None or engine.iteration or engine.has_pending_positions:
        return
    positions = known_points.positions
    if engine.space.linear is not None and engine.space.compute_linear_violation(positions).any():
        raise ValueError("with y0, every point of x0 must satisfy the linear equalities")
    if evaluator is not None and engine.settings.known_points > engine.settings.particles:
        violations = evaluate_violations(engine, evaluator, positions)
        engine.set_known_points(known_points._replace(violations=violations))


def count_known_rows(engine: Engine) -> int:
    """Returns the number of the current iteration's first points whose values are known."""
    return 0 if engine.iteration else engine.settings.known_particles
