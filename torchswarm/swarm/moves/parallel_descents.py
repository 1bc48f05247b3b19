"""With true gradients, each particle is a quasi-Newton descent of its own, which takes a step per iteration.

The descents are not synchronized: one that rejects its trial point backtracks in the next iteration, and one
that ends hops to a new start. A descent ends early once it is clear that it won't reach the run's best cost.
Variables on a bound are handled by projection (Bertsekas, 1982). Lengths are in box widths, and equation
numbers refer to Nocedal and Wright, "Numerical Optimization" (2006).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.swarm.move import Run
from torchswarm.swarm.moves import active_set
from torchswarm.swarm.moves.curvature import Curvature, FullMatrix, LimitedMemory, compute_row_products
from torchswarm.swarm.moves.hopping import Hops
from torchswarm.swarm.moves.line_search import minimize_tangent_parabola
from torchswarm.swarm.moves.matrix_move import MatrixMove
from torchswarm.swarm.moves.progress import MoveProgress
from torchswarm.swarm.moves.quasi_newton import QuasiNewton
from torchswarm.swarm.moves.run_tensors import get_box_center, get_box_width, make_particle_indices
from torchswarm.swarm.moves.tensor_ops import argmin
from torchswarm.swarm.ranking import Score

_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant (eq. 3.4)
_MIN_BACKTRACK = 0.1  # a rejected step shrinks to at least this fraction...
_MAX_BACKTRACK = 0.5  # ...and at most this fraction, as is customary

# The constants below were chosen empirically, on generated problems.
_INITIAL_STEP = 0.15  # the length of a descent's first step
_MAX_STEP_GROWTH = 4.0  # the largest ratio of the lengths of consecutive steps
_CONCAVE_STEP_GROWTH = 3.0  # the smallest such ratio after a step that found no positive curvature
_MAX_REJECTIONS = 12  # consecutive rejections, after which the curvature is forgotten or the descent ends
_DECREASE_MEMORY = 0.5  # `decrease` falls to no less than this fraction in one step
_GAP_TOLERANCE = 1e-2  # a descent ends when `decrease` is this fraction of its gap to the run's best cost
_TYPICAL_GAP_FRACTION = 0.1  # a gap counts as at least this fraction of `typical_gap`


class Descents(NamedTuple):
    """The state [N, ...] of each particle's descent."""

    base: Tensor  # [N, D]: the current iterate
    cost: Tensor  # at `base`; inf until the starting point is evaluated
    gradient: Tensor  # [N, D]: at `base`
    step: Tensor  # [N, D]: from `base` to the next trial point, before the projection onto the box
    newton_rate: Tensor  # gᵀHg, for the gradient g and the inverse Hessian H
    decrease: Tensor  # of the cost in recent steps
    rejection_count: Tensor  # since the last accepted step


class ParallelDescents(MatrixMove):
    """Replaces `QuasiNewton` if there are true gradients and no constraints.

    Args:
        hop: The limit of a random step between descents, in box widths.
    """

    reads_derivatives = True
    Parameters = QuasiNewton.Parameters  # type: ignore[assignment]

    class State(NamedTuple):
        descents: Descents
        curvature: Curvature
        hops: Hops
        typical_gap: Tensor  # [N]: between the run's best cost and the ends of recent descents
        last_seen_best: Score  # the run's best score after this move's last iteration
        progress: MoveProgress

    def start(self, run: Run, parameters: QuasiNewton.Parameters) -> State:
        zeros = torch.zeros_like(run.best_score.cost)
        zero_vectors = torch.zeros_like(run.position)
        curvature_class = FullMatrix if self.full else LimitedMemory
        return self.State(
            descents=Descents(
                run.best_position, zeros + math.inf, zero_vectors, zero_vectors, zeros, zeros, zeros.int()
            ),
            curvature=curvature_class.from_positions(run.position),
            hops=Hops.from_run(run),
            typical_gap=zeros,
            last_seen_best=run.best_score.select(run.champion),
            progress=MoveProgress.from_initial_step(run, _INITIAL_STEP),
        )

    def ask(self, run: Run, parameters: QuasiNewton.Parameters, state: State) -> tuple[Tensor, State]:
        # If another move has found a better point, the worst descent begins there.
        is_worst = make_particle_indices(run) == argmin(-state.descents.cost)
        follows_best = is_worst & run.found.score.is_better_than(state.last_seen_best)
        descents = _restart_descents(state.descents, run.found.position, follows_best)
        return descents.base + get_box_width(run) * descents.step, state._replace(descents=descents)

    def tell(self, run: Run, parameters: QuasiNewton.Parameters, state: State) -> State:
        descents, curvature, has_converged = _advance_descents(run, state.descents, state.curvature)
        gap = descents.cost - run.found.score.cost
        min_decrease = _GAP_TOLERANCE * torch.maximum(gap, _TYPICAL_GAP_FRACTION * state.typical_gap)
        has_ended = has_converged | ((gap > 0) & (descents.decrease < min_decrease))
        hops = state.hops.record_descents(run, descents.base, descents.cost, has_ended)
        starts, hops = hops.sample_starts(run, parameters.hop, has_ended)

        has_gap = has_ended & gap.isfinite()
        typical_gap = torch.maximum(gap, _TYPICAL_GAP_FRACTION * state.typical_gap)
        best_step = descents.step[argmin(descents.cost)]
        progress = state.progress.record_batch(run.score, best_step.square().sum().sqrt())
        return self.State(
            descents=_restart_descents(descents, starts, has_ended),
            curvature=curvature,
            hops=hops,
            typical_gap=typical_gap.where(has_gap, state.typical_gap),
            last_seen_best=run.found.score,
            progress=progress._replace(restarts=progress.restarts + (has_ended & (gap <= 0)).any()),
        )


def _restart_descents(descents: Descents, starts: Tensor, mask: Tensor) -> Descents:
    return descents._replace(
        base=starts.where(mask[:, None], descents.base),
        cost=descents.cost.where(~mask, math.inf),
        step=descents.step.where(~mask[:, None], 0.0),
    )


def _find_free_variables(run: Run, points: Tensor, gradient: Tensor) -> Tensor:
    """Returns the mask [N, D] of the real variables, except those that `gradient` pushes past a bound."""
    points_outward = (points > get_box_center(run)) == (gradient < 0)
    is_free = ~(active_set.find_active_variables(run, points) & points_outward) & (get_box_width(run) > 0)
    return is_free if run.kinds is None else is_free & (run.kinds == 0)


def _advance_descents(
    run: Run, descents: Descents, curvature: Curvature
) -> tuple[Descents, Curvature, Tensor]:
    """Accepts or rejects each trial point. Also returns the mask [N] of the descents that can't continue."""
    assert run.derivatives is not None
    width = get_box_width(run)
    cost = run.score.cost
    is_free = _find_free_variables(run, run.position, run.derivatives.gradient)
    gradient = run.derivatives.gradient * width
    gradient = gradient.where(gradient.isfinite() | (is_free & ~gradient.isnan()), 0.0)
    step = ((run.position - descents.base) / width).where(width > 0, 0.0)
    step_length = compute_row_products(step, step).sqrt()

    is_start = (descents.cost == math.inf) | run.fresh
    is_usable = cost.isfinite() & gradient.isfinite().all(-1)
    descent_rate = -compute_row_products(descents.gradient, step)
    has_decreased = (cost < descents.cost) & (cost <= descents.cost - _SUFFICIENT_DECREASE * descent_rate)
    is_accepted = is_usable & (is_start | has_decreased)

    # A variable that stays on its bound tells nothing about the curvature among the others.
    gradient_change = (gradient - descents.gradient).where(is_free | (step != 0), 0.0)
    measured_curvature = compute_row_products(step, gradient_change)
    is_convex = measured_curvature > torch.finfo(cost.dtype).tiny ** 0.5
    rejection_count = torch.where(is_accepted, 0, descents.rejection_count + 1)
    rounding_error = torch.finfo(cost.dtype).eps * descents.cost.abs()
    has_failed = ~is_accepted & ((rejection_count > _MAX_REJECTIONS) | (descent_rate.abs() <= rounding_error))
    has_converged = (has_failed & (curvature.scale == 0)) | (is_start & ~is_usable)
    curvature = curvature._replace(scale=curvature.scale.where(~(is_start | has_failed), 0.0))
    expected_curvature = descent_rate.square() / descents.newton_rate
    curvature = curvature.update(
        step, gradient_change, is_accepted & ~is_start & is_convex, expected_curvature
    )

    base = run.position.where(is_accepted[:, None], descents.base)
    gradient = gradient.where(is_accepted[:, None], descents.gradient)
    is_free = _find_free_variables(run, base, gradient)
    free_gradient = gradient.where(is_free, 0.0)
    has_curvature = curvature.scale > 0
    direction = -curvature.multiply(free_gradient).where(has_curvature[:, None] & is_free, free_gradient)
    direction_length = compute_row_products(direction, direction).sqrt()
    length = torch.minimum(direction_length, _MAX_STEP_GROWTH * step_length)
    length = length.where(is_convex, _CONCAVE_STEP_GROWTH * step_length)
    length = length.where(~has_failed, step_length).where(~is_start, _INITIAL_STEP)
    new_step = direction * (length / direction_length)[:, None]
    has_direction = new_step.isfinite().all(-1)

    backtrack = minimize_tangent_parabola(descents.cost, descent_rate, torch.ones_like(cost), cost)
    backtrack = backtrack.clamp(_MIN_BACKTRACK, _MAX_BACKTRACK).where(is_usable, _MIN_BACKTRACK)
    new_step = new_step.where((is_accepted | has_failed)[:, None], backtrack[:, None] * descents.step)

    predicted_decrease = -compute_row_products(free_gradient, new_step)
    recent_decrease = torch.maximum(descents.cost - cost, _DECREASE_MEMORY * descents.decrease)
    decrease = torch.maximum(predicted_decrease, recent_decrease.where(~is_start, 0.0))
    updated = Descents(
        base=base,
        cost=cost.where(is_accepted, descents.cost),
        gradient=gradient,
        step=new_step,
        newton_rate=-compute_row_products(free_gradient, direction),
        decrease=decrease.where(is_accepted, descents.decrease),
        rejection_count=rejection_count.where(~has_failed, 0),
    )
    return updated, curvature, has_converged | ((is_accepted | has_failed) & ~has_direction)
