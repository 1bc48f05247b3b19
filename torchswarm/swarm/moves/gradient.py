"""Gradient steps estimated from mirrored pairs of points: augmented random search (Mania, Guy and Recht,
2018). Both points of a pair have the same noise, so their cost difference estimates a directional derivative.

A larger iteration budget gets a wider spread of points. That smooths out more local optima, and leaves time
to average the variance that it adds. A wide spread can also smooth out a narrow optimum. So when a comparison
under noise prefers another point to the mean, the search continues from that point with a smaller spread.

A long policy search restarts when the mean barely improves from one comparison to the next. If the restart
finds nothing as good, the next comparison returns the search to the earlier point.

With `Run.annealing`, the search instead takes steps long enough to leave local optima, and narrows its steps
and its spread in the second half. Weight decay bounds the resulting random walk, and the centre is a moving
average of the mean.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_size_scalar, materialize_tensor
from torchswarm.compiler.frontend.random import RandomStream, compute_threefry, draw_approximate_normals
from torchswarm.compiler.frontend.sizes import MAX_SHORT_LENGTH
from torchswarm.swarm.move import Move, Run, clip_points
from torchswarm.swarm.moves.progress import MoveProgress
from torchswarm.swarm.moves.run_tensors import (
    get_box_center,
    get_box_width,
    get_particle_count,
    make_particle_indices,
    make_scalar,
)
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.steps.boundaries import OPEN

# The constants below were chosen empirically.
_LONG_SEARCH_ITERATIONS = 700  # from this budget on, the spread grows and restarts are allowed
_EARLIEST_RESTART = 0.1  # as a fraction of the budget
_LATEST_RESTART = 0.7  # as a fraction of the budget
_SPREAD_REDUCTION = 0.5  # added to the spread's divisor each time that a comparison rejects the mean
_REFERENCE_PARTICLE_COUNT = 6  # the particle count for which `Parameters.step` is the step size
_MAX_STEP_SCALE = 4  # more particles scale the step size up to this factor
_STEP_DECAY = 0.5  # the fraction by which the step size falls over the budget
_ANNEALING_STEP_FACTOR = 1.55  # multiplies the step size until the cooling begins
_COOLING_START = 0.5  # as a fraction of the budget
_COOLING_END = 0.96
_FINAL_STEP_FACTOR = 0.12  # multiplies the step size after the cooling
_FINAL_SPREAD_FACTOR = 0.5  # the same for the spread
_WEIGHT_DECAY = 0.022  # the fraction of the mean's offset that annealing removes per box width of step size
_AVERAGING_WINDOW = 0.025  # the time constant of the centre's moving average, as a fraction of the budget
_FAILURE_PENALTY = 10  # a NaN return counts as the batch's worst cost plus this many ranges of its costs
_FAST_SMOOTHING = 0.2  # the newest value's weight in the short-term moving averages
_SLOW_SMOOTHING = 0.04  # the newest value's weight in the long-term moving average

_MIN_DIVISOR = 1e-30  # prevents division by zero
_INITIAL_STEP = 1  # `MoveProgress.step` before the first batch, in box widths


class Trend(NamedTuple):
    """Statistics of the batches, which a controller reads. All are 0 before the first step.

    All but `step_count`, `initial_mean_cost` and `center_distance` are exponential moving averages.
    """

    step_count: Tensor
    mean_cost: Tensor  # of a batch
    long_term_mean_cost: Tensor  # the same, averaged over more batches
    initial_mean_cost: Tensor  # of the first batch
    cost_std: Tensor  # the standard deviation of a batch's costs
    pair_variance_fraction: Tensor  # the fraction of the costs' variance that lies within the pairs
    skew: Tensor  # the fraction of the costs' range that lies below their mean
    tie_fraction: Tensor  # the fraction of the pairs whose two costs are equal
    persistence: Tensor  # 1 for random step directions, higher if they agree, and lower if they alternate
    center_distance: Tensor  # the root mean square offset of the mean from the box's center, in box widths


class Gradient(Move):
    """Steps along a gradient that is estimated from mirrored pairs of points (augmented random search).

    Args:
        step: The step size for three pairs, in box widths. It falls to half over the budget.
        spread: The standard deviation of the points, in box widths. For a budget above 700 iterations it
            grows with the square root of the budget, up to 1.
        share: The fraction of the pairs that enter the estimate. Pairs are ranked by their better point.
    """

    independent = True
    mirrored = True

    class Parameters(NamedTuple):
        step: float = 0.09
        spread: float = 0.35
        share: float = 0.8

    class State(NamedTuple):
        mean: Tensor  # [D]
        averaged_mean: Tensor  # [D]: equal to `mean` unless the search anneals
        progress: MoveProgress  # `restarts` counts the comparisons that rejected the mean
        average_direction: Tensor  # [D]: the moving average of the steps' unit vectors
        trend: Trend

    def start(self, run: Run, parameters: Parameters) -> State:
        mean = get_box_center(run) if run.shared else run.found.position
        return self.State(
            mean=mean,
            averaged_mean=mean.clone(),
            progress=MoveProgress.from_initial_step(run, _INITIAL_STEP),
            average_direction=torch.zeros_like(mean),
            trend=Trend(*(make_scalar(run, 0) for _ in Trend._fields)),
        )

    def ask(self, run: Run, parameters: Parameters, state: State) -> tuple[Tensor, State]:
        if run.overruled is not None:
            winner = run.best_position[run.champion]
            state = state._replace(
                mean=winner.where(run.overruled, state.mean),
                averaged_mean=winner.where(run.overruled, state.averaged_mean),
                progress=state.progress._replace(restarts=state.progress.restarts + run.overruled),
            )
        if run.shared and not run.annealing:
            state = state._replace(mean=get_box_center(run).where(_should_restart(run, state), state.mean))

        return state.mean + _compute_deviations(run, parameters, state) * _draw_mirrored_samples(run), state

    def tell(self, run: Run, parameters: Parameters, state: State) -> State:
        # With an odd particle count, the last particle is its own partner.
        partners = torch.minimum(make_particle_indices(run) ^ 1, get_particle_count(run) - 1)
        costs = _compute_merits(run.score)
        direction = _combine_samples(run, parameters, state, _weigh_samples(run, parameters, costs, partners))
        step_size = _compute_step_size(run, parameters, state)
        unit_direction = direction / direction.norm().clamp(min=_MIN_DIVISOR)
        mean = clip_points(run, state.mean + step_size * get_box_width(run) * direction)
        averaged_mean = mean.clone()
        if run.annealing:
            mean = mean.lerp(get_box_center(run), _WEIGHT_DECAY * step_size)
            window = 1 + _AVERAGING_WINDOW * run.iterations.to(mean)
            averaged_mean = state.averaged_mean.lerp(mean, 1 / window)
        state = state._replace(
            mean=mean,
            averaged_mean=averaged_mean,
            progress=state.progress.record_batch(run.score, step_size),
            average_direction=state.average_direction.lerp(unit_direction, _FAST_SMOOTHING),
        )
        finite_costs = costs.where(costs.isfinite(), 0.0)
        return state._replace(trend=_update_trend(run, state, finite_costs, finite_costs[partners]))

    def centre(self, run: Run, parameters: Parameters, state: State) -> Tensor:
        return state.averaged_mean


def _draw_mirrored_samples(run: Run) -> Tensor:
    """Returns this iteration's samples [N, D], in which each odd row is the negative of the row before it.

    Exact normal draws would take longer than a wide policy's episode.
    """
    particles = make_particle_indices(run)
    pair_keys = compute_threefry(run.key, particles >> 1, RandomStream.MIRRORED_PAIRS)
    signs = (1 - 2 * (particles & 1)).to(run.low)
    return draw_approximate_normals(pair_keys, len(run.low), run.low) * signs[:, None]


def _combine_samples(
    run: Run, parameters: Gradient.Parameters, state: Gradient.State, weights: Tensor
) -> Tensor:
    """Returns the weighted sum [D] of this iteration's samples, which are too large to be worth storing."""
    if run.walls != OPEN:  # the points may have been clipped
        return weights @ _draw_mirrored_samples(run)
    deviations = _compute_deviations(run, parameters, state)
    return (weights @ (run.position - state.mean) / deviations).where(deviations > 0, 0.0)


def _compute_deviations(run: Run, parameters: Gradient.Parameters, state: Gradient.State) -> Tensor:
    """Returns the standard deviation [D] of the points."""
    spread = _compute_spread(run, parameters, state)
    if run.annealing:
        spread = spread * _compute_cooling_factor(run, _FINAL_SPREAD_FACTOR)
    return materialize_tensor(spread * get_box_width(run))


def _should_restart(run: Run, state: Gradient.State) -> Tensor:
    """Whether the mean has improved by less than the standard deviation of a batch's costs.

    A short search never restarts, because it has no time to recover.
    """
    assert run.gain is not None
    is_long_search = run.iterations >= _LONG_SEARCH_ITERATIONS
    is_in_window = (run.age > _EARLIEST_RESTART * run.iterations) & (
        run.age < _LATEST_RESTART * run.iterations
    )
    return is_long_search & is_in_window & (run.gain < state.trend.cost_std)


def _compute_spread(run: Run, parameters: Gradient.Parameters, state: Gradient.State) -> Tensor:
    """Returns the standard deviation of the points before any cooling, in box widths."""
    budget_scale = (run.iterations.to(run.low) * (1 / _LONG_SEARCH_ITERATIONS)).sqrt().clamp(min=1)
    spread = (parameters.spread * budget_scale).clamp(max=1)
    if run.annealing:  # the mean fluctuates by design, so a lost comparison says nothing about the spread
        return spread
    return spread / (1 + _SPREAD_REDUCTION * state.progress.restarts.to(spread))


def _compute_step_size(run: Run, parameters: Gradient.Parameters, state: Gradient.State) -> Tensor:
    """More pairs allow a longer step, up to the spread: the estimate has no information beyond the points."""
    scale = (get_particle_count(run).to(run.low) / _REFERENCE_PARTICLE_COUNT).clamp(max=_MAX_STEP_SCALE)
    step_size = torch.minimum(parameters.step * scale, _compute_spread(run, parameters, state))
    if run.annealing:
        return step_size * _ANNEALING_STEP_FACTOR * _compute_cooling_factor(run, _FINAL_STEP_FACTOR)
    return step_size * (1 - _STEP_DECAY * _compute_budget_fraction(run))


def _compute_cooling_factor(run: Run, final_factor: float) -> Tensor:
    """Returns a factor that falls linearly from 1 to `final_factor` during the cooling."""
    fraction = (_compute_budget_fraction(run) - _COOLING_START) / (_COOLING_END - _COOLING_START)
    return 1 - (1 - final_factor) * fraction.clamp(0, 1)


def _compute_budget_fraction(run: Run) -> Tensor:
    return (run.age.to(run.low) / run.iterations).clamp(max=1)


def _compute_merits(score: Score) -> Tensor:
    """Returns the value [N] to minimize: the cost, or the violation if no point is feasible.

    Failed points, and infeasible points in a batch with a feasible one, get the worst finite value.
    """
    all_infeasible = score.violation.amin() > 0
    merits = score.violation.where(all_infeasible, score.cost)
    merits = merits.where((score.violation == 0) | all_infeasible, math.inf)
    worst_finite_merit = merits.where(merits.isfinite(), -math.inf).amax()
    return torch.minimum(merits, worst_finite_merit)


def _weigh_samples(run: Run, parameters: Gradient.Parameters, costs: Tensor, partners: Tensor) -> Tensor:
    """Returns each sample's weight [N] in the descent direction. Only the best pairs have one."""
    pair_costs = torch.minimum(costs, costs[partners])
    # The pairs are independent samples, so the first ones estimate the ranks in a large batch.
    reference_costs = pair_costs[:MAX_SHORT_LENGTH] if len(costs) > MAX_SHORT_LENGTH else pair_costs
    pair_ranks = (reference_costs[:, None] < pair_costs).sum(0)
    reference_count = make_size_scalar(len(reference_costs), costs)
    is_selected = (pair_ranks < parameters.share * reference_count) & pair_costs.isfinite()
    if run.shared:
        # Both points of a pair run the same episodes, so if only one fails, its policy is the cause.
        failed = run.score.cost == math.inf
        cost_range = costs.amax() - costs.amin()
        penalty = _FAILURE_PENALTY * cost_range.where(cost_range > 0, 1.0)
        costs = (costs + penalty).where(failed, costs)
        is_selected = (failed != failed[partners]).where(failed | failed[partners], is_selected)

    costs = costs.where(is_selected, 0.0)
    selected_count = is_selected.sum().clamp(min=1)
    squared_deviations = (costs - costs.sum() / selected_count).square().where(is_selected, 0.0)
    cost_std = (squared_deviations.sum() / selected_count).sqrt()
    differences = costs[partners] - costs
    if run.annealing:  # the steps keep their length, however much the pairs' episodes differ
        cost_std = (differences.square().sum() / selected_count).sqrt() / 2
    normalizer = selected_count * cost_std.where(cost_std > 0, math.inf)
    return differences / normalizer


def _compute_mean(values: Tensor) -> Tensor:
    """Replaces `Tensor.mean`, which would divide by the placeholder size in a trace."""
    return values.sum() / make_size_scalar(len(values), values)


def _update_trend(run: Run, state: Gradient.State, costs: Tensor, partner_costs: Tensor) -> Trend:
    """Returns `state.trend` updated with one batch."""
    trend = state.trend
    step_count = trend.step_count + 1
    # The first batches are weighted equally.
    fast_weight = (1 / step_count).clamp(min=_FAST_SMOOTHING)
    slow_weight = (1 / step_count).clamp(min=_SLOW_SMOOTHING)

    mean_cost = _compute_mean(costs)
    variance = _compute_mean((costs - mean_cost).square())
    cost_range = costs.amax() - costs.amin()
    pair_variance_fraction = _compute_mean((costs - partner_costs).square()) / (4 * variance)
    pair_variance_fraction = pair_variance_fraction.where(cost_range > 0, 0.0)
    skew = ((mean_cost - costs.amin()) / cost_range).where(cost_range > 0, 0.5)
    tie_fraction = _compute_mean((costs == partner_costs).to(costs))
    # A moving average of independent unit vectors with weight w has the expected squared norm w / (2 − w).
    persistence = state.average_direction.square().sum() * (2 / _FAST_SMOOTHING - 1)
    width = get_box_width(run)
    center_offset = ((state.mean - get_box_center(run)) / width).where(width > 0, 0.0)

    return Trend(
        step_count=step_count,
        mean_cost=trend.mean_cost.lerp(mean_cost, fast_weight),
        long_term_mean_cost=trend.long_term_mean_cost.lerp(mean_cost, slow_weight),
        initial_mean_cost=mean_cost.where(trend.step_count == 0, trend.initial_mean_cost),
        cost_std=trend.cost_std.lerp(variance.sqrt(), fast_weight),
        pair_variance_fraction=trend.pair_variance_fraction.lerp(pair_variance_fraction, fast_weight),
        skew=trend.skew.lerp(skew, fast_weight),
        tie_fraction=trend.tie_fraction.lerp(tie_fraction, fast_weight),
        persistence=trend.persistence.lerp(persistence, fast_weight),
        center_distance=_compute_mean(center_offset.square()).sqrt(),
    )
