"""The state of sequential quadratic programming, and the parts of its subproblem that every solver needs.

Lengths are in box widths, and the linear algebra is in float64. Equation numbers refer to Nocedal and Wright,
"Numerical Optimization" (2006).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from torchswarm.swarm.move import Run, RunConstraints
from torchswarm.swarm.moves.finite_differences import compute_epsilon_power
from torchswarm.swarm.moves.integer_search import IntegerSearch, compute_excess, find_real_variables
from torchswarm.swarm.moves.progress import MoveProgress
from torchswarm.swarm.moves.run_tensors import (
    get_box_center,
    get_box_width,
    get_dimension,
    make_variable_indices,
)
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.steps import boundaries

# Powell's damping keeps sᵀy at or above this fraction of sᵀBs (eq. 18.15).
_DAMPING_THRESHOLD = 0.2

# The constants below were chosen empirically.
_MARGIN_EXPONENT = 0.8  # the limits are tightened in proportion to the machine epsilon to this power
_UNBOUNDED_STEP_LIMIT = 1e3  # replaces the distance to the bounds if there are no walls, in box widths

# The values of `SqpState.evaluated_count` outside the stencil phase.
SUBPROBLEM_PHASE = -1
LINE_SEARCH_PHASE = -2


class Linearization(NamedTuple):
    """The values and first derivatives at the base point."""

    cost: Tensor
    gradient: Tensor  # [D]
    constraint_values: Tensor  # [C]
    jacobian: Tensor  # [C, D]


class SqpState(NamedTuple):
    """The state of both variants of the move."""

    base: Tensor  # [D]: the current iterate
    evaluated_count: Tensor  # stencil points so far, or `SUBPROBLEM_PHASE` or `LINE_SEARCH_PHASE`
    is_repeat: Tensor  # 1 if the next stencil batch repeats the last one, in which an evaluation failed
    linearization: Linearization
    inverse_hessian: Any  # of the Lagrangian: a matrix [D, D], or a record of tensors; all 0 while unset
    subproblem: Any  # has `values` and `multipliers` [M], for the D variables and then the C constraints
    multipliers: Tensor  # [C]
    penalty_weights: Tensor  # [C]
    last_step: Tensor  # [D]: s, or 0 to skip the BFGS update
    last_lagrangian_gradient: Tensor  # [D]: at the start of `last_step`
    predicted_gradient_change: Tensor  # [D]: B s, for the Hessian approximation B
    step_count: Tensor
    failure_count: Tensor  # consecutive line searches without a decrease
    last_seen_best: Score  # the run's best score after this move's last iteration
    progress: MoveProgress

    integer_search: IntegerSearch | tuple[()]  # only with discrete variables


def get_constraints(run: Run) -> RunConstraints:
    assert run.constraints is not None
    return run.constraints


def has_true_jacobian(run: Run) -> bool:
    """Whether each batch comes with all derivatives at its first point, so that no stencil is needed."""
    return run.derivatives is not None and run.derivatives.jacobian is not None


def compute_violation(run: Run, constraint_values: Tensor) -> Tensor:
    return compute_excess(run, constraint_values).sum(-1)


def damp_gradient_change(state: SqpState, predicted_change: Tensor) -> Tensor:
    """Returns y for the last step s, given `predicted_change` B s. Powell's damping keeps sᵀy positive."""
    step = state.last_step
    lagrangian_gradient = state.linearization.gradient + state.multipliers @ state.linearization.jacobian
    gradient_change = lagrangian_gradient - state.last_lagrangian_gradient
    predicted_curvature = step @ predicted_change
    measured_curvature = step @ gradient_change
    theta = (1 - _DAMPING_THRESHOLD) * predicted_curvature / (predicted_curvature - measured_curvature)
    theta = theta.where(measured_curvature < _DAMPING_THRESHOLD * predicted_curvature, 1.0)
    return theta * gradient_change + (1 - theta) * predicted_change


def compute_jacobian_norms(linearization: Linearization) -> Tensor:
    """Returns the norm [C] of each constraint's gradient, or 1 where the gradient is zero."""
    norms = linearization.jacobian.square().sum(1).sqrt()
    return norms.where(norms > 0, 1.0)


def compute_constraint_limits(run: Run, linearization: Linearization) -> tuple[Tensor, Tensor]:
    """Returns the lower and upper limits [C] of the constraint values.

    The limits are tightened by a margin, so that the steps end at feasible points despite rounding.
    """
    tolerances = get_constraints(run).tolerances.double()  # inf for an inequality
    margins = compute_epsilon_power(run, _MARGIN_EXPONENT) * linearization.jacobian.abs().sum(1)
    half_widths = (tolerances - margins).clamp(min=0)
    return -half_widths, half_widths.where(tolerances < math.inf, -margins)


def _compute_offset_to_bound(run: Run, base: Tensor, bound: Tensor) -> Tensor:
    """Returns the signed distance [D] from `base` to `bound`, in box widths."""
    if run.walls == boundaries.OPEN:
        return (bound - get_box_center(run)).sign().double() * _UNBOUNDED_STEP_LIMIT
    width = get_box_width(run)
    return ((bound - base) / width).where(width > 0, 0.0).double()


def compute_row_limits(run: Run, state: SqpState) -> tuple[Tensor, Tensor]:
    """Returns the lower and upper limits [M] of the step, and then of the constraint rows of unit norm."""
    linearization = state.linearization
    dimension = get_dimension(run)
    rows = get_constraints(run).qp_rows
    is_variable_row = rows < dimension
    row_variables = rows.where(is_variable_row, 0)
    row_constraints = (rows - dimension).clamp(min=0)
    jacobian_norms = compute_jacobian_norms(linearization)

    def compute_side(bound: Tensor, constraint_limits: Tensor) -> Tensor:
        bound_offsets = _compute_offset_to_bound(run, state.base, bound)
        if isinstance(state.integer_search, IntegerSearch):
            is_free = find_real_variables(run) & (state.integer_search.is_switched_off == 0)
            bound_offsets = bound_offsets.where(is_free, 0.0)
        limit_offsets = (constraint_limits - linearization.constraint_values) / jacobian_norms
        return bound_offsets[row_variables].where(is_variable_row, limit_offsets[row_constraints])

    lower_limits, upper_limits = compute_constraint_limits(run, linearization)
    return compute_side(run.low, lower_limits), compute_side(run.high, upper_limits)


def get_direction(run: Run, state: SqpState) -> Tensor:
    """Returns the subproblem's solution [D], which is the value of its first D rows."""
    return state.subproblem.values[make_variable_indices(run)]


def place_line_points(run: Run, state: SqpState, offsets: Tensor) -> Tensor:
    """Returns the points at `offsets` [N, D] from the base point."""
    points = state.base + get_box_width(run) * offsets.to(run.low)
    if isinstance(state.integer_search, IntegerSearch):
        # Even a short step goes all the way to 0, as no other value is feasible.
        return points.where(~find_zeroed_variables(run, state), 0.0)
    return points


def find_zeroed_variables(run: Run, state: SqpState) -> Tensor:
    assert isinstance(state.integer_search, IntegerSearch)
    return state.integer_search.find_zeroed_variables(run, state.base, get_direction(run, state))
