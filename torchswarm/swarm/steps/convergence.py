"""Divides a run whose length is unknown into independent searches, and decides when the run has converged.

The controller and the moves plan for a budget. Without one, each search gets a planning horizon that grows
with the run's age, and sees only its own best point (`State.get_search_view`). A search that still improves
at its horizon gets a longer one. Otherwise one iteration probes the neighborhood of its best point. If no
probe is better, that point is a local optimum, and the next search starts from random points.

A run has converged when several searches have ended at the same value and none at another. Once searches
disagree, the problem has several local optima, and the run converges only after many more evaluations have
found nothing better.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar
from torchswarm.compiler.runtime.steps import Step
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.state import BestPoint, Convergence, State
from torchswarm.swarm.steps import boundaries


class _Tolerance(NamedTuple):
    """A difference of costs that counts as none."""

    absolute: float  # in units of `Convergence.cost_scale`
    relative: float  # to the magnitude of the cost


class _Tolerances(NamedTuple):
    improvement: _Tolerance  # of a search's best cost
    agreement: _Tolerance  # between the results of two searches
    repeatability: _Tolerance  # between two values of one point; an objective may round to float32 inside


# The constants below were chosen on the synthetic problems that the controller trains on.
_TOLERANCES = {
    torch.float64: _Tolerances(_Tolerance(1e-9, 1e-12), _Tolerance(1e-6, 1e-9), _Tolerance(1e-6, 2e-6)),
    torch.float32: _Tolerances(_Tolerance(1e-7, 5e-7), _Tolerance(1e-4, 1e-5), _Tolerance(1e-4, 1e-4)),
}
_VIOLATION_TOLERANCE = 1e-6  # relative; it replaces the others while no point is feasible

_STALL_DIVISOR = 5  # a search has stalled if it did not improve in this last fraction of its iterations
_MIN_PROBE_RADIUS = 1e-7  # in box widths; the radii of the probes are log-spaced
_MAX_PROBE_RADIUS = 0.1

# With true gradients, a search hops between local optima by itself, and a restart would discard those.
MIN_HOPPING_HORIZON = 1000  # iterations

_MIN_CONFIRMATIONS = 2  # the searches that must repeat the first one's result
_MIN_DISCRETE_CONFIRMATIONS = 3  # searches with discrete variables more often end at equal values by chance
_MULTIMODAL_EVALUATIONS_PER_DIM = 2000  # once searches disagree, a run lasts at least this long, and...
_CONFIRMED_AGE_FACTOR = 2  # ...this multiple of `Convergence.record_age` if a search repeats the record...
_UNCONFIRMED_AGE_FACTOR = 8  # ...or this multiple if none does
# A run that avoids duplicates can't repeat its record, and spends no evaluations on refining a point.
_DEDUPLICATED_EVALUATIONS_PER_DIM = 500
_ADAPTIVE_BOX_EVALUATIONS_PER_DIM = 12_000  # a very wide or infinite box has optima at many scales


def get_convergence(state: State) -> Convergence:
    assert state.convergence is not None
    return state.convergence


def _replace_fields(state: State, **fields: Tensor | Score | BestPoint) -> State:
    return replace(state, convergence=get_convergence(state)._replace(**fields))  # type: ignore[arg-type]


def _has_discrete_variables(state: State) -> bool:
    return state.constants.variable_types is not None


# Comparisons.


def _compute_margin(state: State, tolerance: _Tolerance, cost: Tensor) -> Tensor:
    magnitude = cost.abs().where(cost.isfinite(), 0.0)
    return tolerance.absolute * get_convergence(state).cost_scale + tolerance.relative * magnitude


def _compute_improvement_margin(state: State, cost: Tensor) -> Tensor:
    """A user's `tolerance` replaces the absolute part of the default."""
    tolerance = _TOLERANCES[cost.dtype].improvement
    user_margin = state.constants.tolerance + _compute_margin(state, tolerance._replace(absolute=0.0), cost)
    return user_margin.where(state.constants.tolerance > 0, _compute_margin(state, tolerance, cost))


def _is_better_by(score: Score, other: Score, margin: Tensor) -> Tensor:
    is_feasible = score.violation == 0
    has_lower_cost = (other.violation > 0) | (score.cost < other.cost - margin)
    has_lower_violation = score.violation < (1 - _VIOLATION_TOLERANCE) * other.violation
    return has_lower_cost.where(is_feasible, has_lower_violation)


def _compare_with_record(state: State) -> tuple[Tensor, Tensor]:
    """Returns whether the search's best point is clearly better than the record, and whether it is worse."""
    convergence = get_convergence(state)
    score = convergence.best.score
    default_margin = _compute_margin(state, _TOLERANCES[score.cost.dtype].agreement, score.cost)
    margin = torch.maximum(default_margin, state.constants.tolerance)
    return _is_better_by(score, convergence.record, margin), _is_better_by(convergence.record, score, margin)


# The progress of the current search.


def _update_search_best(state: State) -> State:
    convergence = get_convergence(state)
    return _replace_fields(state, best=state.merge_champion(convergence.best))


def _record_improvement(state: State) -> State:
    convergence = get_convergence(state)
    score = convergence.best.score
    margin = _compute_improvement_margin(state, score.cost)
    has_improved = _is_better_by(score, convergence.reference_score, margin)
    is_new_record, _ = _compare_with_record(state)
    return _replace_fields(
        state,
        has_converged=convergence.has_converged.where(~is_new_record, 0),
        reference_score=score.where(has_improved, convergence.reference_score),
        stall_count=torch.where(has_improved, 0, convergence.stall_count + 1),
    )


def _is_first_search_iteration(state: State) -> Tensor:
    return state.age == get_convergence(state).start_age


def _begin_search(state: State) -> State:
    """After a search's random points: measures the range of the costs, and resets the controller."""
    costs = state.cost
    is_finite = costs.isfinite()
    cost_range = costs.where(is_finite, -math.inf).amax() - costs.where(is_finite, math.inf).amin()
    cost_scale = torch.maximum(get_convergence(state).cost_scale, cost_range).clamp(max=1)
    return _replace_fields(replace(state, memory=torch.zeros_like(state.memory)), cost_scale=cost_scale)


def _fit_horizon(state: State, start_age: Tensor, horizon: Tensor) -> Tensor:
    """Makes the last horizon before the limit end at that limit, so that the last search is refined too."""
    available = state.constants.iterations - start_age
    is_last = (state.age + 1 < state.constants.iterations) & (2 * horizon > available)
    return available.where(is_last, horizon)


def _schedule_probes(state: State) -> State:
    """Ends the search if it has stalled at its horizon or at the record, and otherwise extends the horizon.

    The first search always ends at its horizon, so that all runs test for noise in the same iteration.
    """
    convergence = get_convergence(state)
    search_age = state.age + 1 - convergence.start_age
    has_stalled = _STALL_DIVISOR * convergence.stall_count >= search_age
    is_at_horizon = search_age >= convergence.horizon
    is_better, is_worse = _compare_with_record(state)
    repeats_record = ~is_better & ~is_worse & (convergence.is_multimodal == 0) & (convergence.stall_count > 1)
    is_first_search = convergence.start_age == 0
    if _has_discrete_variables(state):  # the search may only be passing through the record's value
        repeats_record = torch.zeros_like(repeats_record)
    is_patience_ending = state.idle + 2 == state.constants.patience
    should_probe = (
        (is_at_horizon & (has_stalled | is_first_search))
        | (repeats_record & has_stalled & ~is_first_search)
        | (is_patience_ending & (convergence.stall_count > 0))
    )
    longer_horizon = _fit_horizon(state, convergence.start_age, search_age + search_age // 2 + 1)
    return _replace_fields(
        replace(state, restart=state.restart | should_probe),
        horizon=longer_horizon.where(is_at_horizon & ~should_probe, convergence.horizon),
        probe_age=(state.age + 1).where(should_probe, convergence.probe_age),
    )


# The probes.


def _is_probing(state: State) -> Tensor:
    return state.age == get_convergence(state).probe_age


def _is_testing_noise(state: State) -> Tensor:
    return _is_probing(state) & (get_convergence(state).start_age == 0)


def _propose_probes(state: State) -> State:
    """Turns the random points of a restart into mirrored pairs around the search's best point."""
    particle_indices = make_index_range(len(state.cost), state.cost)
    particle_count = make_size_scalar(len(state.cost), state.cost)
    pair_indices = (particle_indices + 1) // 2  # particle 0 has no partner
    fractions = pair_indices.to(state.cost) / (particle_count // 2).clamp(min=1)
    radii = _MIN_PROBE_RADIUS * (fractions * math.log(_MAX_PROBE_RADIUS / _MIN_PROBE_RADIUS)).exp()
    signed_radii = radii.where(particle_indices % 2 == 0, -radii)
    directions = 2 * state.position[pair_indices] - state.low - state.high
    probes = get_convergence(state).best.position + signed_radii[:, None] * directions
    return replace(state, position=boundaries.clip_to_box(probes, state.low, state.high))


def _repeat_best_point(state: State) -> State:
    is_first_particle = make_index_range(len(state.cost), state.cost)[:, None] == 0
    best_position = get_convergence(state).best.position
    return replace(state, position=best_position.where(is_first_particle, state.position))


def _test_for_noise(state: State) -> State:
    """Compares the two values of the best point. A single failed evaluation is not noise."""
    first_cost = get_convergence(state).best.score.cost
    second_cost = state.score.cost[0]
    difference = (second_cost - first_cost).abs()
    margin = _compute_margin(state, _TOLERANCES[first_cost.dtype].repeatability, first_cost)
    return _replace_fields(state, is_noisy=(difference.isfinite() & (difference > margin)).int())


# The end of a search.


def _get_min_evaluations_per_dim(state: State) -> int:
    if state.adaptive_bounds is not None:
        return _ADAPTIVE_BOX_EVALUATIONS_PER_DIM
    if state.visited is not None:
        return _DEDUPLICATED_EVALUATIONS_PER_DIM
    return _MULTIMODAL_EVALUATIONS_PER_DIM


def _is_record_trusted(state: State) -> Tensor:
    convergence = get_convergence(state)
    particle_count, dim = state.position.shape
    evaluations_per_dim = (
        state.age.double() * make_size_scalar(particle_count, state.cost) / make_size_scalar(dim, state.cost)
    )
    age_factor = torch.where(
        convergence.confirmation_count > 0, _CONFIRMED_AGE_FACTOR, _UNCONFIRMED_AGE_FACTOR
    )
    is_record_old = state.age // age_factor >= convergence.record_age
    has_searched_long = (evaluations_per_dim >= _get_min_evaluations_per_dim(state)) & is_record_old
    min_confirmations = _MIN_DISCRETE_CONFIRMATIONS if _has_discrete_variables(state) else _MIN_CONFIRMATIONS
    is_confirmed = convergence.confirmation_count >= min_confirmations
    return has_searched_long.where(convergence.is_multimodal != 0, is_confirmed)


def _record_local_optimum(state: State) -> State:
    """Compares the result of a finished search with the record, and updates `has_converged`."""
    convergence = get_convergence(state)
    score = convergence.best.score
    is_better, is_worse = _compare_with_record(state)
    is_first_optimum = convergence.record_age == 0
    is_new_record = is_better | is_first_optimum
    # Searches that agree on a plateau, or on an infeasible point, say little about the rest of the box.
    is_uninformative = (convergence.cost_scale == 0) | (score.violation > 0)
    disagrees = ~is_first_optimum & (is_better | is_worse)
    state = _replace_fields(
        state,
        record=score.where(is_new_record, convergence.record),
        record_age=state.age.where(is_new_record, convergence.record_age),
        confirmation_count=torch.where(is_new_record, 0, convergence.confirmation_count + ~is_worse),
        is_multimodal=convergence.is_multimodal | disagrees | is_uninformative,
    )
    return _replace_fields(state, has_converged=_is_record_trusted(state).int())


def _is_at_local_optimum(state: State) -> Tensor:
    """Whether the search had stalled before this iteration's probes, and no probe is better."""
    convergence = get_convergence(state)
    search_age = state.age - convergence.start_age
    return _is_probing(state) & (_STALL_DIVISOR * (convergence.stall_count - 1) >= search_age)


def _restart_search(state: State) -> State:
    """Starts the next search, which keeps the best point unless that is a local optimum."""
    convergence = get_convergence(state)
    start_age = state.age + 1
    infinity = torch.full_like(convergence.best.score.cost, math.inf)
    worst_score = Score(infinity, infinity)
    score = worst_score.where(_is_at_local_optimum(state), convergence.best.score)
    horizon = start_age
    if state.derivatives is not None:
        horizon = horizon.clamp(min=MIN_HOPPING_HORIZON).where(convergence.is_multimodal != 0, horizon)
    # After a probe has improved the best point, the search must refine it before `patience` ends the run.
    horizon = torch.minimum(horizon, state.constants.patience)
    return _replace_fields(
        replace(state, restart=torch.ones_like(state.restart)),
        best=convergence.best._replace(score=score),
        reference_score=score,
        stall_count=torch.zeros_like(convergence.stall_count),
        start_age=start_age,
        horizon=_fit_horizon(state, start_age, horizon),
    )


def should_stop(state: State) -> Tensor:
    convergence = get_convergence(state)
    return (convergence.has_converged & convergence.is_stopping_enabled) != 0


PROPOSE_PROBES = Step("proposing the probes", _propose_probes, when=_is_probing)
REPEAT_BEST_POINT = Step("repeating the best point", _repeat_best_point, when=_is_testing_noise)
# These run before the moves' `tell`, which reads the search's best point.
BEST_POINT_STEPS = (
    Step("testing for noise", _test_for_noise, when=_is_testing_noise),
    Step("updating the search's best point", _update_search_best),
)
UPDATE_STEPS = (
    Step("beginning the search", _begin_search, when=_is_first_search_iteration),
    Step("recording the search's improvement", _record_improvement),
    Step("recording the local optimum", _record_local_optimum, when=_is_at_local_optimum),
    Step("scheduling the probes", _schedule_probes, when=lambda state: ~_is_probing(state)),
    Step("restarting the search", _restart_search, when=_is_probing),
)
