"""Adaptive differential evolution with an archive: JADE (Zhang and Sanderson, 2009), with linear population
size reduction (L-SHADE: Tanabe and Fukunaga, 2014).

The population is separate from the particles. Its members form a circular queue, and each iteration creates a
trial vector for the next N members. Tournament selection replaces JADE's ranking, so that the time per
iteration is linear in the population size.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar
from torchswarm.swarm.move import Move, Run
from torchswarm.swarm.moves.progress import MoveProgress
from torchswarm.swarm.moves.restarts import has_cost_range_converged
from torchswarm.swarm.moves.run_tensors import (
    get_box_width,
    get_dimension,
    get_particle_count,
    make_particle_indices,
    make_scalar,
    make_variable_indices,
    scale_to_box,
)
from torchswarm.swarm.moves.tensor_ops import select_record
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.steps import boundaries
from torchswarm.validation import validate_integer

# The default initial population size. Chosen empirically.
_TARGET_GENERATIONS = 120  # the budget should suffice for this many generations of the initial size
_MAX_MEMBERS_PER_VARIABLE = 16  # limits the size in low dimensions
_MAX_POPULATION_ELEMENTS = 2**16  # limits members × D, and so the memory in high dimensions
_MIN_DEFAULT_MEMBERS = 16  # takes precedence over the three limits above
_MAX_DEFAULT_MEMBERS = 512

# From JADE.
_INITIAL_SCALE_FACTOR = 0.5  # the initial mean of F
_PARAMETER_SPREAD = 0.1  # the scale of the Cauchy distribution of F, and of the normal distribution of CR

# Chosen empirically.
_INITIAL_CROSSOVER_RATE = 0.8  # the initial mean of CR
_ADAPTATION_RATE = 0.15  # JADE's c: the learning rate of both means, per generation
_BEST_TOURNAMENT_SIZE = 8  # selects x_pbest
_DIFFERENCE_TOURNAMENT_SIZE = 2  # selects x_r1
_ARCHIVE_PROBABILITY = 0.5  # the probability that x_r2 comes from the archive

_MIN_DIVISOR = 1e-9  # prevents division by zero
_INITIAL_STEP = 1  # `MoveProgress.step` before the first batch, in box widths


class Differential(Move):
    """Adaptive differential evolution with an archive and a shrinking population.

    Args:
        members: The initial population size. The default depends on the dimension and the budget. The size is
            at least the particle count rounded up to a power of two.
    """

    independent = True

    class State(NamedTuple):
        points: Tensor  # [members, D]
        archive: Tensor  # [members, D]: the point that each member last replaced
        score: Score  # [members]
        queue_index: Tensor  # [members]: of each member; at least `population_size` for a removed member
        queue: Tensor  # [members]: the member at each queue index, the inverse permutation of `queue_index`
        population_size: Tensor
        cursor: Tensor  # the queue index of this iteration's first target
        initialized_count: Tensor  # members sampled since the last restart; trials begin when all are
        mean_scale_factor: Tensor  # μ_F
        mean_crossover_rate: Tensor  # μ_CR
        scale_factors: Tensor  # [N]: F of each trial vector
        crossover_rates: Tensor  # [N]: CR of each trial vector
        progress: MoveProgress

    def __init__(self, members: int | None = None) -> None:
        super().__init__()
        self.members = None if members is None else validate_integer("members", members)

    def sized(self, particles: int, dim: int, iterations: int) -> Move:
        members = self.members or _choose_population_size(particles * iterations, dim)
        min_members = 2 ** (particles - 1).bit_length()
        return self.changed(members=max(members, min_members))

    def start(self, run: Run, parameters: Move.Parameters) -> State:
        assert self.members is not None
        points = run.low.expand(self.members, -1)
        infinities = make_scalar(run, math.inf).expand(self.members)
        member_indices = make_index_range(self.members, run.low)
        zero = torch.zeros_like(run.age)
        return self.State(
            points=points,
            archive=points,
            score=Score(infinities, infinities),
            queue_index=member_indices,
            queue=member_indices,
            population_size=self._compute_scheduled_size(run),
            cursor=zero,
            initialized_count=zero,
            mean_scale_factor=make_scalar(run, _INITIAL_SCALE_FACTOR),
            mean_crossover_rate=make_scalar(run, _INITIAL_CROSSOVER_RATE),
            scale_factors=torch.zeros_like(run.score.cost),
            crossover_rates=torch.zeros_like(run.score.cost),
            progress=MoveProgress.from_initial_step(run, _INITIAL_STEP),
        )

    def ask(self, run: Run, parameters: Move.Parameters, state: State) -> tuple[Tensor, State]:
        # Mutation, current-to-pbest/1: v = x + F (x_pbest − x + x_r1 − x_r2).
        targets = state.points[_get_target_members(run, state)]
        difference = _sample_difference(run, state)
        scale_factors = _sample_scale_factors(run, state.mean_scale_factor)
        crossover_noise = _PARAMETER_SPREAD * torch.randn_like(run.score.cost)
        crossover_rates = (state.mean_crossover_rate + crossover_noise).clamp(0, 1)
        best_points = state.points[_select_by_tournament(run, state, _BEST_TOURNAMENT_SIZE)]
        mutants = targets + scale_factors[:, None] * (best_points - targets + difference)
        if run.walls != boundaries.OPEN:
            # As in JADE, a coordinate beyond a bound is put halfway between the target and that bound.
            clipped_mutants = boundaries.clip_to_box(mutants, run.low, run.high)
            mutants = mutants.where(mutants == clipped_mutants, targets + 0.5 * (clipped_mutants - targets))

        # Binomial crossover, in which at least one variable comes from the mutant.
        uniforms = torch.rand_like(targets)
        forced_variables = (torch.rand_like(run.score.cost) * get_dimension(run)).int()
        is_forced = make_variable_indices(run) == forced_variables[:, None]
        trials = mutants.where((uniforms < crossover_rates[:, None]) | is_forced, targets)

        points = trials.where(_is_initialized(state), scale_to_box(run, uniforms))
        return points, state._replace(scale_factors=scale_factors, crossover_rates=crossover_rates)

    def tell(self, run: Run, parameters: Move.Parameters, state: State) -> State:
        state = _adapt_control_parameters(run, state)
        state = _select_survivors(run, state)
        state = _restart_if_converged(run, state)
        state = self._reduce_population(run, state)
        return state._replace(cursor=(state.cursor + get_particle_count(run)) % state.population_size)

    def _compute_scheduled_size(self, run: Run) -> Tensor:
        """Returns the population size that falls linearly from `members` to N over the budget."""
        assert self.members is not None
        particle_count = get_particle_count(run)
        remaining_fraction = (1 - run.age.to(run.low) / run.iterations).clamp(min=0)
        return (
            particle_count
            + ((make_size_scalar(self.members, run.low) - particle_count) * remaining_fraction).int()
        )

    def _reduce_population(self, run: Run, state: State) -> State:
        """If the population exceeds its scheduled size, moves its worst member to the end and removes it."""
        should_remove = (state.population_size > self._compute_scheduled_size(run)) & _is_initialized(state)
        is_member = state.queue_index < state.population_size
        negated_score = Score(*(-values.where(is_member, -math.inf) for values in state.score))
        worst_member = negated_score.argmin()
        last_index = state.population_size - 1
        queue_index = _swap_elements(state.queue_index, worst_member, state.queue[last_index])
        queue = _swap_elements(state.queue, state.queue_index[worst_member], last_index)
        return state._replace(
            queue_index=queue_index.where(should_remove, state.queue_index),
            queue=queue.where(should_remove, state.queue),
            population_size=state.population_size - should_remove.int(),
        )


def _choose_population_size(evaluation_budget: int, dimension: int) -> int:
    """Returns the default initial size. It is a power of two, because each size needs its own trace."""
    size = min(
        evaluation_budget // _TARGET_GENERATIONS,
        _MAX_MEMBERS_PER_VARIABLE * dimension,
        _MAX_POPULATION_ELEMENTS // dimension,
    )
    size = min(max(size, _MIN_DEFAULT_MEMBERS), _MAX_DEFAULT_MEMBERS)
    return 2 ** round(math.log2(size))


def _is_initialized(state: Differential.State) -> Tensor:
    return state.initialized_count >= state.population_size


def _get_target_members(run: Run, state: Differential.State) -> Tensor:
    """Returns the members [N] that compete with this iteration's trial vectors."""
    indices = state.cursor + make_particle_indices(run)
    wrapped_indices = indices.where(indices < state.population_size, indices - state.population_size)
    return state.queue[wrapped_indices]


def _select_by_tournament(run: Run, state: Differential.State, tournament_size: int) -> Tensor:
    """Returns, for each particle, the best of `tournament_size` random members."""
    uniforms = torch.rand(tournament_size, len(run.position))
    candidates = state.queue[(uniforms * state.population_size).int()]
    return state.score.select(candidates).argmin(candidates)


def _sample_difference(run: Run, state: Differential.State) -> Tensor:
    """Returns x_r1 − x_r2 [N, D], where x_r2 comes from the population or from the archive."""
    second_members = _select_by_tournament(run, state, tournament_size=1)
    uses_archive = torch.rand_like(run.score.cost)[:, None] < _ARCHIVE_PROBABILITY
    first_members = _select_by_tournament(run, state, _DIFFERENCE_TOURNAMENT_SIZE)
    second_points = state.archive[second_members].where(uses_archive, state.points[second_members])
    return state.points[first_members] - second_points


def _sample_scale_factors(run: Run, location: Tensor) -> Tensor:
    """Samples F [N] by inversion from a Cauchy distribution truncated at 0, and clips it to 1."""
    uniforms = torch.rand_like(run.score.cost)
    min_angle = -(location / _PARAMETER_SPREAD).atan()
    angles = min_angle + uniforms * (math.pi / 2 - min_angle)
    return (location + _PARAMETER_SPREAD * angles.sin() / angles.cos()).abs().clamp(max=1)


def _adapt_control_parameters(run: Run, state: Differential.State) -> Differential.State:
    """Moves μ_F and μ_CR towards the Lehmer means of the successful trials' values.

    The Lehmer mean favors large values, which offsets the higher success rate of small steps.
    """
    target_score = state.score.select(_get_target_members(run, state))
    succeeded = run.score.is_better_than(target_score) & _is_initialized(state)
    rate = _ADAPTATION_RATE * get_particle_count(run) / state.population_size.to(run.low)
    rate = rate.where(succeeded.any(), 0.0)

    def update_mean(mean: Tensor, values: Tensor) -> Tensor:
        values = values.where(succeeded, 0.0)
        lehmer_mean = values.square().sum() / values.sum().clamp(min=_MIN_DIVISOR)
        return mean + rate * (lehmer_mean - mean)

    return state._replace(
        mean_scale_factor=update_mean(state.mean_scale_factor, state.scale_factors),
        mean_crossover_rate=update_mean(state.mean_crossover_rate, state.crossover_rates),
    )


def _select_survivors(run: Run, state: Differential.State) -> Differential.State:
    """Replaces each target by its trial vector unless the target is better, and archives the target."""
    particle_count = get_particle_count(run)
    size = state.population_size
    is_initializing = ~_is_initialized(state)

    trial_index = state.queue_index - state.cursor
    trial_index = trial_index.where(trial_index >= 0, trial_index + size)
    has_trial = (state.queue_index < size) & (trial_index < particle_count)
    trial_index = trial_index.where(has_trial, 0)
    trial_points = run.position[trial_index]
    trial_score = run.score.select(trial_index)

    is_replaced = has_trial & (is_initializing | ~state.score.is_better_than(trial_score))
    archived_points = trial_points.where(is_initializing, state.points)
    return state._replace(
        points=trial_points.where(is_replaced[:, None], state.points),
        archive=archived_points.where(is_replaced[:, None], state.archive),
        score=trial_score.where(is_replaced, state.score),
        initialized_count=torch.minimum(state.initialized_count + particle_count, size),
    )


def _restart_if_converged(run: Run, state: Differential.State) -> Differential.State:
    """Records the batch in `state.progress`, and schedules a new population if this one has converged."""
    width = get_box_width(run)
    offset_from_best = ((run.position[0] - run.found.position) / width).where(width > 0, 0.0)
    progress = state.progress.record_batch(run.score, offset_from_best.abs().amax())

    is_member = state.queue_index < state.population_size
    lowest_cost = progress.best.cost
    cost_range = state.score.cost.where(is_member, lowest_cost).amax() - lowest_cost
    has_converged = has_cost_range_converged(cost_range, lowest_cost, lowest_cost - run.found.score.cost)
    is_feasible = state.score.violation.where(is_member, 0.0).amax() == 0
    should_restart = has_converged & is_feasible & _is_initialized(state) & (progress.stall_count > 0)

    restarted = state._replace(
        initialized_count=torch.zeros_like(state.initialized_count),
        mean_scale_factor=make_scalar(run, _INITIAL_SCALE_FACTOR),
        mean_crossover_rate=make_scalar(run, _INITIAL_CROSSOVER_RATE),
        progress=progress.record_restart(run, _INITIAL_STEP),
    )
    return select_record(should_restart, restarted, state._replace(progress=progress))


def _swap_elements(values: Tensor, first_index: Tensor, second_index: Tensor) -> Tensor:
    indices = make_index_range(len(values), values)
    swapped = values[first_index].where(indices == second_index, values)
    return values[second_index].where(indices == first_index, swapped)
