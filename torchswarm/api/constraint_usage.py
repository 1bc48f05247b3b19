"""Keeps a search from gaining or losing its constraints midway."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from torchswarm.problem.evaluator import ProblemEvaluator
from torchswarm.swarm.engine import Engine
from torchswarm.swarm.evaluation import compute_violation


@dataclass
class ConstraintUsage:
    """Whether a swarm's points were evaluated with constraints. A point without them seems feasible.

    Attributes:
        has_constraints: None after loading a file that does not say.
        unverified_costs: The costs of such a file's personal bests, which may be infeasible.
    """

    has_constraints: bool | None = False
    unverified_costs: Tensor | None = None

    def require_consistency(
        self, engine: Engine, has_constraints: bool, evaluator: ProblemEvaluator | None = None
    ) -> None:
        """Raises ValueError if `has_constraints` differs from the earlier iterations.

        If a file does not say how the swarm began, `evaluator` tests the personal bests.
        """
        if has_constraints is self.has_constraints:
            return
        began_with_constraints = self.has_constraints if engine.iteration else has_constraints
        state = engine.state
        if began_with_constraints is None and has_constraints and evaluator is not None:
            is_infeasible = evaluate_violations(engine, evaluator, state.best_position) != 0
            began_with_constraints = not (is_infeasible & (state.best_violation == 0)).any()
        elif began_with_constraints is None and has_constraints:
            self.unverified_costs = state.best_cost.clone()
        if began_with_constraints not in (None, has_constraints):
            start = "with" if began_with_constraints else "without"
            raise ValueError(f"constraints must be given always or never, and this swarm began {start} them")
        self.has_constraints = has_constraints


def evaluate_violations(engine: Engine, evaluator: ProblemEvaluator, positions: Tensor) -> Tensor:
    """Returns the summed excess [R, n] of the constraints at `positions` [R, n, D]."""
    values = evaluator.evaluate_constraints(engine.space.to_points(positions).flatten(0, 1))
    violations = compute_violation(values.inequalities, values.equalities, engine.settings.equality_tolerance)
    if isinstance(violations, Tensor):
        return violations.view(positions.shape[:-1])
    return torch.zeros_like(positions[..., 0])
