"""Bayesian optimization for expensive objectives, with a Gaussian process over the best points so far.

Before each batch, the move refits the model (see `gaussian_process`), and each particle minimizes its own
lower confidence bound by stochastic local search.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.swarm.move import Move, Rounds, Run, clip_points
from torchswarm.swarm.moves import gaussian_process
from torchswarm.swarm.moves.axis_search import AxisSearch
from torchswarm.swarm.moves.gaussian_process import GaussianProcess, Hyperparameters
from torchswarm.swarm.moves.progress import MoveProgress
from torchswarm.swarm.moves.run_tensors import (
    get_box_width,
    get_dimension,
    get_particle_count,
    make_particle_indices,
    make_variable_indices,
    scale_to_box,
)
from torchswarm.swarm.moves.tensor_ops import argmin, exchange_pivot, select_record
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.state import CHOICE, INTEGER

# The constants below were chosen empirically.

# The model.
_SLOT_COUNT = 64  # K, the most training points
_MIN_TRAINING_POINTS = 8  # with fewer points, the move samples uniformly
_INITIAL_LOG_NOISE = -9.0  # for a deterministic objective
_INITIAL_LOG_NOISE_IF_NOISY = -3.0  # for a noisy objective
_RECOVERY_LOG_NOISE = -5  # after rounding errors have made the model non-finite

# The acquisition function and its minimization.
_ACQUISITION_ROUNDS = 64  # the local search steps of each particle on the model
_MAX_EXPLORATION = 2.5  # standard deviations below the mean for the last particle; 0 for the first
_MIN_SEPARATION = 0.1  # squared distance to another candidate, relative to that to the nearest training point
_LOCAL_START_QUARTERS = 3  # this many quarters of the particles start at the best point
_MAX_MUTATION_WINDOWS = 3  # the largest standard deviation of a mutation, in multiples of `window`
_MUTATION_LOG_RANGE = 6  # the natural logarithm of the ratio of the largest to the smallest one

_INITIAL_STEP = 1  # `MoveProgress.step` before the first batch, in box widths


class Surrogate(Move):
    """Chooses points with a Gaussian process model of the costs.

    Args:
        window: The scale of the search on the model around the best point, in box widths.
    """

    independent = True

    # A learned controller substitutes this move for `AxisSearch`, so both have the same parameters.
    Parameters = AxisSearch.Parameters  # type: ignore[assignment]

    class State(NamedTuple):
        points: Tensor  # [K, D]: the training points
        score: Score  # [K]
        occupied: Tensor  # [K]: 1.0 for a slot with a point; these slots come first
        model: GaussianProcess
        next_hyperparameters: Hyperparameters  # for the next iteration's model
        candidates: Tensor  # [N, D]: the points to propose
        progress: MoveProgress

    def start(self, run: Run, parameters: AxisSearch.Parameters) -> State:
        zeros = torch.zeros_like(make_index_range(_SLOT_COUNT, run.low), dtype=torch.float64)
        infinities = torch.full_like(zeros, math.inf, dtype=run.low.dtype)
        log_noise = _INITIAL_LOG_NOISE_IF_NOISY if run.noisy else _INITIAL_LOG_NOISE
        hyperparameters = Hyperparameters(
            log_precisions=gaussian_process.compute_prior_log_precisions(run),
            log_noise=torch.full_like(zeros[0], log_noise),
        )
        empty_state = self.State(
            points=run.low.expand(_SLOT_COUNT, -1),
            score=Score(infinities, infinities),
            occupied=zeros,
            model=GaussianProcess(
                inverse_covariance=zeros[:, None] * zeros,
                targets=zeros,
                weights=zeros,
                signal_variance=zeros[0],
                hyperparameters=hyperparameters,
            ),
            next_hyperparameters=hyperparameters,
            candidates=run.position,
            progress=MoveProgress.from_initial_step(run, _INITIAL_STEP),
        )
        return _insert_points(run, empty_state, run.best_position, run.best_score)

    def loops(self) -> Sequence[Rounds]:
        return [
            Rounds(self._begin_inversion, self._pivot_covariance, _SLOT_COUNT),
            Rounds(self._begin_acquisition, self._improve_candidates, _ACQUISITION_ROUNDS),
        ]

    def _begin_inversion(
        self, run: Run, parameters: AxisSearch.Parameters, state: State
    ) -> tuple[State, Tensor]:
        """Builds the covariance matrix and the targets. The inversion takes one round per training point."""
        state = _insert_best_point(run, state)
        hyperparameters = state.next_hyperparameters
        model = state.model._replace(
            inverse_covariance=gaussian_process.build_covariance(
                run, state.points, state.occupied, hyperparameters
            ),
            targets=_compute_targets(state),
            hyperparameters=hyperparameters,
        )
        return state._replace(model=model), state.occupied.sum().int()

    def _pivot_covariance(
        self, run: Run, parameters: AxisSearch.Parameters, state: State, remaining_rounds: Tensor
    ) -> tuple[State, Tensor]:
        matrix = exchange_pivot(state.model.inverse_covariance, remaining_rounds - 1)
        is_done = remaining_rounds < 0  # always false: every round is needed
        return state._replace(model=state.model._replace(inverse_covariance=matrix)), is_done

    def _begin_acquisition(
        self, run: Run, parameters: AxisSearch.Parameters, state: State
    ) -> tuple[State, Tensor]:
        """Fits the model, and starts each candidate at the best point or at a uniform random point."""
        point_count = state.occupied.sum()
        has_enough_points = point_count >= _MIN_TRAINING_POINTS
        model = gaussian_process.fit_weights(state.model, point_count)
        next_hyperparameters = gaussian_process.update_hyperparameters(
            run, model, state.points, state.occupied, has_enough_points
        )

        random_points = _round_to_domain(run, scale_to_box(run, torch.rand_like(run.position)))
        is_local = 4 * make_particle_indices(run) < _LOCAL_START_QUARTERS * get_particle_count(run)
        best_point = state.points[state.score.argmin()]
        candidates = best_point.where((has_enough_points & is_local)[:, None], random_points)
        state = state._replace(model=model, next_hyperparameters=next_hyperparameters, candidates=candidates)
        return state, torch.where(has_enough_points, _ACQUISITION_ROUNDS, 0)

    def _improve_candidates(
        self, run: Run, parameters: AxisSearch.Parameters, state: State, remaining_rounds: Tensor
    ) -> tuple[State, Tensor]:
        """Mutates each candidate, and keeps the mutation if it lowers the confidence bound."""
        mutants = _mutate_candidates(run, state.candidates, parameters.window)
        mutant_bounds = _compute_confidence_bounds(run, state, mutants)
        improved = mutant_bounds < _compute_confidence_bounds(run, state, state.candidates)
        is_done = remaining_rounds < 0  # always false: the search uses every round
        return state._replace(candidates=mutants.where(improved[:, None], state.candidates)), is_done

    def ask(self, run: Run, parameters: AxisSearch.Parameters, state: State) -> tuple[Tensor, State]:
        return state.candidates, state

    def tell(self, run: Run, parameters: AxisSearch.Parameters, state: State) -> State:
        squares = gaussian_process.compute_squared_differences(
            run, run.position[:1], run.found.position[None]
        )
        distance_to_best = squares.sum().sqrt().to(run.low)
        state = _insert_points(run, state, run.position, run.score)
        state = state._replace(progress=state.progress.record_batch(run.score, distance_to_best))

        inversion_failed = ~state.model.signal_variance.isfinite()
        recovery_hyperparameters = Hyperparameters(
            log_precisions=gaussian_process.compute_prior_log_precisions(run),
            log_noise=torch.full_like(state.model.hyperparameters.log_noise, _RECOVERY_LOG_NOISE),
        )
        next_hyperparameters = select_record(
            inversion_failed, recovery_hyperparameters, state.next_hyperparameters
        )
        return state._replace(next_hyperparameters=next_hyperparameters)

    def centre(self, run: Run, parameters: AxisSearch.Parameters, state: State) -> Tensor:
        """Returns the training point with the lowest posterior mean."""
        model = state.model
        posterior_means = model.targets - model.hyperparameters.log_noise.exp() * model.weights
        is_fitted = (state.occupied > 0) & (model.weights != 0)
        return state.points[argmin(posterior_means.where(is_fitted, math.inf))]


def set_training_points(state: Surrogate.State, points: Tensor, score: Score) -> None:
    """Replaces the training points of a whole batch by the first of `points` [R, n, D], in place."""
    count = min(points.shape[1], _SLOT_COUNT)
    state.points[:, :count] = points[:, :count]
    state.score.violation[:, :count] = score.violation[:, :count]
    state.score.cost[:, :count] = score.cost[:, :count]
    state.occupied[:, :count] = 1


def _round_to_domain(run: Run, points: Tensor) -> Tensor:
    """Clips `points` to the box, and rounds their integer and choice variables."""
    if run.kinds is None:
        return clip_points(run, points)
    rounded = points.round().clamp(run.low.ceil(), run.high.floor())
    return rounded.where((run.kinds == INTEGER) | (run.kinds == CHOICE), clip_points(run, points))


def _compute_replacement_order(state: Surrogate.State) -> Tensor:
    """Returns each slot's rank [K] for overwriting: empty slots in order, then the worst point first."""
    slots = make_index_range(_SLOT_COUNT, state.occupied)
    empty_slot_order = slots - state.occupied.sum().int()
    return (_SLOT_COUNT - 1 - state.score.ranks()).where(state.occupied > 0, empty_slot_order)


def _overwrite_slots(
    state: Surrogate.State, is_overwritten: Tensor, points: Tensor, score: Score
) -> Surrogate.State:
    return state._replace(
        points=points.where(is_overwritten[:, None], state.points),
        score=score.where(is_overwritten, state.score),
        occupied=state.occupied.where(~is_overwritten, 1.0),
    )


def _insert_best_point(run: Run, state: Surrogate.State) -> Surrogate.State:
    """Adds the run's best point to the training points if another move found it, except under noise."""
    is_new = run.found.score.is_better_than(state.score.select(state.score.argmin()))
    is_overwritten = is_new & (_compute_replacement_order(state) == 0) & (not run.noisy)
    return _overwrite_slots(state, is_overwritten, _round_to_domain(run, run.found.position), run.found.score)


def _insert_points(run: Run, state: Surrogate.State, points: Tensor, score: Score) -> Surrogate.State:
    """Stores a batch, best point first, in the empty slots and then over at most the worse half."""
    replacement_order = _compute_replacement_order(state)
    batch_ranks = score.ranks()
    is_match = batch_ranks == replacement_order[:, None]
    batch_indices = make_particle_indices(run).where(is_match, -1).amax(1)
    is_replaceable = (state.occupied == 0) | (replacement_order < _SLOT_COUNT // 2)
    is_overwritten = (batch_indices >= 0) & is_replaceable
    batch_indices = batch_indices.clamp(min=0)
    return _overwrite_slots(
        state, is_overwritten, _round_to_domain(run, points)[batch_indices], score.select(batch_indices)
    )


def _warp_values(values: Tensor, is_included: Tensor, ranks: Tensor) -> Tensor:
    """Returns log(1 + (value − minimum) / (median − minimum)) for the included values, and 0 for the others.

    The warp is linear near the minimum and compresses outliers. `ranks` count from 0 among the included
    values. If the median equals the minimum, the maximum replaces the median.
    """
    minimum = values.where(is_included, math.inf).amin()
    median = values.where(is_included & (2 * ranks <= is_included.sum()), minimum).amax()
    maximum = values.where(is_included, minimum).amax()
    scale = (median - minimum).where(median > minimum, maximum - minimum)
    return (1 + (values - minimum) / scale.where(scale > 0, 1.0)).log().where(is_included, 0.0)


def _compute_targets(state: Surrogate.State) -> Tensor:
    """Returns the centered regression targets [K].

    A feasible point's target is its warped cost. Infeasible points lie above those by their warped violation,
    and failed points get the highest target.
    """
    violations = state.score.violation.double()
    costs = state.score.cost.double()
    ranks = state.score.ranks()
    is_valid = (state.occupied > 0) & costs.isfinite()
    is_feasible = is_valid & (violations == 0)

    feasible_targets = _warp_values(costs, is_feasible, ranks)
    warped_violations = _warp_values(violations, is_valid & ~is_feasible, ranks - is_feasible.sum().int())
    infeasible_targets = feasible_targets.amax() + warped_violations
    infeasible_targets = infeasible_targets.where(is_valid, infeasible_targets.amax())
    targets = feasible_targets.where(is_feasible, infeasible_targets)
    mean_target = targets @ state.occupied / state.occupied.sum()
    return (targets - mean_target) * state.occupied


def _mutate_candidates(run: Run, candidates: Tensor, window: Tensor | float) -> Tensor:
    """Changes one random variable of each candidate, and each other variable with probability 1 / D."""
    dimension = get_dimension(run)
    column_template = run.score.cost[:, None]
    is_mutated = torch.rand_like(candidates) * dimension < 1
    forced_variables = (torch.rand_like(column_template) * dimension).int()
    is_mutated = is_mutated | (make_variable_indices(run) == forced_variables)

    relative_scales = (-_MUTATION_LOG_RANGE * torch.rand_like(column_template).square()).exp()
    standard_deviations = _MAX_MUTATION_WINDOWS * window * relative_scales * get_box_width(run)
    normal_samples = torch.randn_like(candidates)
    mutants = candidates + standard_deviations * normal_samples
    if run.kinds is not None:
        # An extra half step makes an integer round to another value. A choice is resampled uniformly.
        mutants = mutants + 0.5 * normal_samples.sign() * (run.kinds == INTEGER)
        mutants = scale_to_box(run, torch.rand_like(candidates)).where(run.kinds == CHOICE, mutants)
    return _round_to_domain(run, mutants).where(is_mutated, candidates)


def _compute_confidence_bounds(run: Run, state: Surrogate.State, points: Tensor) -> Tensor:
    """Returns each particle's lower confidence bound [N] at its point.

    To diversify the batch, the variance is reduced near the candidate of any particle with a lower index. The
    bound is inf very close to such a candidate, and at a training point.
    """
    model = state.model
    particles = make_particle_indices(run)
    training_distances = gaussian_process.compute_squared_distances(
        run, points, state.points, model.hyperparameters
    )
    mean, relative_variance = gaussian_process.compute_posterior(model, training_distances, state.occupied)

    candidate_distances = gaussian_process.compute_squared_distances(
        run, points, state.candidates, model.hyperparameters
    )
    to_nearest_candidate = candidate_distances.where(particles < particles[:, None], math.inf).amin(1)
    to_nearest_training = training_distances.where(state.occupied > 0, math.inf).amin(1)
    variance_factor = to_nearest_candidate / (to_nearest_candidate + to_nearest_training)
    relative_variance = relative_variance * variance_factor.where(to_nearest_candidate < math.inf, 1.0)

    exploration = _MAX_EXPLORATION * particles / (get_particle_count(run) - 1).clamp(min=1).double()
    bounds = mean - exploration * (model.signal_variance * relative_variance).sqrt()
    is_distinct = (to_nearest_training > 0) & (to_nearest_candidate > _MIN_SEPARATION * to_nearest_training)
    return bounds.where(is_distinct, math.inf)
