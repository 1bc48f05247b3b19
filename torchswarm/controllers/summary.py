"""The statistics of one run at a decision, from which `features` computes the network's inputs.

These functions are traced for one run, so their tensors have no run axis. All statistics are float64. A
point's merit is its cost, or its constraint violation while the run has found no feasible point.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_size_scalar
from torchswarm.swarm.moves.gradient import Trend
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.state import State

# The moves that have a `MoveSummary`. A move that replaces one of these is summarized under the same name.
SUMMARIZED_MOVES = ("Covariance", "QuasiNewton", "AxisSearch", "Differential")

_MAX_SAMPLE_SIZE = 64  # the particles that enter the quartiles and the batch statistics; chosen empirically
_MIN_DISTANCE = 1e-30  # keeps the logarithm of a distance finite


class ProblemTraits[T](NamedTuple):
    """Properties of the problem, each from 0 to 1, as floats or as tensors."""

    has_inequalities: T
    has_equalities: T
    discrete_fraction: T  # of the variables
    is_noisy: T
    uses_surrogate: T


class PopulationStatistics(NamedTuple):
    """Statistics of the personal bests, which `state.memory` keeps until the next decision."""

    best_merit: Tensor
    median_merit: Tensor
    merit_gap: Tensor  # `median_merit` minus `best_merit`
    mean_spread: Tensor  # the mean distance from the best point to the quartiles' points, in box widths
    improvement_total: Tensor  # the number of improvements of personal bests so far
    initial_gap: Tensor  # the first positive and finite `merit_gap` since the bounds last adapted


class MoveSummary(NamedTuple):
    """An independent move's `MoveProgress`. All fields are 0 until the move has started."""

    step_length: Tensor  # in box widths
    merit_lag: Tensor  # the move's best merit minus the run's
    stalled_iterations: Tensor
    start_count: Tensor  # the number of restarts plus 1


class GradientSummary(NamedTuple):
    """The progress of the move `Gradient`."""

    trend: Trend
    best_single_cost: Tensor  # the best cost of any one evaluation
    reevaluated_cost: Tensor  # the cost that the last comparison under noise found
    rejection_count: Tensor  # the number of comparisons that rejected the move's mean
    has_shaped_costs: Tensor  # 1 if the search's costs differ from those that the comparisons use


class RunSummary(NamedTuple):
    """Everything that the built-in features read."""

    current: PopulationStatistics
    previous: PopulationStatistics  # at the previous decision, and equal to `current` at the first
    lower_quartile: Tensor  # of the personal bests' merits
    upper_quartile: Tensor
    geometric_spread: Tensor  # as `mean_spread`, but with the geometric mean over the coordinates
    stalled_iterations: Tensor  # the iterations since the run's best improved
    particle_stall_total: Tensor  # the iterations since each personal best improved, summed
    bound_fraction: Tensor  # the fraction of the best point's variables that are on a bound
    noise_level: Tensor  # the standard deviation of the noise

    batch_gap: Tensor  # the merit of one point of the last batch minus `best_merit`
    tie_fraction: Tensor  # the fraction of the last batch whose merit equals that of its first point
    infeasible_fraction: Tensor  # of the last batch

    decision_index: Tensor
    decision_interval: Tensor  # in iterations
    iteration_budget: Tensor
    particle_count: Tensor
    dim: Tensor
    traits: ProblemTraits[Tensor]

    move_summaries: Mapping[str, MoveSummary]  # by class name
    gradient: GradientSummary | None  # None if no action has the move `Gradient`


def get_problem_traits(state: State, settings: Settings) -> ProblemTraits[float]:
    """`state` is that of the whole batch."""
    variable_types = state.constants.variable_types
    tolerances = state.constants.constraint_tolerances  # inf for an inequality
    discrete_fraction = 0.0
    if variable_types is not None:
        discrete_fraction = int(variable_types.count_nonzero()) / len(variable_types)
    return ProblemTraits(
        has_inequalities=tolerances is not None and bool(tolerances.isinf().any()),
        has_equalities=tolerances is not None and bool(tolerances.isfinite().any()),
        discrete_fraction=discrete_fraction,
        is_noisy=settings.noisy,
        uses_surrogate=settings.use_surrogate,
    )


def select_sample_indices(particle_count: int) -> list[int]:
    """Returns the evenly spaced particles from which `summarize_run` estimates its statistics."""
    sample_size = min(particle_count, _MAX_SAMPLE_SIZE)
    return [index * particle_count // sample_size for index in range(sample_size)]


def summarize_run(
    state: State,
    stored_statistics: PopulationStatistics,
    interval: Tensor,
    sample_indices: Tensor,
    traits: ProblemTraits[Tensor],
    move_names: Sequence[str],
) -> RunSummary:
    """Summarizes one run.

    Args:
        state: The run's state.
        stored_statistics: `RunSummary.current` of the previous decision, or zeros.
        interval: The number of iterations between decisions.
        sample_indices: From `select_sample_indices`.
        traits: From `get_problem_traits`.
        move_names: The class names of the controller's moves, which are `state.moves[1:]`.
    """
    particle_count, dim = state.position.shape
    min_violation = state.best_violation[state.champion]
    merits = _compute_merits(state.best_score, min_violation)
    sample_size = make_size_scalar(len(sample_indices), merits)
    quartile_particles = _find_quartile_particles(merits, sample_indices, sample_size)
    best_merit = merits[state.champion]
    lower_quartile, median_merit, upper_quartile = (merits[particle] for particle in quartile_particles)

    box_width = state.high.double() - state.low.double()
    best_point = state.best_position[state.champion].double()
    lower_distance, median_distance, upper_distance = (
        (state.best_position[particle].double() - best_point).abs() for particle in quartile_particles
    )
    distances = (lower_distance + median_distance + upper_distance) / (3 * box_width)  # [D]
    is_free = box_width > 0
    free_count = is_free.sum(dtype=torch.float64)
    is_on_bound = is_free & ((best_point <= state.low) | (best_point >= state.high))

    def average_over_free_variables(values: Tensor) -> Tensor:
        return values.where(is_free, 0.0).sum() / free_count

    decision_index = (state.age - 1) // interval
    merit_gap = median_merit - best_merit
    current = PopulationStatistics(
        best_merit=best_merit,
        median_merit=median_merit,
        merit_gap=merit_gap,
        mean_spread=average_over_free_variables(distances),
        improvement_total=state.improvement_count.sum().double(),
        initial_gap=_update_initial_gap(state, stored_statistics.initial_gap, merit_gap, interval),
    )
    previous = PopulationStatistics._make(
        stored.where(decision_index > 0, new) for stored, new in zip(stored_statistics, current, strict=True)
    )

    if state.reevaluation is None:
        noise_level = torch.zeros_like(best_merit)
    else:
        noise_level = state.reevaluation.noise_std.double()

    batch_score = state.score.select(sample_indices)
    batch_merits = _compute_merits(batch_score, min_violation)
    batch_size = sample_size.double()
    return RunSummary(
        current=current,
        previous=previous,
        lower_quartile=lower_quartile,
        upper_quartile=upper_quartile,
        geometric_spread=average_over_free_variables(distances.clamp(min=_MIN_DISTANCE).log()).exp(),
        stalled_iterations=state.idle.double(),
        particle_stall_total=state.stall.sum().double(),
        bound_fraction=is_on_bound.sum() / free_count,
        noise_level=noise_level,
        batch_gap=batch_merits[sample_size >> 1] - best_merit,
        tie_fraction=(batch_merits == batch_merits[0]).sum() / batch_size,
        infeasible_fraction=(batch_score.violation > 0).sum() / batch_size,
        decision_index=decision_index.double(),
        decision_interval=interval.double(),
        iteration_budget=state.constants.iterations.double(),
        particle_count=make_size_scalar(particle_count, merits).double(),
        dim=make_size_scalar(dim, merits).double(),
        traits=traits,
        move_summaries={
            name: _summarize_move(state, move_index, best_merit, min_violation)
            for move_index, name in enumerate(move_names, 1)
            if name in SUMMARIZED_MOVES
        },
        gradient=_summarize_gradient(state, move_names),
    )


def _compute_merits(score: Score, min_violation: Tensor) -> Tensor:
    """Returns the violations if the run has no feasible point. Otherwise the costs, or inf if infeasible."""
    feasible_costs = score.cost.where(score.violation == 0, math.inf)
    return score.violation.where(min_violation > 0, feasible_costs).double()


def _find_quartile_particles(merits: Tensor, sample_indices: Tensor, sample_size: Tensor) -> list[Tensor]:
    """Returns the indices of the particles at the lower quartile, the median and the upper quartile."""
    sample_merits = merits[sample_indices]
    ranks = Score(torch.zeros_like(sample_merits), sample_merits).ranks()
    return [sample_indices.where(ranks == (quarter * sample_size) >> 2, 0).amax() for quarter in (1, 2, 3)]


def _update_initial_gap(state: State, stored_gap: Tensor, merit_gap: Tensor, interval: Tensor) -> Tensor:
    """Returns `stored_gap` if it is usable as the scale of the costs, and otherwise `merit_gap`."""
    is_usable = (stored_gap > 0) & (stored_gap < math.inf)
    if state.adaptive_bounds is not None:
        is_usable = is_usable & (state.adaptive_bounds.last_change_age + interval < state.age)
    return stored_gap.where(is_usable, merit_gap)


def _has_move_started(state: State, move_index: int) -> Tensor:
    return (state.started_moves >> move_index) & 1 != 0


def _summarize_move(state: State, move_index: int, best_merit: Tensor, min_violation: Tensor) -> MoveSummary:
    progress = state.moves[move_index].state.progress
    has_started = _has_move_started(state, move_index)
    summary = MoveSummary(
        step_length=progress.step,
        merit_lag=_compute_merits(progress.best, min_violation) - best_merit,
        stalled_iterations=progress.stall_count,
        start_count=progress.restarts + 1,
    )
    return MoveSummary._make(value.double().where(has_started, 0.0) for value in summary)


def _summarize_gradient(state: State, move_names: Sequence[str]) -> GradientSummary | None:
    if "Gradient" not in move_names:
        return None
    move_index = 1 + move_names.index("Gradient")
    move_state = state.moves[move_index].state
    has_started = _has_move_started(state, move_index)
    if state.reevaluation is None:
        has_shaped_costs = torch.zeros_like(state.age)
    else:
        has_shaped_costs = state.reevaluation.has_shaped_costs
    return GradientSummary(
        trend=Trend._make(value.double().where(has_started, 0.0) for value in move_state.trend),
        best_single_cost=state.best_cost[state.champion].double(),
        reevaluated_cost=state.found.score.cost.double(),
        rejection_count=move_state.progress.restarts.where(has_started, 0).double(),
        has_shaped_costs=has_shaped_costs.double(),
    )
