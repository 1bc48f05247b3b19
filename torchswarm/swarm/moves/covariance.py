"""The matrix adaptation evolution strategy, MA-ES (Beyer and Sendhoff, 2017).

MA-ES adapts a factor of the covariance matrix directly, so it needs no decomposition. The learning rates and
the negative weights follow CMA-ES, and equation numbers refer to Hansen, "The CMA Evolution Strategy: A
Tutorial" (2016). In high dimensions the factor is diagonal (Ros and Hansen, 2008).

A generation consists of one or more batches of N points, one batch per iteration.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_size_scalar
from torchswarm.compiler.frontend.sizes import MAX_SHORT_LENGTH
from torchswarm.swarm.move import Run, clip_points
from torchswarm.swarm.moves.matrix_move import MatrixMove
from torchswarm.swarm.moves.progress import MoveProgress
from torchswarm.swarm.moves.restarts import has_cost_range_converged
from torchswarm.swarm.moves.run_tensors import (
    get_box_width,
    get_dimension,
    get_particle_count,
    make_scalar,
    scale_to_box,
)
from torchswarm.swarm.moves.tensor_ops import compute_norm, make_diagonal_mask, select_record
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.state import CHOICE, INTEGER
from torchswarm.swarm.steps import boundaries

# The constants below were chosen empirically.

# Sampling and adaptation.
_INITIAL_SIGMA = 0.15  # in box widths
_MAX_STEP = 0.5  # the limit of a step's root mean square per variable, in box widths
_LEARNING_RATE_SCALE = 1.5  # multiplies CMA-ES's c_1 and c_mu
_MAX_PATH_RATIO = 2  # the limit of the path's length in the rank-one update, relative to its expectation
_PLATEAU_LOG_SIGMA_CHANGE = 0.3  # added to log(sigma) when all scores of a batch are equal
_RANK_SAMPLE_SIZE = 64  # the number of points against which the points of a large batch are ranked
_MIN_DISCRETE_STD = 0.2  # keeps a discrete variable from freezing at one value, in the variable's units
_MAX_DISCRETE_STRETCH = 1e3  # the most by which the factor grows in one iteration to maintain that minimum
_MIN_DIVISOR = 1e-9  # prevents division by zero

# Generation growth under noise.
_STALLED_WIN_RATE = 0.65  # below this win rate against an earlier batch, the search has stalled
_STALLED_SIGMA_FACTOR = 2.5  # multiplies sigma after a stall
_STALLED_GROWTH_FACTOR = 2.0  # multiplies the generation size after a stall
_FAST_WIN_RATE = 0.95  # above this win rate, smaller generations suffice
_FAST_GROWTH_FACTOR = 0.7  # multiplies the generation size in that case
_HALF_WINDOW_GENERATIONS = 4  # half of a stall window lasts this many generations...
_HALF_WINDOW_GENERATIONS_PER_DIMENSION = 8  # ...plus this many times D / N
_MAX_DAMPING_GROWTH = 4  # the damping of sigma rises with the square root of the growth, up to this growth
_DOUBLING_ITERATIONS = 60  # with shared noise, the generation size has doubled after this many iterations...
_DOUBLING_ITERATIONS_PER_VARIABLE = 2  # ...plus this many times D

# Restarts.
_STALL_GENERATIONS = 40  # without noise, restart after this many generations without improvement...
_STALL_EVALUATIONS_PER_VARIABLE = 100  # ...plus this many evaluations times D
_MAX_GROWTH = 64.0  # with noise, restart when the generation has grown by more than this factor...
_RESTART_BUDGET_DIVISOR = 3  # ...but only in the first third of the budget
_RESTART_GROWTH_DIVISOR = 8  # divides the growth at a restart
_RESTART_MARGIN = 0.1  # the minimum distance of the new mean from the bounds, in box widths


class GenerationSums(NamedTuple):
    """Sums over the batches of the current generation."""

    batch_count: Tensor
    squared_weights: Tensor  # of the positive weights; gives the effective selection mass mu_eff
    weighted_sample: Tensor  # [D]: Σ w z over the better half
    weighted_moment: Tensor  # [D, D], or its diagonal [D]: Σ w z yᵀ over all points


class StallWindow(NamedTuple):
    """Detects stalls under noise, where progress shows only in comparisons of whole batches."""

    reference_score: Score  # [N]: the batch at the start of the window
    iteration_count: Tensor  # since the start of the window
    win_rate_sum: Tensor  # the sum of the batches' win rates against the reference, in the second half


class Covariance(MatrixMove):
    """An evolution strategy that learns a covariance matrix (MA-ES).

    Args:
        batches: The number of iterations in a generation. Larger generations escape more local minima.
        follow: If positive, the mean jumps to any better point that the run finds elsewhere, and the step
            length is then limited to this many box widths.
    """

    class Parameters(NamedTuple):
        batches: float = 1.0
        follow: float = 0.0

    class State(NamedTuple):
        mean: Tensor  # [D]
        sigma: Tensor  # the step size, in box widths
        factor: Tensor  # [D, D], or its diagonal [D]: the covariance matrix is factor.T @ factor
        evolution_path: Tensor  # [D]: p_sigma
        normal_samples: Tensor  # [N, D]: z, for the current batch
        steps: Tensor  # [N, D]: y = z @ factor
        generation: GenerationSums
        generation_growth: Tensor  # multiplies `Parameters.batches`; above 1 only under noise
        stall_window: StallWindow | tuple[()]  # only under noise that a batch does not share
        progress: MoveProgress

    def start(self, run: Run, parameters: Parameters) -> State:
        weights = _compute_rank_weights(run.best_score).clamp(min=0) + _MIN_DIVISOR
        mean = clip_points(run, weights @ run.best_position / weights.sum())
        factor = make_diagonal_mask(mean).to(mean) if self.full else torch.ones_like(mean)
        zero = make_scalar(run, 0)
        zero_vector = torch.zeros_like(mean)
        zero_batch = torch.zeros_like(run.position)
        detects_stalls = run.noisy and not run.shared
        return self.State(
            mean=mean,
            sigma=make_scalar(run, _INITIAL_SIGMA),
            factor=factor,
            evolution_path=zero_vector,
            normal_samples=zero_batch,
            steps=zero_batch,
            generation=GenerationSums(zero, zero, zero_vector, torch.zeros_like(factor)),
            generation_growth=make_scalar(run, 1),
            stall_window=StallWindow(run.score, zero, zero) if detects_stalls else (),
            progress=MoveProgress.from_initial_step(run, _INITIAL_SIGMA),
        )

    def ask(self, run: Run, parameters: Parameters, state: State) -> tuple[Tensor, State]:
        state = _follow_best_point(run, parameters, state)
        if run.kinds is not None:
            state = state._replace(factor=self._widen_discrete_variables(run, state))

        normal_samples = torch.randn_like(run.position)  # eq. 38
        steps = self._apply_factor(normal_samples, state.factor)  # eq. 39
        points = state.mean + state.sigma * get_box_width(run) * steps  # eq. 40
        if run.walls != boundaries.OPEN:
            # Reflect at the bounds: clipping would create a plateau beyond each bound.
            points = points + 2 * (clip_points(run, points) - points)
        return points, state._replace(normal_samples=normal_samples, steps=steps)

    def tell(self, run: Run, parameters: Parameters, state: State) -> State:
        dimension = get_dimension(run).to(state.mean)
        batch_sums, is_plateau = self._compute_batch_sums(run, state, dimension)
        state = state._replace(generation=GenerationSums(*map(torch.add, state.generation, batch_sums)))
        is_complete = state.generation.batch_count >= parameters.batches * state.generation_growth
        state = select_record(
            is_complete, self._update_distribution(run, state, dimension, is_plateau), state
        )

        if run.shared:
            doubling_time = _DOUBLING_ITERATIONS + _DOUBLING_ITERATIONS_PER_VARIABLE * dimension
            state = state._replace(generation_growth=1 + run.age / doubling_time)
        elif run.noisy:
            state = _adapt_generation_size(run, parameters, state, dimension)

        step = state.sigma * (state.factor.square().sum() / dimension).sqrt()
        state = state._replace(
            sigma=state.sigma * (_MAX_STEP / step).clamp(max=1),
            progress=state.progress.record_batch(run.score, step.clamp(max=_MAX_STEP)),
        )
        restarted = self._make_restart_state(run, parameters, state)
        return select_record(_should_restart(run, parameters, state, dimension, is_plateau), restarted, state)

    def centre(self, run: Run, parameters: Parameters, state: State) -> Tensor:
        return state.mean

    def _apply_factor(self, vectors: Tensor, factor: Tensor) -> Tensor:
        return vectors @ factor if self.full else vectors * factor

    def _widen_discrete_variables(self, run: Run, state: State) -> Tensor:
        """Returns the factor, scaled so that the discrete variables keep a minimum standard deviation."""
        assert run.kinds is not None
        column_norms = state.factor.square().sum(0).sqrt() if self.full else state.factor.abs()
        standard_deviations = state.sigma * get_box_width(run) * column_norms
        stretch = (_MIN_DISCRETE_STD / standard_deviations).clamp(1, _MAX_DISCRETE_STRETCH)
        is_discrete = (run.kinds == INTEGER) | (run.kinds == CHOICE)
        return state.factor * stretch.where(is_discrete, 1.0)

    def _compute_batch_sums(self, run: Run, state: State, dimension: Tensor) -> tuple[GenerationSums, Tensor]:
        """Returns this batch's contribution to the generation, and whether all its scores are equal."""
        raw_weights = _compute_rank_weights(run.score)
        positive_weights = raw_weights.clamp(min=0)
        negative_weights = (-raw_weights).clamp(min=0)
        is_plateau = positive_weights.sum() == 0
        positive_weights = positive_weights / positive_weights.sum().clamp(min=_MIN_DIVISOR)
        negative_weights = negative_weights / negative_weights.sum().clamp(min=_MIN_DIVISOR)

        # Eq. 46 normalizes the samples with negative weights, so that a long one can't invert the factor.
        squared_norms = state.normal_samples.square().sum(1).clamp(min=_MIN_DIVISOR)
        weights = positive_weights - negative_weights * dimension / squared_norms
        weighted_samples = weights[:, None] * state.normal_samples
        moment = weighted_samples.T @ state.steps if self.full else (weighted_samples * state.steps).sum(0)
        batch_sums = GenerationSums(
            batch_count=make_scalar(run, 1),
            squared_weights=positive_weights.square().sum().where(~is_plateau, 1.0),
            weighted_sample=positive_weights @ state.normal_samples,
            weighted_moment=moment,
        )
        return batch_sums, is_plateau

    def _compute_learning_rates(self, mu_eff: Tensor, dimension: Tensor) -> tuple[Tensor, Tensor]:
        """Returns c_1 and c_mu, the learning rates of the rank-one and the rank-mu update."""
        # A diagonal factor can learn (D + 2) / 3 times as fast (Ros and Hansen, 2008).
        scale = _LEARNING_RATE_SCALE if self.full else _LEARNING_RATE_SCALE * (dimension + 2) / 3
        c_1 = scale * 2 / ((dimension + 1.3) ** 2 + mu_eff)  # eq. 57
        c_mu = scale * 2 * (mu_eff - 1.75 + 1 / mu_eff) / ((dimension + 2) ** 2 + mu_eff)  # after eq. 58
        return c_1, torch.minimum(1 - c_1, c_mu)

    def _update_distribution(self, run: Run, state: State, dimension: Tensor, is_plateau: Tensor) -> State:
        """Ends a generation: updates the mean, the evolution path, sigma and the factor."""
        sums = state.generation
        mu_eff = sums.batch_count**2 / sums.squared_weights
        mean_sample = sums.weighted_sample / sums.batch_count
        mean_shift = (
            state.sigma * get_box_width(run) * self._apply_factor(mean_sample, state.factor)
        )  # eq. 42

        # Cumulative step-size adaptation. The rates are eq. 55; under noise, more damping stabilizes sigma.
        c_sigma = (mu_eff + 2) / (dimension + mu_eff + 5)
        d_sigma = 1 + c_sigma + 2 * (((mu_eff - 1).clamp(min=0) / (dimension + 1)).sqrt() - 1).clamp(min=0)
        d_sigma = d_sigma * state.generation_growth.clamp(max=_MAX_DAMPING_GROWTH).sqrt()
        path_normalizer = (c_sigma * (2 - c_sigma) * mu_eff).sqrt()
        path = (1 - c_sigma) * state.evolution_path + path_normalizer * mean_sample  # eq. 43
        path_norm = compute_norm(path)
        expected_norm = dimension.sqrt() * (1 - 1 / (4 * dimension) + 1 / (21 * dimension**2))  # E‖N(0, I)‖
        log_sigma_change = (c_sigma / d_sigma * (path_norm / expected_norm - 1)).clamp(max=1)  # eq. 44
        # Only a longer step can leave a plateau.
        log_sigma_change = torch.where(is_plateau, _PLATEAU_LOG_SIGMA_CHANGE, log_sigma_change)

        # MA-ES's update of the factor. A long path should enlarge sigma, and not distort the factor.
        c_1, c_mu = self._compute_learning_rates(mu_eff, dimension)
        limited_path = path * (_MAX_PATH_RATIO * expected_norm / path_norm).clamp(max=1)
        path_column = limited_path[:, None] if self.full else limited_path
        rank_one_target = path_column * self._apply_factor(limited_path, state.factor)
        rank_one_update = c_1 / 2 * (rank_one_target - state.factor)
        rank_mu_update = c_mu / 2 * sums.weighted_moment / sums.batch_count

        return state._replace(
            mean=clip_points(run, state.mean + mean_shift),
            sigma=state.sigma * log_sigma_change.exp(),
            factor=state.factor + rank_one_update + rank_mu_update,
            evolution_path=path,
            generation=GenerationSums(*map(torch.zeros_like, sums)),
        )

    def _make_restart_state(self, run: Run, parameters: Parameters, state: State) -> State:
        """Returns an initial state with a random mean."""
        unit_mean = _RESTART_MARGIN + (1 - 2 * _RESTART_MARGIN) * torch.rand_like(run.low)
        return self.start(run, parameters)._replace(
            mean=scale_to_box(run, unit_mean),
            normal_samples=state.normal_samples,
            steps=state.steps,
            generation_growth=(state.generation_growth / _RESTART_GROWTH_DIVISOR).clamp(min=1),
            progress=state.progress.record_restart(run, _INITIAL_SIGMA),
        )


def _follow_best_point(
    run: Run, parameters: Covariance.Parameters, state: Covariance.State
) -> Covariance.State:
    """If `parameters.follow` is positive, moves the mean to a better point that this move did not find."""
    progress = state.progress
    should_follow = (parameters.follow > 0) & run.found.score.is_better_than(progress.best)
    sigma_factor = (parameters.follow / progress.step).clamp(max=1)
    state_at_best = state._replace(
        mean=run.found.position,
        sigma=sigma_factor * state.sigma,
        progress=progress._replace(best=run.found.score, stall_count=torch.zeros_like(run.age)),
    )
    return select_record(should_follow, state_at_best, state)


def _take_rank_sample(score: Score) -> tuple[Score, Tensor]:
    """Returns the scores to rank against as a column, and their count. A large batch is subsampled."""
    if len(score.cost) > MAX_SHORT_LENGTH:
        score = score.select(slice(_RANK_SAMPLE_SIZE))
    return score.select((slice(None), None)), make_size_scalar(len(score.cost), score.cost)


def _compute_rank_weights(score: Score) -> Tensor:
    """Returns log((N + 1) / 2) − log(rank) for each point (eq. 49). Tied points share their mean rank."""
    sample, sample_size = _take_rank_sample(score)
    net_losses = (
        sample.is_better_than(score).to(score.cost) - score.is_better_than(sample).to(score.cost)
    ).sum(0)
    return -(1 + net_losses / (sample_size + 1)).log()


def _adapt_generation_size(
    run: Run, parameters: Covariance.Parameters, state: Covariance.State, dimension: Tensor
) -> Covariance.State:
    """Under noise, enlarges the generation and sigma after a window of iterations with little progress.

    Progress is the rate at which the points of the window's second half beat those of its first batch.
    """
    window = state.stall_window
    assert isinstance(window, StallWindow)
    particle_count = get_particle_count(run)
    generation_count = (
        _HALF_WINDOW_GENERATIONS + _HALF_WINDOW_GENERATIONS_PER_DIMENSION * dimension / particle_count
    )
    half_length = (parameters.batches * state.generation_growth * generation_count).ceil()

    reference, reference_size = _take_rank_sample(window.reference_score)
    win_rate = run.score.is_better_than(reference).sum() / (reference_size.to(dimension) * particle_count)
    win_rate_sum = window.win_rate_sum + win_rate.where(window.iteration_count > half_length, 0.0)

    is_window_end = window.iteration_count >= 2 * half_length
    is_stalled = is_window_end & (win_rate_sum < _STALLED_WIN_RATE * half_length)
    is_fast = is_window_end & (win_rate_sum > _FAST_WIN_RATE * half_length)
    growth_factor = torch.where(is_fast, _FAST_GROWTH_FACTOR, 1.0)
    growth_factor = torch.where(is_stalled, _STALLED_GROWTH_FACTOR, growth_factor)
    starts_window = is_window_end | (window.iteration_count == 0)
    return state._replace(
        sigma=state.sigma * torch.where(is_stalled, _STALLED_SIGMA_FACTOR, 1.0),
        generation_growth=(state.generation_growth * growth_factor).clamp(min=1),
        stall_window=StallWindow(
            reference_score=run.score.where(starts_window, window.reference_score),
            iteration_count=(window.iteration_count + 1).where(~is_window_end, 1.0),
            win_rate_sum=win_rate_sum.where(~is_window_end, 0.0),
        ),
    )


def _should_restart(
    run: Run,
    parameters: Covariance.Parameters,
    state: Covariance.State,
    dimension: Tensor,
    is_plateau: Tensor,
) -> Tensor:
    """Whether the search has converged, has stalled, or has a degenerate step length."""
    progress = state.progress
    if run.shared:
        return ~(progress.step > 0)

    lowest_cost = run.score.cost.amin()
    cost_range = run.score.cost.amax() - lowest_cost
    cost_gap = progress.best.cost - run.found.score.cost
    is_feasible = run.score.violation.amax() == 0
    has_converged = is_feasible & ~is_plateau & has_cost_range_converged(cost_range, lowest_cost, cost_gap)

    if run.noisy:
        is_early = _RESTART_BUDGET_DIVISOR * run.age < run.iterations
        has_stalled = (state.generation_growth > _MAX_GROWTH) & is_early
    else:
        extra_iterations = _STALL_EVALUATIONS_PER_VARIABLE * dimension / get_particle_count(run)
        has_stalled = progress.stall_count > _STALL_GENERATIONS * parameters.batches + extra_iterations

    min_step = torch.finfo(dimension.dtype).eps ** 2
    is_step_valid = (progress.step > min_step) & (progress.step < math.inf)
    return has_converged | has_stalled | ~is_step_valid
