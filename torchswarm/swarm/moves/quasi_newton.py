"""BFGS with finite-difference gradients and a batched line search.

The move alternates between two phases of one or more iterations each: it evaluates a finite-difference
stencil around a base point, and then a batch of step sizes along the search direction.

The inverse Hessian is kept in product form (Brodlie, Gourlay and Greenstadt, 1973). The differences are taken
along the rows of its factor, so ill-conditioning does not reduce their accuracy. In high dimensions,
nonlinear conjugate gradients (Polak and Ribière, 1969) replace the matrix.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.swarm.move import Run
from torchswarm.swarm.moves import active_set
from torchswarm.swarm.moves.finite_differences import (
    compute_epsilon_power,
    orient_spacing,
    should_repeat_batch,
)
from torchswarm.swarm.moves.line_search import (
    compute_log_step_ratio,
    minimize_tangent_parabola,
    minimize_three_point_parabola,
)
from torchswarm.swarm.moves.matrix_move import MatrixMove
from torchswarm.swarm.moves.progress import MoveProgress
from torchswarm.swarm.moves.restarts import sample_restart_point
from torchswarm.swarm.moves.run_tensors import (
    get_box_width,
    get_dimension,
    get_particle_count,
    make_particle_indices,
    make_scalar,
    make_variable_indices,
)
from torchswarm.swarm.moves.tensor_ops import argmin, compute_norm, make_diagonal_mask, select_record
from torchswarm.swarm.ranking import Score

# The constants below were chosen empirically.

# The first step.
_INITIAL_STEP = 0.1  # the expected length of the first step, in box widths
_INITIAL_NEWTON_STEP = 10.0  # in box widths; BFGS corrects an overestimate faster than an underestimate

# Finite differences.
_SPACING_EXPONENT = 1 / 3  # the relative spacing is the machine epsilon to this power
_FAILURE_SPACING_FACTOR = 100.0  # multiplies the relative spacing after a failure
_MAX_RELATIVE_SPACING = 0.1  # limits the relative spacing after a failure
_SURPLUS_DISTANCE_EXPONENT = 8  # points beyond the stencil lie at 2, 3, ... to this power times the spacing

# The line search.
_LINE_SPAN = 1e3  # the ratio of the largest step size of a batch to the smallest
_MAX_STEP_RATIO = 3.0  # the largest ratio of consecutive step sizes
_MAX_EXTRAPOLATION = 3  # the largest accepted step, relative to the best evaluated step
_MIN_BACKTRACK = 1e-3  # after a miss, the new center step is at least this fraction of the smallest step...
_MAX_BACKTRACK = 0.1  # ...and at most this fraction
_NEGLIGIBLE_DECREASE = (
    1e-6  # a step to a bound that predicts this fraction of `decrease` needs no improvement
)
_MIN_DECREASE_RATIO = 0.1  # `decrease` falls to no less than this fraction in one step

# Recovery. From the first failure on, the differences are central and wider.
_RESET_FAILURE_COUNT = 2  # the failure that resets the inverse Hessian
_RESTART_FAILURE_COUNT = 3  # the failure that restarts the search
_RESTART_TOLERANCE = 1e-4  # restart when `decrease` is this fraction of the gap to the run's best cost
_MAX_STALLED_STEPS = 4  # restart after this many steps without improvement, where a step counts as...
_STEP_OVERHEAD_ITERATIONS = 3  # ...this many iterations plus those of a central stencil

_LINE_SEARCH_PHASE = -1  # the value of `Stencil.evaluated_count` during a line search


class Stencil(NamedTuple):
    """The finite-difference evaluations so far.

    The points are, in order: the base point, a forward step along each row of the factor, and as many
    backward steps as fit in the last batch.
    """

    evaluated_count: Tensor  # or `_LINE_SEARCH_PHASE`
    forward_values: Tensor  # [D]: inf if not evaluated
    backward_values: Tensor  # [D]: inf if not evaluated
    is_repeat: Tensor  # 1 if the next batch repeats the last one, in which an evaluation failed


class LineSearch(NamedTuple):
    """The current or most recent line search. Step sizes are multiples of `direction`."""

    gradient: Tensor  # [D]: the derivatives along the rows of the factor
    direction: Tensor  # [D]: in box widths
    center_step: Tensor  # the geometric mean of the batch's step sizes
    accepted_step: Tensor  # the step size that led to the base point, or 0 to skip the BFGS update
    miss_count: Tensor  # the batches on this line that did not improve on the base point


class QuasiNewton(MatrixMove):
    """BFGS on finite differences.

    Args:
        hop: The search restarts within this many box widths of the run's best point.
    """

    class Parameters(NamedTuple):
        hop: float = 1.0

    class State(NamedTuple):
        base: Tensor  # [D]: the current iterate
        base_value: Tensor
        factor: (
            Tensor  # [D, D], or a scalar for conjugate gradients: the inverse Hessian is factor.T @ factor
        )
        is_factor_unset: Tensor  # 1 until a nonzero gradient has set the factor's scale
        decrease: Tensor  # the decrease of the value in recent steps
        failure_count: Tensor
        minimizes_violation: Tensor  # 1 if the value is the constraint violation, 0 if it is the cost
        last_seen_best: Score  # the run's best score after this move's last iteration
        stencil: Stencil
        line_search: LineSearch
        progress: MoveProgress

    def start(self, run: Run, parameters: Parameters) -> State:
        zero = make_scalar(run, 0)
        zero_count = torch.zeros_like(run.age)
        zero_vector = torch.zeros_like(run.found.position)
        return self.State(
            base=run.found.position,
            base_value=zero,
            factor=zero_vector[:, None] * zero_vector if self.full else zero,
            is_factor_unset=zero_count + 1,
            decrease=zero,
            failure_count=zero_count,
            minimizes_violation=(run.found.score.violation > 0).int(),
            last_seen_best=run.found.score,
            stencil=Stencil(zero_count, zero_vector, zero_vector, zero_count),
            line_search=LineSearch(zero_vector, zero_vector, zero, zero, zero_count),
            progress=MoveProgress.from_initial_step(run, _INITIAL_STEP),
        )

    def ask(self, run: Run, parameters: Parameters, state: State) -> tuple[Tensor, State]:
        # If another move has found a better point, start there. An unset factor need not be cleared.
        state_at_best = self.start(run, parameters)
        state_at_best = state_at_best._replace(
            factor=state.factor,
            progress=state_at_best.progress._replace(restarts=state.progress.restarts),
        )
        state = select_record(run.found.score.is_better_than(state.last_seen_best), state_at_best, state)

        stencil_offsets = self._compute_stencil_offsets(run, state)
        line_offsets = _compute_step_sizes(run, state)[:, None] * state.line_search.direction
        offsets = line_offsets.where(state.stencil.evaluated_count == _LINE_SEARCH_PHASE, stencil_offsets)
        return state.base + get_box_width(run) * offsets, state

    def tell(self, run: Run, parameters: Parameters, state: State) -> State:
        violation, cost = run.score
        values = violation.where(state.minimizes_violation != 0, cost.where(violation == 0, math.inf))
        was_line_search = state.stencil.evaluated_count == _LINE_SEARCH_PHASE
        updated = select_record(
            was_line_search,
            _process_line_batch(run, state, values),
            self._process_stencil_batch(run, state, values),
        )
        updated = _recover_from_failure(updated, updated.failure_count > state.failure_count)
        updated = updated._replace(
            last_seen_best=run.found.score,
            progress=state.progress.record_batch(run.score, updated.progress.step),
        )

        # Once a feasible point is known, a search that minimized the violation restarts there.
        became_feasible = (updated.minimizes_violation != 0) & (run.found.score.violation == 0)
        restarted = self.start(run, parameters)._replace(
            base=run.found.position.where(became_feasible, sample_restart_point(run, parameters.hop)),
            factor=updated.factor,
            progress=updated.progress.record_restart(run, _INITIAL_STEP),
        )
        should_restart = became_feasible | _has_search_ended(run, updated, was_line_search)
        return select_record(should_restart, restarted, updated)

    def _compute_stencil_offsets(self, run: Run, state: State) -> Tensor:
        """Returns the offsets [N, D] of the next stencil points from the base point, in box widths."""
        # The base point has index −1. Pass 0 over the rows steps forward, pass 1 backward, and later passes
        # use the surplus points to sample farther away.
        indices = state.stencil.evaluated_count + make_particle_indices(run) - 1
        dimension = get_dimension(run)
        rows = indices % dimension
        passes = indices // dimension
        signs = torch.where(passes % 2 == 0, 1.0, -1.0).to(run.low)
        multiples = signs * (1 + passes // 2).to(run.low) ** _SURPLUS_DISTANCE_EXPONENT
        distances = (multiples * _compute_spacing(run, state)[rows]).where(indices >= 0, 0.0)

        unit_vectors = (rows[:, None] == make_variable_indices(run)).to(run.low)
        factor_rows = state.factor[rows] if self.full else state.factor * unit_vectors
        return distances[:, None] * unit_vectors.where(state.is_factor_unset != 0, factor_rows)

    def _process_stencil_batch(self, run: Run, state: State, values: Tensor) -> State:
        """Records a batch of stencil values, and begins a line search if the stencil is complete."""
        is_active = active_set.find_active_variables(run, state.base)
        should_repeat = should_repeat_batch(run, state.stencil.evaluated_count, state.stencil.is_repeat)
        state = _record_stencil_values(run, state, values, is_active, should_repeat)
        gradient = self._estimate_gradient(run, state, is_active)
        dimension = get_dimension(run)
        difference_count = torch.where(state.failure_count > 0, 2 * dimension, dimension)
        is_complete = state.stencil.evaluated_count > difference_count
        return select_record(is_complete, self._begin_line_search(state, gradient, is_active), state)

    def _estimate_gradient(self, run: Run, state: State, is_active: Tensor) -> Tensor:
        """Returns the derivatives [D] along the factor's rows, with 0 for variables that stay on a bound.

        A difference is central if both of its values are finite, and otherwise one-sided.
        """
        stencil = state.stencil
        has_forward = stencil.forward_values < math.inf
        has_backward = stencil.backward_values < math.inf
        forward_values = stencil.forward_values.where(has_forward, state.base_value)
        backward_values = stencil.backward_values.where(has_backward, state.base_value)
        differences = forward_values - backward_values
        side_counts = has_forward.to(run.low) + has_backward.to(run.low)
        gradient = differences / (side_counts * _compute_spacing(run, state))
        gradient = gradient.where(gradient.isfinite(), 0.0)

        stays_on_bound = differences >= 0  # the forward step leads away from the bound
        if self.full:
            threshold = active_set.compute_release_threshold(state.factor, gradient, is_active)
            stays_on_bound = stays_on_bound | ((state.is_factor_unset == 0) & (gradient.square() < threshold))
        return gradient.where(~(is_active & stays_on_bound), 0.0)

    def _begin_line_search(self, state: State, gradient: Tensor, is_active: Tensor) -> State:
        """Updates the curvature model with the new gradient, and chooses the next direction and steps."""
        previous = state.line_search
        is_unset = state.is_factor_unset != 0
        gradient_norm = compute_norm(gradient)
        initial_scale = (_INITIAL_NEWTON_STEP / gradient_norm).sqrt().where(gradient_norm > 0, 1.0)
        gradient_change = (gradient - previous.gradient).where(~is_active, 0.0)
        can_update = ~is_unset & (previous.accepted_step > 0)

        if self.full:
            factor, updated_gradient = _apply_bfgs_update(state, gradient, gradient_change, can_update)
            factor = (initial_scale * make_diagonal_mask(gradient)).where(is_unset, factor)
            gradient = (initial_scale * gradient).where(is_unset, updated_gradient)
            direction = -gradient @ factor
        else:
            # Polak and Ribière's β, clipped at 0 (Nocedal and Wright, 2006, eqs. 5.44 and 5.45).
            beta = (gradient @ gradient_change / (previous.gradient @ previous.gradient)).clamp(min=0)
            beta = beta.where(can_update, 0.0)
            factor = initial_scale.where(is_unset, state.factor)
            gradient = (initial_scale * gradient).where(is_unset, gradient)
            direction = (beta * previous.direction).where(can_update, 0.0) - factor * gradient

        # Expect the same decrease as in the last step (Nocedal and Wright, 2006, eq. 3.60).
        decrease = (0.5 * gradient_norm * state.progress.step).where(is_unset, state.decrease)
        center_step = torch.minimum(2 * decrease / (gradient @ gradient), previous.accepted_step.clamp(min=1))
        is_descent = (gradient_norm > 0) & (center_step > 0)
        line_search_phase = torch.full_like(state.stencil.evaluated_count, _LINE_SEARCH_PHASE)
        return state._replace(
            factor=factor,
            is_factor_unset=state.is_factor_unset & ~(gradient_norm > 0).int(),
            decrease=decrease,
            failure_count=state.failure_count + ~is_descent,
            stencil=state.stencil._replace(evaluated_count=line_search_phase),
            line_search=LineSearch(
                gradient=gradient,
                direction=direction,
                center_step=center_step,
                accepted_step=previous.accepted_step,
                miss_count=torch.zeros_like(previous.miss_count),
            ),
        )


def _compute_spacing(run: Run, state: QuasiNewton.State) -> Tensor:
    """Returns the signed forward step [D] along each row of the factor. It shrinks with the progress."""
    narrow_spacing = compute_epsilon_power(run, _SPACING_EXPONENT)
    wide_spacing = (_FAILURE_SPACING_FACTOR * narrow_spacing).clamp(max=_MAX_RELATIVE_SPACING)
    relative_spacing = wide_spacing.where(state.failure_count > 0, narrow_spacing)
    length_scale = state.progress.step.where(state.is_factor_unset != 0, state.decrease.sqrt())
    return orient_spacing(run, state.base, relative_spacing * length_scale)


def _record_stencil_values(
    run: Run, state: QuasiNewton.State, values: Tensor, is_active: Tensor, should_repeat: Tensor
) -> QuasiNewton.State:
    """Stores a batch's `values` [N] in the stencil. Active variables get no backward value.

    With `should_repeat`, the stencil does not advance. A repeated batch only fills the missing values.
    """
    particle_count = get_particle_count(run)
    evaluated_count = state.stencil.evaluated_count
    is_repeat = state.stencil.is_repeat != 0

    def merge_values(stored_values: Tensor, batch_indices: Tensor) -> Tensor:
        is_in_batch = (batch_indices >= 0) & (batch_indices < particle_count)
        is_same_stencil = (evaluated_count > 0) | is_repeat
        stored_values = stored_values.where(is_same_stencil, math.inf)
        is_in_batch = is_in_batch & ~(is_repeat & (stored_values < math.inf))
        return values[batch_indices.where(is_in_batch, 0)].where(is_in_batch, stored_values)

    forward_indices = 1 + make_variable_indices(run) - evaluated_count
    backward_indices = forward_indices + get_dimension(run)
    backward_values = merge_values(state.stencil.backward_values, backward_indices)
    has_base_value = is_repeat & (state.base_value < math.inf)
    return state._replace(
        base_value=values[0].where((evaluated_count == 0) & ~has_base_value, state.base_value),
        stencil=Stencil(
            evaluated_count=evaluated_count.where(should_repeat, evaluated_count + particle_count),
            forward_values=merge_values(state.stencil.forward_values, forward_indices),
            backward_values=backward_values.where(~is_active, math.inf),
            is_repeat=should_repeat.int(),
        ),
    )


def _apply_bfgs_update(
    state: QuasiNewton.State, gradient: Tensor, gradient_change: Tensor, can_update: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the factor after BFGS's rank-one update, and `gradient` along the new factor's rows.

    In the basis of the old factor's rows, with the step s and the gradient change y, the factor is multiplied
    by I + u sᵀ, where u = s / (‖s‖ √(sᵀy)) − y / sᵀy. The update is skipped unless sᵀy > 0.
    """
    previous = state.line_search
    step = -previous.accepted_step * previous.gradient
    curvature = step @ gradient_change
    update_vector = step / ((step @ step).sqrt() * curvature.sqrt()) - gradient_change / curvature
    update_vector = update_vector.where(can_update & (curvature > 0), 0.0)
    factor = state.factor + update_vector[:, None] * (previous.accepted_step * previous.direction)
    return factor, gradient + update_vector * (step @ gradient)


def _compute_step_to_bound(run: Run, state: QuasiNewton.State) -> Tensor:
    """Returns the step size at which the line first reaches a bound, or inf."""
    return active_set.compute_breakpoints(run, state.base, state.line_search.direction).amin()


def _compute_step_sizes(run: Run, state: QuasiNewton.State) -> Tensor:
    """Returns a geometric series [N] of step sizes. The first one to reach a bound ends exactly there."""
    particles = make_particle_indices(run)
    particle_count = get_particle_count(run)
    log_ratio = compute_log_step_ratio(particle_count.to(run.low), _LINE_SPAN, _MAX_STEP_RATIO)
    doubled_exponents = 2 * particles + 1 - particle_count
    step_sizes = state.line_search.center_step * (0.5 * log_ratio * doubled_exponents).exp()
    step_to_bound = _compute_step_to_bound(run, state)
    return step_to_bound.where(particles == (step_sizes < step_to_bound).sum(), step_sizes)


def _find_neighbor_indices(run: Run, index: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the nearest steps before and after the step `index` whose evaluations have not failed.

    The first index is −1 if there is no such step, and the second is then that of the last step.
    """
    particles = make_particle_indices(run)
    has_value = run.score.violation < math.inf
    left_index = particles.where(has_value & (particles < index), -1).amax()
    right_index = particles.where(has_value & (particles > index), get_particle_count(run) - 1).amin()
    return left_index, right_index


def _process_line_batch(run: Run, state: QuasiNewton.State, values: Tensor) -> QuasiNewton.State:
    """Steps to the interpolated minimum of the line, or repeats the line search with other step sizes."""
    line_search = state.line_search
    step_sizes = _compute_step_sizes(run, state)
    last_index = get_particle_count(run) - 1
    best_index = argmin(values)
    best_step = step_sizes[best_index]
    best_value = values[best_index]
    improved = best_value < state.base_value

    # Interpolate between the best step's neighbors. The base point is the left neighbor of the first step.
    left_index, right_index = _find_neighbor_indices(run, best_index)
    left_step = step_sizes[left_index.clamp(min=0)].where(left_index >= 0, 0.0)
    left_value = values[left_index.clamp(min=0)].where(left_index >= 0, state.base_value)
    interpolated_step = minimize_three_point_parabola(
        (left_step, best_step, step_sizes[right_index]), (left_value, best_value, values[right_index])
    )

    # At either end of the batch, the derivative at the base point replaces the missing neighbor.
    descent_rate = line_search.gradient @ line_search.gradient
    end_index = best_index.where(improved, 0)
    extrapolated_step = minimize_tangent_parabola(
        state.base_value, descent_rate, step_sizes[end_index], values[end_index]
    )
    step = interpolated_step.where(best_index < last_index, extrapolated_step)
    step = step.where(step > 0, best_step)

    # The projected line has a kink at a bound, so no parabola fits both sides of it.
    step_to_bound = _compute_step_to_bound(run, state)
    is_at_bound = best_step == step_to_bound
    step = torch.minimum(extrapolated_step, best_step).where(is_at_bound, step)

    is_negligible_step = is_at_bound & (descent_rate * best_step < _NEGLIGIBLE_DECREASE * state.decrease)
    missed = ~improved & ~is_negligible_step
    max_step = _MAX_EXTRAPOLATION * best_step
    was_too_short = ~missed & (best_index == last_index) & (step > max_step) & (last_index > 1)
    step = torch.minimum(step, max_step)

    shorter_center = torch.maximum(extrapolated_step, _MIN_BACKTRACK * step_sizes[0])
    shorter_center = torch.minimum(shorter_center, _MAX_BACKTRACK * step_sizes[0])
    longer_center = best_step * best_step / line_search.center_step
    retry_state = state._replace(
        failure_count=state.failure_count + (missed & (line_search.miss_count > 0)),
        line_search=line_search._replace(
            center_step=shorter_center.where(missed, longer_center),
            miss_count=line_search.miss_count + missed,
        ),
    )

    min_decrease = state.decrease.where(is_at_bound, _MIN_DECREASE_RATIO * state.decrease)
    decrease = torch.maximum(state.base_value - best_value, min_decrease)
    accepted_state = _accept_step(run, state, step, step_to_bound)._replace(decrease=decrease)
    return select_record(missed | was_too_short, retry_state, accepted_state)


def _accept_step(
    run: Run, state: QuasiNewton.State, step: Tensor, step_to_bound: Tensor
) -> QuasiNewton.State:
    """Moves the base point by the step size `step`, and begins a new stencil."""
    direction = state.line_search.direction
    base = active_set.take_projected_step(run, state.base, direction, step)
    factor = state.factor
    if factor.ndim > 0:
        factor = active_set.decouple_active_variables(factor, active_set.find_active_variables(run, base))
    return state._replace(
        base=base,
        factor=factor,
        stencil=state.stencil._replace(evaluated_count=torch.zeros_like(state.stencil.evaluated_count)),
        line_search=state.line_search._replace(accepted_step=step.where(step < step_to_bound, 0.0)),
        progress=state.progress._replace(step=step * compute_norm(direction)),
    )


def _recover_from_failure(state: QuasiNewton.State, failed: Tensor) -> QuasiNewton.State:
    """If `failed`, begins a new stencil at the same base point. Repeated failures also reset the factor."""
    should_reset = failed & (state.failure_count >= _RESET_FAILURE_COUNT)
    return state._replace(
        is_factor_unset=state.is_factor_unset | should_reset,
        stencil=state.stencil._replace(evaluated_count=state.stencil.evaluated_count.where(~failed, 0)),
        line_search=state.line_search._replace(
            accepted_step=state.line_search.accepted_step.where(~failed, 0.0)
        ),
    )


def _has_search_ended(run: Run, state: QuasiNewton.State, was_line_search: Tensor) -> Tensor:
    """Whether the search is converging to a worse point than the run's best, has stalled, or has failed."""
    cost_gap = state.progress.best.cost - run.found.score.cost
    is_decrease_small = state.decrease < _RESTART_TOLERANCE * cost_gap
    has_converged = was_line_search & (state.minimizes_violation == 0) & is_decrease_small
    iterations_per_step = 2 * get_dimension(run) // get_particle_count(run) + _STEP_OVERHEAD_ITERATIONS
    has_stalled = state.progress.stall_count > _MAX_STALLED_STEPS * iterations_per_step
    return has_converged | has_stalled | (state.failure_count >= _RESTART_FAILURE_COUNT)
