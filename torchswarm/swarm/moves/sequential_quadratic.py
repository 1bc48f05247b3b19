"""Sequential quadratic programming, SQP (Powell, 1978): quasi-Newton steps that follow the constraints.

Each step has three phases. A finite-difference stencil gives the gradient of the cost and the Jacobian of the
constraints. A quadratic program gives a direction. A batched line search along that direction minimizes the
ℓ1 merit function, which is the cost plus the weighted constraint violations.

Lengths are in box widths, and the linear algebra is in float64. Equation numbers refer to Nocedal and Wright,
"Numerical Optimization" (2006).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar
from torchswarm.compiler.ir import records
from torchswarm.swarm.move import Move, Rounds, Run, clip_points
from torchswarm.swarm.moves.finite_differences import (
    compute_epsilon_power,
)
from torchswarm.swarm.moves.integer_search import (
    IntegerSearch,
    has_best_discrete_values,
    round_unit_variables,
)
from torchswarm.swarm.moves.line_search import compute_log_step_ratio
from torchswarm.swarm.moves.progress import MoveProgress
from torchswarm.swarm.moves.quadratic_program import QuadraticProgram
from torchswarm.swarm.moves.quasi_newton import QuasiNewton
from torchswarm.swarm.moves.restarts import sample_restart_point
from torchswarm.swarm.moves.run_tensors import (
    get_dimension,
    get_particle_count,
    make_particle_indices,
    make_variable_indices,
)
from torchswarm.swarm.moves.sqp_model import (
    LINE_SEARCH_PHASE,
    SUBPROBLEM_PHASE,
    Linearization,
    SqpState,
    compute_constraint_limits,
    compute_jacobian_norms,
    compute_row_limits,
    damp_gradient_change,
    find_zeroed_variables,
    get_constraints,
    get_direction,
    has_true_jacobian,
    place_line_points,
)
from torchswarm.swarm.moves.sqp_stencil import (
    count_first_order_steps,
    process_stencil_batch,
    read_true_derivatives,
    sample_stencil_points,
)
from torchswarm.swarm.moves.tensor_ops import argmin, compute_norm, make_diagonal_mask, select_record

# The constants below were chosen empirically.

# The quadratic program.
MAX_QP_ROWS = 256  # the most variables plus constraints; `LargeSequentialQuadratic` takes more
_MAX_PIVOTS = 2 * MAX_QP_ROWS  # the pivot limit of any quadratic program
_MAX_PIVOTS_PER_ROW = 4  # the pivot limit of a small quadratic program

# The first steps.
_INITIAL_STEP = 0.3  # the spread of the surplus stencil points before the first step, in box widths
_INITIAL_NEWTON_STEP = 5.0  # in box widths; BFGS corrects an overestimate faster than an underestimate

# The line search.
_LINE_SPAN = 1e4  # the ratio of the largest step size of a batch to the smallest
_MAX_STEP_RATIO = 4.0  # the largest ratio of consecutive step sizes
_PENALTY_FACTOR = 1.1  # each penalty weight is at least this multiple of the multiplier's magnitude
_SUFFICIENT_DECREASE = 0.1  # the full step is accepted if it achieves this fraction of the predicted decrease

# Restarts.
_RESTART_TOLERANCE = 1e-4  # restart when the predicted decrease is this fraction of the gap to the best cost
_MAX_FAILURES = 1  # restart after more consecutive failed line searches than this
_GUIDED_RESTART_PROBABILITY = 0.7  # with discrete variables, of a restart that their secants choose
_MAX_STEPS = 60  # restart after this many steps...
_MAX_STEPS_PER_VARIABLE = 10  # ...plus this many times D


class SequentialQuadratic(Move):
    """Sequential quadratic programming, with finite differences of the cost and of each constraint.

    With `jac`, it uses true derivatives instead. Between its descents it changes discrete variables. Above
    256 variables and constraints together, a variant with limited memory replaces it.

    Args:
        hop: The search restarts within this many box widths of the run's best point.
    """

    independent = True
    reads_constraints = True
    reads_derivatives = True

    # A learned controller substitutes this move for `QuasiNewton`, so both have the same parameters.
    Parameters = QuasiNewton.Parameters  # type: ignore[assignment]

    def start(self, run: Run, parameters: QuasiNewton.Parameters) -> SqpState:
        constraints = get_constraints(run)
        zero_count = torch.zeros_like(run.age)
        variable_zeros = torch.zeros_like(run.low, dtype=torch.float64)
        constraint_zeros = torch.zeros_like(constraints.tolerances, dtype=torch.float64)
        row_zeros = torch.zeros_like(constraints.qp_rows, dtype=torch.float64)
        jacobian = constraint_zeros[:, None] * variable_zeros
        inverse_hessian, subproblem = self._create_model(variable_zeros, row_zeros)
        return SqpState(
            base=run.found.position,
            evaluated_count=zero_count,
            is_repeat=zero_count,
            linearization=Linearization(
                cost=zero_count.double(),
                gradient=variable_zeros,
                constraint_values=constraint_zeros,
                jacobian=jacobian,
            ),
            inverse_hessian=inverse_hessian,
            subproblem=subproblem,
            multipliers=constraint_zeros,
            penalty_weights=constraint_zeros,
            last_step=variable_zeros,
            last_lagrangian_gradient=variable_zeros,
            predicted_gradient_change=variable_zeros,
            step_count=zero_count,
            failure_count=zero_count,
            last_seen_best=run.found.score,
            progress=MoveProgress.from_initial_step(run, _INITIAL_STEP),
            integer_search=() if run.kinds is None else IntegerSearch.from_zeros(jacobian),
        )

    def _create_model(self, variable_zeros: Tensor, row_zeros: Tensor) -> tuple[Any, Any]:
        """Returns the initial `inverse_hessian` and `subproblem`, given zeros [D] and [M]."""
        gram_matrix = row_zeros[:, None] * row_zeros
        subproblem = QuadraticProgram.from_gram_matrix(gram_matrix, row_zeros, row_zeros, row_zeros)
        return variable_zeros[:, None] * variable_zeros, subproblem

    def loops(self) -> Sequence[Rounds]:
        return [Rounds(self._begin_subproblem, self._pivot_subproblem, _MAX_PIVOTS)]

    def _begin_subproblem(
        self, run: Run, parameters: QuasiNewton.Parameters, state: SqpState
    ) -> tuple[SqpState, Tensor]:
        """After a complete stencil, updates the inverse Hessian and builds the quadratic program.

        Also returns the pivot limit, which is 0 in the other phases.
        """
        gradient_norm = compute_norm(state.linearization.gradient)
        initial_scale = (_INITIAL_NEWTON_STEP / gradient_norm).where(gradient_norm > 0, 1.0)
        initial_inverse = initial_scale * make_diagonal_mask(run.low)
        inverse_hessian = _apply_damped_bfgs_update(state).where(
            state.inverse_hessian[0, 0] > 0, initial_inverse
        )
        prepared = state._replace(
            inverse_hessian=inverse_hessian,
            subproblem=_build_subproblem(run, state, inverse_hessian),
            evaluated_count=torch.full_like(state.evaluated_count, LINE_SEARCH_PHASE),
        )
        is_due = state.evaluated_count == SUBPROBLEM_PHASE
        row_count = make_size_scalar(len(get_constraints(run).qp_rows), run.low)
        return select_record(is_due, prepared, state), torch.where(is_due, _MAX_PIVOTS_PER_ROW * row_count, 0)

    def _pivot_subproblem(
        self, run: Run, parameters: QuasiNewton.Parameters, state: SqpState, remaining_rounds: Tensor
    ) -> tuple[SqpState, Tensor]:
        subproblem, is_solved = state.subproblem.take_pivot_step()
        return state._replace(subproblem=subproblem), is_solved

    def ask(self, run: Run, parameters: QuasiNewton.Parameters, state: SqpState) -> tuple[Tensor, SqpState]:
        # If another move has found a better point, start there. The subproblem need not be cleared.
        state_at_best = self.start(run, parameters)
        state_at_best = state_at_best._replace(
            subproblem=state.subproblem,
            integer_search=state.integer_search,
            progress=state_at_best.progress._replace(restarts=state.progress.restarts),
        )
        state = select_record(run.found.score.is_better_than(state.last_seen_best), state_at_best, state)
        if run.kinds is not None:
            state = state._replace(base=round_unit_variables(run, state.base))

        stencil_points = sample_stencil_points(run, state)
        line_offsets = _compute_step_sizes(run)[:, None] * get_direction(run, state)
        line_points = place_line_points(run, state, line_offsets)
        return line_points.where(state.evaluated_count == LINE_SEARCH_PHASE, stencil_points), state

    def tell(self, run: Run, parameters: QuasiNewton.Parameters, state: SqpState) -> SqpState:
        was_line_search = state.evaluated_count == LINE_SEARCH_PHASE
        state_after_line, predicted_decrease = _process_line_batch(run, state)
        updated = select_record(was_line_search, state_after_line, process_stencil_batch(run, state))
        updated = updated._replace(
            last_seen_best=run.found.score,
            progress=state.progress.record_batch(run.score, updated.progress.step),
        )

        has_converged = was_line_search & (predicted_decrease <= _compute_decrease_tolerance(run, state))
        exceeds_step_limit = updated.step_count > _MAX_STEPS + _MAX_STEPS_PER_VARIABLE * get_dimension(run)
        has_failed = (updated.failure_count > _MAX_FAILURES) | ~updated.linearization.cost.isfinite()
        restart_point = sample_restart_point(run, parameters.hop)
        if isinstance(integer_search := updated.integer_search, IntegerSearch):
            is_hopeless = (integer_search.is_irreparable != 0) & (run.found.score.violation == 0)
            has_failed = has_failed | (is_hopeless & (updated.evaluated_count == SUBPROBLEM_PHASE))
            # No later descent refines these discrete values, so the best point needs second-order steps.
            first_order_steps = count_first_order_steps(run)
            is_coarse = has_best_discrete_values(run, state.base) & (state.step_count < first_order_steps)
            step_count = first_order_steps.where(has_converged & is_coarse, updated.step_count)
            updated = updated._replace(step_count=step_count)
            has_converged = has_converged & ~is_coarse
            is_guided = torch.rand_like(run.low[0]) < _GUIDED_RESTART_PROBABILITY
            restart_point = integer_search.sample_neighbor(run).where(is_guided, restart_point)
        restarted = self.start(run, parameters)._replace(
            base=restart_point,
            integer_search=integer_search,
            subproblem=updated.subproblem,
            progress=updated.progress.record_restart(run, _INITIAL_STEP),
        )
        return select_record(has_converged | exceeds_step_limit | has_failed, restarted, updated)


def _compute_decrease_tolerance(run: Run, state: SqpState) -> Tensor:
    """Returns the predicted decrease at which the search has converged.

    The tolerance is the cost's rounding error, plus a fraction of the gap to the run's best feasible cost.
    """
    cost = state.linearization.cost
    cost_gap = (cost - run.found.score.cost).where(run.found.score.violation == 0, 0.0).clamp(min=0)
    return _RESTART_TOLERANCE * cost_gap + compute_epsilon_power(run, 1) * cost.abs()


# Phase 2: the quadratic subproblem.


def _apply_damped_bfgs_update(state: SqpState) -> Tensor:
    """Returns the updated inverse Hessian. Powell's damping keeps it positive definite (eq. 18.15)."""
    step = state.last_step
    gradient_change = damp_gradient_change(state, state.predicted_gradient_change)
    predicted_curvature = step @ state.predicted_gradient_change

    # Eq. 6.17, multiplied out.
    curvature = step @ gradient_change
    scaled_change = state.inverse_hessian @ gradient_change
    step_weight = 1 + gradient_change @ scaled_change / curvature
    correction = (
        step_weight * step[:, None] * step - step[:, None] * scaled_change - scaled_change[:, None] * step
    )
    is_valid = (predicted_curvature > 0) & (curvature > 0)
    return (state.inverse_hessian + correction / curvature).where(is_valid, state.inverse_hessian)


def _build_subproblem(run: Run, state: SqpState, inverse_hessian: Tensor) -> QuadraticProgram:
    """Returns the quadratic program for the next step (eq. 18.11), with constraint rows of unit norm."""
    linearization = state.linearization
    dimension = get_dimension(run)
    rows = get_constraints(run).qp_rows
    is_variable_row = rows < dimension
    row_constraints = (rows - dimension).clamp(min=0)

    jacobian_norms = compute_jacobian_norms(linearization)
    identity_rows = (rows[:, None] == make_variable_indices(run)).double()
    jacobian_rows = (linearization.jacobian / jacobian_norms[:, None])[row_constraints]
    constraint_matrix = identity_rows.where(is_variable_row[:, None], jacobian_rows)

    lower_limits, upper_limits = compute_row_limits(run, state)
    scaled_matrix = constraint_matrix @ inverse_hessian
    return QuadraticProgram.from_gram_matrix(
        gram_matrix=scaled_matrix @ constraint_matrix.T,
        values=-scaled_matrix @ linearization.gradient,
        lower_limits=lower_limits,
        upper_limits=upper_limits,
    )


# Phase 3: the line search.


def _compute_step_sizes(run: Run) -> Tensor:
    """Returns a decreasing geometric series [N] that begins with the full step, 1."""
    log_ratio = compute_log_step_ratio(get_particle_count(run).double(), _LINE_SPAN, _MAX_STEP_RATIO)
    return (-log_ratio * make_particle_indices(run)).exp()


def _process_line_batch(run: Run, state: SqpState) -> tuple[SqpState, Tensor]:
    """Moves to the best point of the line. Also returns the merit decrease predicted for the full step."""
    linearization = state.linearization
    constraint_rows = make_index_range(len(linearization.constraint_values), run.low) + get_dimension(run)
    multipliers = state.subproblem.multipliers[constraint_rows] / compute_jacobian_norms(linearization)
    bound_multipliers = state.subproblem.multipliers[make_variable_indices(run)]

    # Powell's update of the penalty weights.
    min_weights = _PENALTY_FACTOR * multipliers.abs()
    penalty_weights = torch.maximum(min_weights, (state.penalty_weights + min_weights) / 2)
    lower_limits, upper_limits = compute_constraint_limits(run, linearization)

    def compute_penalty(constraint_values: Tensor) -> Tensor:
        violations = torch.maximum(constraint_values - upper_limits, lower_limits - constraint_values)
        return (penalty_weights * violations.clamp(min=0)).sum(-1)

    direction = get_direction(run, state)
    base_penalty = compute_penalty(linearization.constraint_values)
    base_merit = linearization.cost + base_penalty
    predicted_decrease = base_penalty - linearization.gradient @ direction
    merits = run.score.cost.double() + compute_penalty(get_constraints(run).values.double())
    merits = merits.where(merits < math.inf, math.inf)  # replaces NaN

    is_full_step_sufficient = merits[0] < base_merit - _SUFFICIENT_DECREASE * predicted_decrease
    best_index = argmin(merits).where(~is_full_step_sufficient, 0)
    improved = merits[best_index] < base_merit
    step_size = _compute_step_sizes(run)[best_index]
    last_step = step_size * direction
    keeps_hessian = improved
    if run.kinds is not None:
        # Switching a variable off is necessary whatever it costs, and leaves the line.
        switches_off = (find_zeroed_variables(run, state) & (state.base != 0)).any()
        improved = improved | (switches_off & (merits[best_index] < math.inf))
        last_step = last_step.where(improved & (~switches_off | (best_index == 0)), 0.0)
        # No later descent repeats these discrete values, so the second-order steps keep the curvature.
        keeps_hessian = improved | (state.step_count < count_first_order_steps(run))

    lagrangian_gradient = linearization.gradient + multipliers @ linearization.jacobian
    min_step_count = count_first_order_steps(run).where(~improved, 0)
    updated = state._replace(
        base=clip_points(run, run.position[best_index]).where(improved, state.base),
        evaluated_count=torch.zeros_like(state.evaluated_count),
        inverse_hessian=records.map_leaves(
            lambda leaf: leaf.where(keeps_hessian, 0.0), state.inverse_hessian
        ),
        multipliers=multipliers,
        penalty_weights=penalty_weights,
        last_step=last_step,
        last_lagrangian_gradient=lagrangian_gradient,
        # The subproblem's stationarity condition gives B s without B.
        predicted_gradient_change=-step_size * (lagrangian_gradient + bound_multipliers),
        step_count=torch.maximum(state.step_count + 1, min_step_count),
        failure_count=torch.where(improved, 0, state.failure_count + 1),
        progress=state.progress._replace(step=(step_size * compute_norm(direction)).to(run.low)),
    )
    if has_true_jacobian(run):  # after the full step, this batch already has the next derivatives
        updated = select_record(improved & (best_index == 0), read_true_derivatives(run, updated), updated)
    return updated, predicted_decrease.abs()
