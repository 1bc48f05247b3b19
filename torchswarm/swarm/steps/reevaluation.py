"""Re-evaluates the best points of a noisy run, because its lowest value is mostly a favorable error.

A run alternates between searching and comparing. A comparison evaluates three candidates repeatedly: the
incumbent, the move's center and the champion's personal best. The winner is the next incumbent. A result
holds only values that were drawn after its point was chosen, so the selection can't bias the result. The run
ends with a long comparison, and then with an estimate of the incumbent alone.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar
from torchswarm.compiler.runtime.steps import Step
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.state import (
    COMPARING,
    ESTIMATING,
    SEARCHING,
    BestPoint,
    Reevaluation,
    SampleStatistics,
    State,
)

# The indices of the candidates. The third is the champion's personal best.
_INCUMBENT = 0
_CENTER = 1
CANDIDATE_COUNT = 3

# The constants below were chosen empirically.
_SEARCH_RATIO = 9  # the iterations of searching for each iteration of comparing
_PHASE_GROWTH_PERIOD = 400  # the iterations after which each phase grows by its initial length
_FINAL_PHASE_DIVISOR = 25  # the last comparison and the estimate each get the budget divided by this
_POLICY_COMPARISON_COUNT = 5  # the comparisons in a policy search, where each one costs whole episodes
_MARGIN = 1.5  # the standard errors that a champion must win by, and that a move's center may lose by
# In a search that anneals, the quality of the center fluctuates, so more centers are compared, more exactly.
_ANNEALING_COMPARISON_COUNT = 8
_ANNEALING_COMPARISON_EPISODES = 110  # the minimum number in each comparison
_ANNEALING_COMPARISON_DIVISOR = 70  # unless that takes more iterations than the budget divided by this
_ANNEALING_MARGIN = 0.3
_FAILURE_MARGIN = 2.5  # the standard errors by which a candidate's failure fraction must exceed the lowest
_WINNER_LEAD = 0.1  # in standard deviations of the noise: the winner's minimum lead over other personal bests


def get_first_search_length(settings: Settings) -> int:
    """Returns the iterations before the first comparison."""
    if settings.episodes_per_point:  # the best of the first policies is not worth a comparison's episodes
        return max(1, min(_SEARCH_RATIO, settings.iterations - 2))
    return 1


def get_reevaluation(state: State) -> Reevaluation:
    assert state.reevaluation is not None
    return state.reevaluation


def replace_fields(state: State, **fields: Tensor | SampleStatistics) -> State:
    """Returns `state` with these fields of `State.reevaluation` replaced."""
    return replace(state, reevaluation=get_reevaluation(state)._replace(**fields))  # type: ignore[arg-type]


def _has_shared_episodes(state: State) -> bool:
    """Whether this is a policy search in which the candidates play the same episodes."""
    return state.constants.episodes_per_point is not None


# The candidates.


def _assign_candidates(state: State) -> Tensor:
    """Returns the index [N] of the candidate that each particle evaluates."""
    candidates = make_index_range(len(state.cost), state.cost) % CANDIDATE_COUNT
    return candidates.where(get_reevaluation(state).phase == COMPARING, _INCUMBENT)


def _get_candidate_position(state: State, candidate: Tensor) -> Tensor:
    reevaluation = get_reevaluation(state)
    challenger = reevaluation.center.where(candidate == _CENTER, state.best_position[state.champion])
    return reevaluation.incumbent.where(candidate == _INCUMBENT, challenger)


def _initialize_incumbent(state: State) -> State:
    found = BestPoint(state.best_position[state.champion], state.best_score.select(state.champion))
    return replace_fields(
        replace(state, found=found), incumbent=found.position, center=found.position.clone()
    )


def _compute_default_center(state: State) -> State:
    """Averages the better half of the personal bests. A move with a `centre` overwrites the result."""
    particle_count = (state.stall >= 0).sum()
    weights = (state.best_score.ranks() <= particle_count >> 1).to(state.cost)
    center = weights @ state.best_position / weights.sum()
    # Rounding must not take the mean outside the personal bests, and so outside the bounds.
    center = center.clamp(state.best_position.amin(0), state.best_position.amax(0))
    return replace_fields(state, center=center, is_move_center=torch.zeros_like(state.age))


def _store_evaluated_center(state: State) -> State:
    """The center may have been projected or clipped, and only the evaluated point may be reported."""
    last_particle = make_size_scalar(len(state.cost), state.cost) - 1
    return replace_fields(state, center=state.position[last_particle.clamp(max=_CENTER)])


def _save_search_state(state: State) -> State:
    return replace_fields(
        state, saved_position=state.position, saved_cost=state.cost, saved_violation=state.violation
    )


def _restore_search_state(state: State) -> State:
    reevaluation = get_reevaluation(state)
    return replace(
        state,
        position=reevaluation.saved_position,
        cost=reevaluation.saved_cost,
        violation=reevaluation.saved_violation,
    )


def _propose_candidates(state: State) -> State:
    return replace(state, position=_get_candidate_position(state, _assign_candidates(state)[:, None]))


# The statistics of the samples.


def _accumulate_samples(state: State) -> State:
    """Adds the batch to the candidates' statistics, and updates the point and the value that are reported."""
    reevaluation = get_reevaluation(state)
    # In a comparison on shared episodes the samples are paired, so their spread is not that of the cost.
    is_unpaired = reevaluation.phase >= (ESTIMATING if _has_shared_episodes(state) else COMPARING)
    samples = _merge_batch(state, is_unpaired)
    reported = _select_reported_candidate(state, samples)
    score = _get_mean_scores(samples).select(reported)
    count = samples.valid_count
    variance_of_mean = samples.squared_deviations[_INCUMBENT] / (count[_INCUMBENT] * (count[_INCUMBENT] - 1))
    standard_error = variance_of_mean.sqrt().where(is_unpaired, math.nan)
    has_samples = count[reported] > 0
    found = BestPoint(
        _get_candidate_position(state, reported).where(has_samples, state.found.position),
        score.where(has_samples, state.found.score),
    )
    return replace_fields(
        replace(state, found=found),
        samples=samples,
        standard_error=standard_error.where(has_samples, reevaluation.standard_error),
        failure_fraction=_get_failure_fractions(samples)[reported],
    )


def _merge_batch(state: State, is_unpaired: Tensor) -> SampleStatistics:
    """Returns the statistics of this phase so far, by the update of Chan, Golub and LeVeque (1979).

    A value that is NaN or infinitely bad is counted as a failure, and excluded from the other statistics.
    """
    reevaluation = get_reevaluation(state)
    cost = state.constants.sign * state.cost
    is_same_phase = reevaluation.phase == reevaluation.last_phase
    previous = SampleStatistics(*(values.where(is_same_phase, 0.0) for values in reevaluation.samples))
    # These masks are [candidates, N].
    is_sampled = _assign_candidates(state) == make_index_range(CANDIDATE_COUNT, cost)[:, None]
    if _has_shared_episodes(state):
        is_sampled = is_sampled & (is_unpaired | _is_in_complete_group(cost))
    is_valid = is_sampled & (cost < math.inf) & ~state.violation.isnan()
    batch_count = is_valid.to(cost).sum(1)

    def sum_by_candidate(values: Tensor) -> Tensor:
        return values.where(is_valid, 0.0).sum(1)

    batch_mean = sum_by_candidate(cost) / batch_count.clamp(min=1)
    noisy_values = cost
    if _has_shared_episodes(state):
        noisy_values = _remove_common_noise(cost).where(reevaluation.phase == COMPARING, cost)
    deviations = noisy_values - (sum_by_candidate(noisy_values) / batch_count.clamp(min=1))[:, None]
    within_batch = sum_by_candidate(deviations.square())

    total_count = previous.valid_count + batch_count
    batch_weight = batch_count / total_count.clamp(min=1)
    mean_shift = batch_mean - previous.mean
    between_batches = (previous.valid_count * batch_weight * mean_shift**2).where(is_unpaired, 0.0)
    return SampleStatistics(
        valid_count=total_count,
        mean=(previous.mean + batch_weight * mean_shift).where(previous.mean.isfinite(), previous.mean),
        squared_deviations=previous.squared_deviations + within_batch + between_batches,
        violation_sum=previous.violation_sum + sum_by_candidate(state.violation),
        failure_count=previous.failure_count + (is_sampled & ~is_valid).to(cost).sum(1),
    )


def _is_in_complete_group(cost: Tensor) -> Tensor:
    """Returns whether each particle's episodes are played by all candidates that the swarm has room for."""
    particle_count = make_size_scalar(len(cost), cost)
    group_count = (particle_count // CANDIDATE_COUNT).clamp(min=1)
    return make_index_range(len(cost), cost) < group_count * CANDIDATE_COUNT


def _remove_common_noise(cost: Tensor) -> Tensor:
    """Subtracts the mean of each group of candidates that played the same episodes.

    The result is scaled by Bessel's correction, because each group loses one degree of freedom.
    """
    first_member = make_index_range(len(cost), cost) // CANDIDATE_COUNT * CANDIDATE_COUNT
    members = first_member + make_index_range(CANDIDATE_COUNT, cost)[:, None]
    particle_count = make_size_scalar(len(cost), cost)
    member_costs = cost[torch.minimum(members, particle_count - 1)]
    is_valid = (members < particle_count) & member_costs.isfinite()
    group_mean = member_costs.where(is_valid, 0.0).sum(0) / is_valid.sum(0).clamp(min=1)
    return math.sqrt(CANDIDATE_COUNT / (CANDIDATE_COUNT - 1)) * (cost - group_mean)


def _get_mean_scores(samples: SampleStatistics) -> Score:
    return Score.from_raw_values(samples.violation_sum / samples.valid_count, samples.mean)


def _compute_noise_std(samples: SampleStatistics) -> Tensor:
    """Returns the standard deviation of one value, pooled over the candidates."""
    is_finite = _get_mean_scores(samples).cost.isfinite()
    degrees_of_freedom = (samples.valid_count - 1).where(is_finite, 0.0).sum().clamp(min=1)
    return (samples.squared_deviations.where(is_finite, 0.0).sum() / degrees_of_freedom).sqrt()


def _compute_difference_errors(samples: SampleStatistics) -> Tensor:
    """Returns the standard error of the difference between each candidate's mean and the incumbent's."""
    count = samples.valid_count.clamp(min=1)
    return _compute_noise_std(samples) * (1 / count + 1 / count[_INCUMBENT]).sqrt()


def _get_failure_fractions(samples: SampleStatistics) -> Tensor:
    return samples.failure_count / (samples.valid_count + samples.failure_count).clamp(min=1)


def _compute_excess_failures(samples: SampleStatistics, has_shared_episodes: bool) -> Tensor:
    """Returns each candidate's failure fraction above the lowest, less the part that chance explains.

    Candidates that share their episodes fail by chance together, so every difference between them counts.
    """
    fractions = _get_failure_fractions(samples)
    counts = samples.valid_count + samples.failure_count
    excess = fractions - fractions.where(counts > 0, 1.0).amin()
    if not has_shared_episodes:
        pooled_fraction = samples.failure_count.sum() / counts.sum().clamp(min=1)
        variance = 2 * pooled_fraction * (1 - pooled_fraction) / counts.clamp(min=1)
        excess = excess - _FAILURE_MARGIN * variance.sqrt()
    return excess.clamp(min=0)


# The outcome of a comparison.


def _compute_adjusted_scores(state: State, samples: SampleStatistics) -> Score:
    """Returns the mean scores with the margins added to the costs, and excess failures to the violations."""
    scores = _get_mean_scores(samples)
    candidates = make_index_range(CANDIDATE_COUNT, samples.mean)
    is_favored = (candidates == _CENTER) & (get_reevaluation(state).is_move_center != 0)
    margin = _ANNEALING_MARGIN if state.is_annealing else _MARGIN
    margins = torch.where(is_favored, -margin, margin) * _compute_difference_errors(samples)
    violation = scores.violation + _compute_excess_failures(samples, _has_shared_episodes(state))
    return Score(violation, scores.cost + margins.where(candidates > _INCUMBENT, 0.0))


def _select_reported_candidate(state: State, samples: SampleStatistics) -> Tensor:
    """Returns the index of the candidate that `State.found` shows, which is usually the incumbent."""
    reevaluation = get_reevaluation(state)
    if not _has_shared_episodes(state):
        return torch.zeros_like(reevaluation.phase)
    # A policy search compares rarely, so the center is far ahead of the incumbent unless the move restarted.
    scores = _compute_adjusted_scores(state, samples)
    is_center_worse = scores.select(_INCUMBENT).is_better_than(scores.select(_CENTER))
    is_comparing_move_center = (reevaluation.phase == COMPARING) & (reevaluation.is_move_center != 0)
    return (is_comparing_move_center & (samples.valid_count[_CENTER] > 0) & ~is_center_worse).int()


def _select_winner(state: State) -> State:
    """Ends a comparison. The winner becomes the incumbent, and the champion's personal best."""
    reevaluation = get_reevaluation(state)
    mean_scores = _get_mean_scores(reevaluation.samples)
    noise_std = _compute_noise_std(reevaluation.samples)
    adjusted_scores = _compute_adjusted_scores(state, reevaluation.samples)
    winner = adjusted_scores.argmin()
    # A move's center wins a tie, because the move has continued to learn.
    is_better_than_center = adjusted_scores.select(winner).is_better_than(adjusted_scores.select(_CENTER))
    winner = winner.where((reevaluation.is_move_center == 0) | is_better_than_center, _CENTER)
    position = _get_candidate_position(state, winner)
    score = mean_scores.select(winner)

    # No other personal best may keep a lower cost than the winner's mean.
    is_champion = make_index_range(len(state.cost), state.cost) == state.champion
    min_cost = score.cost.where(score.cost < math.inf, -math.inf) + _WINNER_LEAD * noise_std
    state = replace(
        state,
        best_position=position.where(is_champion[:, None], state.best_position),
        best_cost=score.cost.where(is_champion, torch.maximum(state.best_cost, min_cost)),
        best_violation=score.violation.where(is_champion, state.best_violation),
    )
    return replace_fields(state, incumbent=position, noise_std=noise_std)


def _has_just_compared_center(reevaluation: Reevaluation) -> Tensor:
    """Whether the previous iteration compared a move's center, on the same costs that the move minimizes."""
    has_compared = reevaluation.last_phase == COMPARING
    return has_compared & (reevaluation.is_move_center != 0) & (reevaluation.has_shaped_costs == 0)


def is_center_overruled(state: State) -> Tensor:
    """Returns `Run.overruled`: whether a comparison has just preferred another point to the move's center."""
    reevaluation = get_reevaluation(state)
    return _has_just_compared_center(reevaluation) & (reevaluation.incumbent != reevaluation.center).any()


def compute_center_gain(state: State) -> Tensor:
    """Returns `Run.gain`, which is inf unless the move's center has just won a comparison.

    The gain is the center's advantage over the previous incumbent, plus one standard error.
    """
    reevaluation = get_reevaluation(state)
    samples = reevaluation.samples
    gain = samples.mean[_INCUMBENT] - samples.mean[_CENTER] + _compute_difference_errors(samples)[_CENTER]
    has_won = _has_just_compared_center(reevaluation) & (reevaluation.incumbent == reevaluation.center).all()
    return gain.where(has_won, math.inf)


# The schedule of the phases.


def schedule_next_phase(state: State) -> State:
    """Sets the phase of the next iteration. A run makes its estimate before it stops."""
    reevaluation = get_reevaluation(state)
    current_phase = reevaluation.phase
    search_length, comparison_length, final_length = _compute_phase_lengths(state)
    remaining_budget = state.constants.iterations - state.age
    has_budget = remaining_budget > 0  # a user may continue a swarm beyond its budget
    is_phase_ending = reevaluation.remaining_iterations <= 1
    # Only the values of a comparison or an estimate can satisfy a stopping criterion.
    is_stopping = is_phase_ending & (current_phase != SEARCHING) & (state.active == 0)

    is_budget_ending = has_budget & (remaining_budget <= final_length)
    needs_estimate = (current_phase != ESTIMATING) & (is_stopping | is_budget_ending)
    alternate_phase = torch.where(current_phase == SEARCHING, COMPARING, SEARCHING)
    next_phase = torch.where(needs_estimate, ESTIMATING, alternate_phase)

    estimate_length = final_length.where(remaining_budget > final_length, remaining_budget)
    estimate_length = estimate_length.where(has_budget, final_length)
    is_last_comparison = has_budget & (remaining_budget <= 2 * final_length + comparison_length)
    comparison_length = (remaining_budget - final_length).where(is_last_comparison, comparison_length)
    max_search_length = (remaining_budget - 2 * final_length).where(has_budget, search_length)
    search_length = torch.minimum(search_length, max_search_length)
    next_length = torch.where(next_phase == COMPARING, comparison_length, search_length)
    next_length = torch.where(next_phase == ESTIMATING, estimate_length, next_length)

    phase = next_phase.int().where(is_phase_ending, current_phase)
    remaining_iterations = next_length.where(is_phase_ending, reevaluation.remaining_iterations - 1)
    if _has_shared_episodes(state):  # the budget of iterations changes with the lengths of the episodes
        later_phase_count = ESTIMATING - phase
        available = (remaining_budget - final_length * later_phase_count).clamp(min=1)
        shortened = torch.minimum(remaining_iterations, available)
        remaining_iterations = shortened.where(has_budget, remaining_iterations)

    is_finished = is_stopping & (current_phase == ESTIMATING)
    return replace_fields(
        replace(state, active=(~is_finished).int()),
        phase=phase,
        last_phase=current_phase,
        remaining_iterations=remaining_iterations,
    )


def _compute_phase_lengths(state: State) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the iterations of a search, of a comparison, and of each of the two final phases."""
    budget = state.constants.iterations
    if _has_shared_episodes(state):  # the budget may hold only a few episodes
        comparison_count = _ANNEALING_COMPARISON_COUNT if state.is_annealing else _POLICY_COMPARISON_COUNT
        search_length = (budget // comparison_count).clamp(min=_SEARCH_RATIO)
        comparison_length = 1 + budget // _PHASE_GROWTH_PERIOD
        if state.is_annealing:  # then each point plays one episode
            min_length = _ANNEALING_COMPARISON_EPISODES // make_size_scalar(len(state.cost), state.cost)
            min_length = torch.minimum(min_length, budget // _ANNEALING_COMPARISON_DIVISOR)
            comparison_length = torch.maximum(comparison_length, min_length)
        final_length = 1 + budget // (2 * _FINAL_PHASE_DIVISOR)
    else:
        comparison_length = 1 + state.age // _PHASE_GROWTH_PERIOD
        search_length = _SEARCH_RATIO * comparison_length
        final_length = 1 + (budget + _FINAL_PHASE_DIVISOR // 2) // _FINAL_PHASE_DIVISOR
    return search_length, comparison_length, final_length


# The steps and their conditions.


def is_last_search_iteration(state: State) -> Tensor:
    return state.restrict_to_search(get_reevaluation(state).remaining_iterations <= 1)


def _is_reevaluating(state: State) -> Tensor:
    return get_reevaluation(state).phase != SEARCHING


def _is_comparing(state: State) -> Tensor:
    return get_reevaluation(state).phase == COMPARING


def _is_last_comparison_iteration(state: State) -> Tensor:
    return _is_comparing(state) & (get_reevaluation(state).remaining_iterations <= 1)


def _is_pausing_search(state: State) -> Tensor:
    return _is_reevaluating(state) & (get_reevaluation(state).last_phase == SEARCHING)


def _is_resuming_search(state: State) -> Tensor:
    return state.restrict_to_search(get_reevaluation(state).last_phase != SEARCHING)


PROPOSAL_STEPS = (
    Step("resuming the search", _restore_search_state, when=_is_resuming_search),
    Step("pausing the search", _save_search_state, when=_is_pausing_search),
    Step("proposing the candidates", _propose_candidates, when=_is_reevaluating),
)
INITIALIZE_INCUMBENT = Step(
    "initializing the incumbent", _initialize_incumbent, when=lambda state: state.age == 0
)
COMPUTE_DEFAULT_CENTER = Step(
    "computing the default center", _compute_default_center, when=is_last_search_iteration
)
UPDATE_STEPS = (
    Step("storing the evaluated center", _store_evaluated_center, when=_is_comparing),
    Step("accumulating the samples", _accumulate_samples, when=_is_reevaluating),
    Step("selecting the winner", _select_winner, when=_is_last_comparison_iteration),
)
