"""Sequential quadratic programming for thousands of variables or constraints.

The stencil and the line search are those of `SequentialQuadratic`. The Hessian is L-BFGS's, and an interior
point method solves the subproblem, in which inactive constraints cost almost nothing. That solver branches on
its data, so it runs in eager torch between the iterations.

The iterates of SQP are infeasible until they have converged, which a large problem's budget may not allow.
So a few Newton steps on the constraints, with the Jacobian that is already known, follow the line search.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.swarm.move import Rounds, Run, clip_points
from torchswarm.swarm.moves import sqp_model
from torchswarm.swarm.moves.interior_point import LowRankHessian, Solution, solve_program
from torchswarm.swarm.moves.quasi_newton import QuasiNewton
from torchswarm.swarm.moves.run_tensors import (
    get_box_width,
    get_particle_count,
    make_particle_indices,
)
from torchswarm.swarm.moves.sequential_quadratic import SequentialQuadratic
from torchswarm.swarm.moves.sqp_model import LINE_SEARCH_PHASE, SUBPROBLEM_PHASE, SqpState
from torchswarm.swarm.moves.tensor_ops import argmin, select_record
from torchswarm.threads import use_threads

# The constants below were chosen empirically.
_HISTORY_LENGTH = 20  # the pairs (s, y) that L-BFGS keeps
_INITIAL_NEWTON_STEP = 1.0  # in box widths
_MIN_CURVATURE_RATIO = 1e-12  # a pair is left out if the later ones leave this fraction of its curvature
_MAX_RESTORATIONS = 6  # the Newton steps on the constraints after a line search
_MAX_RESTORATION_RATIO = 0.5  # another one follows a step that reduced the violation to this fraction
_RESTORATION_SPAN = 0.5  # the step sizes of a batch lie within this distance of 1
_RESTORATION_PERIOD = 5  # with true derivatives, a step is cheap, so only one in this many is restored

# Further values of `SqpState.evaluated_count`.
_RESTORATION_SUBPROBLEM_PHASE = -3
_RESTORATION_PHASE = -4


class History(NamedTuple):
    """The latest pairs (s, y), with the oldest first. Rows of zeros stand for no pair."""

    steps: Tensor  # [_HISTORY_LENGTH, D]
    gradient_changes: Tensor  # [_HISTORY_LENGTH, D]: after Powell's damping
    scale: Tensor  # of the initial Hessian, or 0 while unset


class Subproblem(NamedTuple):
    """The solution of the latest quadratic program, for the D variables and then the C constraints."""

    values: Tensor  # [M]: the first D are the step
    multipliers: Tensor  # [M]
    restoration_count: Tensor  # since the last line search


class LargeSequentialQuadratic(SequentialQuadratic):
    """Replaces `SequentialQuadratic` above `MAX_QP_ROWS` variables and constraints.

    Args:
        hop: The search restarts within this many box widths of the run's best point.
    """

    def _create_model(self, variable_zeros: Tensor, row_zeros: Tensor) -> tuple[Any, Any]:
        pairs = make_index_range(_HISTORY_LENGTH, variable_zeros)[:, None] * variable_zeros
        return History(pairs, pairs, row_zeros[0]), Subproblem(row_zeros, row_zeros, row_zeros[0].int())

    def loops(self) -> Sequence[Rounds]:
        return ()

    def period(self, particles: int, dim: int) -> int:
        return 1

    def is_refresh_due(self, state: SqpState) -> Tensor:
        phase = state.evaluated_count
        return (phase == SUBPROBLEM_PHASE) | (phase == _RESTORATION_SUBPROBLEM_PHASE)

    @use_threads(1)  # the rounding must not depend on the number of cores
    def refresh(self, run: Run, parameters: QuasiNewton.Parameters, state: SqpState) -> SqpState:
        if state.evaluated_count == SUBPROBLEM_PHASE:
            return _solve_subproblem(run, state)
        return _solve_restoration(run, state)

    def ask(self, run: Run, parameters: QuasiNewton.Parameters, state: SqpState) -> tuple[Tensor, SqpState]:
        points, state = super().ask(run, parameters, state)
        offsets = _compute_restoration_sizes(run)[:, None] * sqp_model.get_direction(run, state)
        restoration_points = sqp_model.place_line_points(run, state, offsets)
        return restoration_points.where(state.evaluated_count == _RESTORATION_PHASE, points), state

    def tell(self, run: Run, parameters: QuasiNewton.Parameters, state: SqpState) -> SqpState:
        updated = super().tell(run, parameters, state)
        has_stepped = (state.evaluated_count == LINE_SEARCH_PHASE) & (updated.failure_count == 0)
        is_due = has_stepped & (updated.step_count > 0)
        if sqp_model.has_true_jacobian(run):
            is_due = is_due & (updated.step_count % _RESTORATION_PERIOD == 0)
        index = argmin((run.position - updated.base).abs().sum(1))
        restoring = _begin_restoration(run, updated, index, torch.zeros_like(state.step_count))
        updated = select_record(is_due & (run.score.violation[index] > 0), restoring, updated)
        was_restoration = state.evaluated_count == _RESTORATION_PHASE
        return select_record(was_restoration, _process_restoration_batch(run, state), updated)


def _solve_subproblem(run: Run, state: SqpState) -> SqpState:
    """Updates the Hessian, and solves the quadratic program for the next step."""
    gradient = state.linearization.gradient
    history: History = state.inverse_hessian
    if history.scale > 0:
        history = _record_step(history, state)
    else:
        scale = gradient.norm() / _INITIAL_NEWTON_STEP
        history = history._replace(scale=scale.where(scale > 0, 1.0))
    solution = _solve_linearized(run, state, gradient, _build_hessian(history))
    return state._replace(
        inverse_hessian=history,
        subproblem=_store_solution(state, solution),
        evaluated_count=torch.full_like(state.evaluated_count, LINE_SEARCH_PHASE),
    )


def _record_step(history: History, state: SqpState) -> History:
    step = state.last_step
    predicted_gradient_change = _build_hessian(history).multiply(step)
    gradient_change = sqp_model.damp_gradient_change(state, predicted_gradient_change)
    curvature = step @ gradient_change
    if not (curvature > 0 and gradient_change.isfinite().all()):
        return history
    return History(
        steps=torch.cat([history.steps[1:], step[None]]),
        gradient_changes=torch.cat([history.gradient_changes[1:], gradient_change[None]]),
        scale=gradient_change.norm() / step.norm(),
    )


def _build_hessian(history: History) -> LowRankHessian:
    """Unrolls the BFGS updates (Nocedal and Wright, "Numerical Optimization", 2006, procedure 7.6)."""
    is_used = history.steps.any(1)
    steps = history.steps[is_used]
    changes = history.gradient_changes[is_used]
    added = changes / (steps * changes).sum(1, keepdim=True).sqrt()
    # The subtracted vectors are L⁻¹ (σ S + tril(S addedᵀ, −1) added), for a Cholesky factor L.
    couplings = (steps @ added.T).tril(-1)
    gram = history.scale * steps @ steps.T + couplings @ couplings.T
    gram.diagonal().mul_(1 + _MIN_CURVATURE_RATIO)
    factor, status = torch.linalg.cholesky_ex(gram)
    if status:
        return LowRankHessian(history.scale, steps[:0], steps[:0, 0])
    subtracted = torch.linalg.solve_triangular(factor, history.scale * steps + couplings @ added, upper=False)
    signs = torch.ones_like(steps[:, 0])
    return LowRankHessian(history.scale, torch.cat([added, subtracted]), torch.cat([signs, -signs]))


def _solve_linearized(run: Run, state: SqpState, gradient: Tensor, hessian: LowRankHessian) -> Solution:
    jacobian = state.linearization.jacobian
    matrix = jacobian / sqp_model.compute_jacobian_norms(state.linearization)[:, None]
    return solve_program(gradient, hessian, matrix, torch.stack(sqp_model.compute_row_limits(run, state)))


def _store_solution(state: SqpState, solution: Solution) -> Subproblem:
    """The multiplier of an exceeded limit is only the solver's penalty, which would distort the Hessian."""
    values = torch.zeros_like(solution.multipliers)
    values[: len(solution.step)] = solution.step
    multipliers = solution.multipliers
    if solution.is_exceeded.any():
        multipliers = multipliers * (state.linearization.gradient.norm() / multipliers.norm()).clamp(max=1)
    return Subproblem(values, multipliers, state.subproblem.restoration_count)


def _begin_restoration(run: Run, state: SqpState, index: Tensor, restoration_count: Tensor) -> SqpState:
    """The particle `index` is at the base point."""
    values = sqp_model.get_constraints(run).values[index].double()
    return state._replace(
        evaluated_count=torch.full_like(state.evaluated_count, _RESTORATION_SUBPROBLEM_PHASE),
        linearization=state.linearization._replace(constraint_values=values),
        subproblem=state.subproblem._replace(restoration_count=restoration_count),
    )


def _solve_restoration(run: Run, state: SqpState) -> SqpState:
    """Finds the shortest step that satisfies the linearized constraints."""
    zeros = torch.zeros_like(state.last_step)
    identity = LowRankHessian(zeros.new_ones(()), zeros.new_empty(0, len(zeros)), zeros[:0])
    return state._replace(
        subproblem=_store_solution(state, _solve_linearized(run, state, zeros, identity)),
        evaluated_count=torch.full_like(state.evaluated_count, _RESTORATION_PHASE),
    )


def _compute_restoration_sizes(run: Run) -> Tensor:
    """Returns step sizes [N] on alternate sides of the Newton step, 1, and most densely near that."""
    particles = make_particle_indices(run)
    distances = _RESTORATION_SPAN * (particles.double() / get_particle_count(run)) ** 2
    return 1 + distances.where(particles % 2 == 1, -distances)


def _process_restoration_batch(run: Run, state: SqpState) -> SqpState:
    """Moves to the best point if that reduces the violation. Then a stencil or another restoration begins."""
    index = run.score.argmin()
    violation = run.score.violation[index]
    base_violation = sqp_model.compute_violation(run, state.linearization.constraint_values)
    improved = violation < base_violation
    base = clip_points(run, run.position[index]).where(improved, state.base)
    width = get_box_width(run)
    updated = state._replace(
        base=base,
        evaluated_count=torch.zeros_like(state.evaluated_count),
        last_step=state.last_step + ((base - state.base) / width).where(width > 0, 0.0),
        last_seen_best=run.found.score,
        progress=state.progress.record_batch(run.score, state.progress.step),
    )
    restoration_count = state.subproblem.restoration_count + 1
    is_converging = (violation > 0) & (violation < _MAX_RESTORATION_RATIO * base_violation)
    should_continue = is_converging & (restoration_count < _MAX_RESTORATIONS)
    return select_record(should_continue, _begin_restoration(run, updated, index, restoration_count), updated)
