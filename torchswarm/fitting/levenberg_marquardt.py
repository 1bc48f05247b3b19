"""One iteration of the bounded Levenberg-Marquardt method, which eager torch and every kernel share.

With the weighted residuals r and their Jacobian J, the gradient is g = Jᵀr and the Hessian is H = JᵀJ, each
half of the cost's. A step δ solves (H + λD) δ = −g, where λ is the damping and D is a diagonal metric.

Each record below is stored as one row of a matrix, with its fields in consecutive columns. In a record of
tensors, a scalar field has shape [n, 1].
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.status import Status

LAG_COUNT = 3  # the residuals' autocovariance is summed at the lags 0, 1 and 2

# A parameter's metric is at least this times cost / width², which shortens the steps of a parameter that
# has little effect at the current point. Chosen empirically, like the next five constants.
_BOX_METRIC_FACTOR = 2.0
# The metric decreases by at most this factor in an iteration. Moré (1978) lets it never decrease.
_METRIC_DECAY = 0.25
# The damping decreases by at most this factor in an iteration. Nielsen (1999) uses 1/3.
_MIN_DAMPING_FACTOR = 0.1
# After a rejected step, the damping grows so that the next step is shorter by about this factor.
_STEP_SHRINK_FACTOR = 3.0
# The first steps cover only a fraction of the distance to a bound, where other derivatives often vanish.
_INTERIOR_STEP_COUNT = 3
_INTERIOR_STEP_FRACTION = 0.7
# A start ends when its predicted decrease is below this fraction of its excess over the best known cost.
_ABANDON_FRACTION = 0.03
# The rounding error of a parameter, and the smallest damping, in machine epsilons.
_ROUNDING_EPSILONS = 4


class Task(NamedTuple):
    """The constants of one local fit."""

    start: Tensor
    lower: Tensor
    upper: Tensor
    initial_damping: Tensor
    tolerance: Tensor  # the fit converges when the predicted decrease is below this fraction of the cost
    best_known_cost: Tensor  # of the same data from other starts, or inf
    max_evaluations: Tensor


class Sums(NamedTuple):
    """The result of one pass over the samples."""

    cost: Tensor
    autocovariance: Tensor  # Σ rᵢ rᵢ₋ₖ for each lag k
    gradient: Tensor
    hessian: Tensor  # the upper triangle, row by row


class Outcome(NamedTuple):
    """The best point of a local fit so far."""

    status: Tensor
    evaluation_count: Tensor
    resolution: Tensor  # the cost of the residuals that rounding the parameters causes
    point: Tensor
    sums: Tensor


class State(NamedTuple):
    """What a local fit carries between iterations. Initially `trial` is the start, and the rest is 0."""

    outcome: Tensor
    trial: Tensor  # the point to evaluate next
    metric: Tensor
    damping: Tensor
    predicted_decrease: Tensor  # of the cost, at `trial`
    step_curvature: Tensor  # δᵀHδ / δᵀDδ, for the step to `trial`


class Layout:
    """The columns of the records, for a model with `parameter_count` parameters.

    Attributes:
        triangle_rows, triangle_columns: The row and the column of each element of `Sums.hessian`.
        hessian_indices: [P, P]: the column of each element of the Hessian in `Sums.hessian`.
    """

    def __init__(self, parameter_count: int) -> None:
        self.parameter_count = parameter_count
        self.triangle_rows, self.triangle_columns = torch.triu_indices(
            parameter_count, parameter_count, device="cpu"
        )
        triangle = torch.arange(len(self.triangle_rows), device="cpu")
        self.hessian_indices = triangle.new_empty(parameter_count, parameter_count)
        self.hessian_indices[self.triangle_rows, self.triangle_columns] = triangle
        self.hessian_indices[self.triangle_columns, self.triangle_rows] = triangle

        self._widths: dict[type, tuple[int, ...]] = {}
        self._widths[Task] = (parameter_count, parameter_count, parameter_count, 1, 1, 1, 1)
        self._widths[Sums] = (1, LAG_COUNT, parameter_count, len(triangle))
        self._widths[Outcome] = (1, 1, 1, parameter_count, self.get_width(Sums))
        self._widths[State] = (self.get_width(Outcome), parameter_count, parameter_count, 1, 1, 1)

    def get_width(self, record_type: type) -> int:
        return sum(self._widths[record_type])

    def split_columns[T: (Task, Sums, Outcome, State)](self, record_type: type[T], matrix: Tensor) -> T:
        """Returns views of the fields in `matrix` [..., width]."""
        return record_type(*matrix.split_with_sizes(self._widths[record_type], -1))

    def get_costs(self, outcomes: Tensor) -> Tensor:
        """Returns a view [...] of the costs in `outcomes` [..., width]."""
        return outcomes[..., self.get_width(Outcome) - self.get_width(Sums)]


@functools.cache
@torch.inference_mode(False)
def get_layout(parameter_count: int) -> Layout:
    return Layout(parameter_count)


def advance_state(layout: Layout, tasks: Tensor, states: Tensor, trial_sums: Tensor) -> tuple[Tensor]:
    """Accepts or rejects each trial point, whose `Sums` are `trial_sums`, and returns the next states."""
    task = layout.split_columns(Task, tasks)
    state = layout.split_columns(State, states)
    previous = layout.split_columns(Outcome, state.outcome)
    rounding_error = _ROUNDING_EPSILONS * torch.finfo(tasks.dtype).eps

    is_first = previous.evaluation_count == 0
    evaluation_count = previous.evaluation_count + 1
    decrease = previous.sums[:, :1] - trial_sums[:, :1]
    is_accepted = is_first | (decrease > 0)
    point = torch.where(is_accepted, state.trial, previous.point)
    accepted_sums = torch.where(is_accepted, trial_sums, previous.sums)
    cost, _, gradient, packed_hessian = layout.split_columns(Sums, accepted_sums)
    hessian = packed_hessian[:, layout.hessian_indices]
    diagonal = hessian.diagonal(dim1=1, dim2=2)

    damping = _update_damping(state, decrease, is_accepted).clamp_min(rounding_error)
    damping = torch.where(is_first, task.initial_damping, damping)
    width = task.upper - task.lower
    box_metric = torch.where(width > 0, _BOX_METRIC_FACTOR * cost / (width * width), 0)
    metric = torch.maximum(torch.maximum(diagonal, box_metric), _METRIC_DECAY * state.metric)
    diagonal_damping = damping * metric

    # A parameter stays on a bound while the gradient points outward. A fixed one is on both bounds.
    is_blocked = ((point <= task.lower) & (gradient >= 0)) | ((point >= task.upper) & (gradient <= 0))
    free_step = _solve_damped_system(hessian, diagonal_damping, -gradient, ~is_blocked)
    fraction = _INTERIOR_STEP_FRACTION
    is_early = evaluation_count <= _INTERIOR_STEP_COUNT
    lower = torch.where(is_early, point + fraction * (task.lower - point), task.lower)
    upper = torch.where(is_early, point + fraction * (task.upper - point), task.upper)

    # The parameters that cross a bound stop there, and the step of the others is solved again.
    unclipped = point + free_step
    clipped = _clip_points(unclipped, lower, upper)
    is_clipped = clipped != unclipped
    clipped_step = torch.where(is_clipped, clipped - point, 0)
    right_side = -gradient - _multiply_matrix(hessian, clipped_step)
    other_step = _solve_damped_system(hessian, diagonal_damping, right_side, ~(is_blocked | is_clipped))
    trial = torch.where(is_clipped, clipped, _clip_points(point + other_step, lower, upper))

    step = trial - point
    curvature = _compute_dot(step, _multiply_matrix(hessian, step))
    squared_length = _compute_dot(step, metric * step)
    predicted_decrease = -2 * _compute_dot(gradient, step) - curvature
    step_curvature = torch.where(squared_length > 0, curvature / squared_length, 0)

    # A small decrement proves convergence only if the damping is not what makes it small.
    decrement = -_compute_dot(gradient, free_step)
    is_undamped = 2 * damping * _compute_dot(free_step, metric * free_step) <= decrement
    resolution = rounding_error**2 * _compute_dot(point, diagonal * point)
    excess = (cost - task.best_known_cost).clamp_min(0)
    is_negligible = decrement <= task.tolerance * cost + _ABANDON_FRACTION * excess
    is_converged = (is_negligible & (is_undamped | ~is_accepted)) | (decrement <= resolution)

    status = torch.zeros_like(cost)
    status = torch.where(evaluation_count >= task.max_evaluations, int(Status.BUDGET_EXHAUSTED), status)
    status = torch.where(is_converged, int(Status.CONVERGED), status)
    status = torch.where((decrement + resolution).abs() < math.inf, status, int(Status.STALLED))
    status = torch.where(cost < math.inf, status, int(Status.NOT_FINITE))
    outcome = torch.cat(Outcome(status, evaluation_count, resolution, point, accepted_sums), -1)
    return (torch.cat(State(outcome, trial, metric, damping, predicted_decrease, step_curvature), -1),)


def _update_damping(state: State, decrease: Tensor, is_accepted: Tensor) -> Tensor:
    """Decreases λ by the rule of Nielsen (1999), and increases it relative to the last step's curvature.

    Along the last step, the step length is proportional to 1 / (λ + curvature). So one rejection shortens
    the step even if λ is tiny, as in Fletcher (1971).
    """
    gain_ratio = (decrease / state.predicted_decrease.abs()).clamp_max(1)
    factor = (1 - (2 * gain_ratio - 1) ** 3).clamp_min(_MIN_DAMPING_FACTOR)
    factor = torch.where(is_accepted, factor, _STEP_SHRINK_FACTOR)
    return factor * state.damping + (factor - 1).clamp_min(0) * state.step_curvature.abs()


def _solve_damped_system(
    hessian: Tensor, diagonal_damping: Tensor, right_side: Tensor, is_free: Tensor
) -> Tensor:
    """Solves (hessian + diag(diagonal_damping)) x = right_side by symmetric Gaussian elimination.

    x is 0 where `is_free` is false or the pivot vanishes. Only the upper triangle of `hessian` is read.
    """
    size = right_side.shape[-1]
    min_pivot = torch.finfo(hessian.dtype).tiny
    system = torch.cat([hessian, right_side[:, :, None]], -1)
    scaled_rows = []
    for k in range(size):
        pivot = system[:, 0, :1] + diagonal_damping[:, k, None]
        is_usable = is_free[:, k, None] & (pivot > min_pivot)
        row = system[:, 0, 1:]
        scaled_rows.append(row * torch.where(is_usable, pivot.reciprocal(), 0))
        if k + 1 < size:
            system = system[:, 1:, 1:] - row[:, :-1, None] * scaled_rows[-1][:, None]

    solution = scaled_rows.pop()
    for row in reversed(scaled_rows):
        solution = torch.cat([row[:, -1:] - _compute_dot(row[:, :-1], solution), solution], -1)
    return solution


def _clip_points(points: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return torch.where(points < lower, lower, torch.where(points > upper, upper, points))


def _compute_dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)


def _multiply_matrix(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector[:, None]).sum(-1)
