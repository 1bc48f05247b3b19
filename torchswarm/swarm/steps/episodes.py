"""The steps of a policy search that plays new episodes in every iteration.

They choose the episodes, count the simulated steps, re-plan each run's number of iterations, and update the
statistics of the observations.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar
from torchswarm.compiler.frontend.random import RandomStream, compute_threefry
from torchswarm.compiler.runtime.steps import Step
from torchswarm.policies.episodes import FIRST_TEST_EPISODE
from torchswarm.space import normalization
from torchswarm.space.normalization import InputLayer, ObservationStatistics
from torchswarm.swarm.state import COMPARING, ESTIMATING, SEARCHING, EpisodeBuffers, State, StepCounters
from torchswarm.swarm.steps.reevaluation import CANDIDATE_COUNT, get_reevaluation, replace_fields
from torchswarm.validation import MAX_INT32

# The constants below were chosen empirically.
_INITIAL_HORIZON = 0.3  # the fraction of the time limit at which episodes are cut, at the start of the budget
_FINAL_HORIZON = 0.7  # the same, at its end
_HORIZON_STAGES = 20  # the horizon grows in stages, so that runs with equal horizons share a call
_MIN_HORIZON = 200  # steps
_SURVIVAL_BONUS_FRACTION = 0.75  # of the first policies' reward per step, which the search subtracts
_SURVIVAL_BONUS_END = 0.8  # the fraction of the budget after which the search uses the true return
_RATE_SMOOTHING = 0.3  # the last iteration's weight in the estimate of the steps per iteration


class EpisodeSteps(NamedTuple):
    """The steps that surround the rollouts, and those that follow the update of the swarm."""

    planning: Step
    accounting: tuple[Step, ...]
    normalization: tuple[Step, ...]


@functools.cache  # a step holds its traces
def get_episode_steps(has_mirrored_moves: bool, input_layers: tuple[InputLayer, ...] | None) -> EpisodeSteps:
    """`input_layers` is None in a search that does not normalize the observations."""
    return EpisodeSteps(
        planning=_PLAN_PAIRED_EPISODES if has_mirrored_moves else _PLAN_SHARED_EPISODES,
        accounting=(_CANCEL_SURVIVAL_BONUS if has_mirrored_moves else _COPY_RETURNS, _COUNT_STEPS),
        normalization=() if input_layers is None else _build_normalization_steps(input_layers),
    )


def get_buffers(state: State) -> EpisodeBuffers:
    assert state.episodes is not None
    return state.episodes


def _get_counters(state: State) -> StepCounters:
    assert state.step_counters is not None
    return state.step_counters


def _get_episodes_per_point(state: State) -> Tensor:
    assert state.constants.episodes_per_point is not None
    return state.constants.episodes_per_point


def _plan_episodes(state: State, has_mirrored_moves: bool) -> State:
    """A run's particles, or its mirrored pairs, share their episodes, so that chance does not rank them."""
    buffers = get_buffers(state)
    particle_count, episode_count = buffers.ids.shape
    phase = get_reevaluation(state).phase
    particle = make_index_range(particle_count, phase)
    reevaluation_group = torch.where(phase == COMPARING, particle // CANDIDATE_COUNT, particle)
    search_group = particle >> 1 if has_mirrored_moves else torch.zeros_like(particle)
    group = search_group.where(phase == SEARCHING, reevaluation_group)
    first_counters = group[:, None] * make_size_scalar(episode_count, phase)
    counters = first_counters + make_index_range(episode_count, phase)
    words, _ = compute_threefry((state.key[0], state.key[1]), counters, RandomStream.EPISODES)
    ids = words & (FIRST_TEST_EPISODE - 1)
    return replace(state, episodes=replace(buffers, ids=ids, horizon=_compute_horizon(state)))


def _compute_horizon(state: State) -> Tensor:
    """Short episodes let the early search try more policies. Re-evaluations use whole episodes."""
    buffers = get_buffers(state)
    time_limit = buffers.time_limit
    if buffers.max_steps is None:
        return time_limit.clone()
    step_count = _get_counters(state).step_count
    growth = (_FINAL_HORIZON - _INITIAL_HORIZON) * step_count.double() / buffers.max_steps
    fraction = (_HORIZON_STAGES * (_INITIAL_HORIZON + growth)).ceil() / _HORIZON_STAGES
    shortened = torch.minimum((fraction * time_limit).int().clamp(min=_MIN_HORIZON), time_limit)
    return shortened.where(get_reevaluation(state).phase == SEARCHING, time_limit)


def _copy_returns(state: State) -> State:
    return replace(state, cost=get_buffers(state).returns.clone())


def _cancel_survival_bonus(state: State) -> State:
    """Sets the costs to the returns, with an offset that cancels most of any reward for survival.

    With such a reward, standing still is a local optimum, so the search cancels the reward until near its
    end. The first policies earn no other reward, and so reveal the bonus per step. The bonus is added for
    the steps not played, instead of subtracted for those played, so that a point can outrank a champion
    that was evaluated without the offset.
    """
    buffers = get_buffers(state)
    counters = _get_counters(state)
    lengths = buffers.step_counts.double() / _get_episodes_per_point(state)
    reward_per_step = buffers.returns.double().sum() / lengths.sum()
    first_bonus = _SURVIVAL_BONUS_FRACTION * reward_per_step.nan_to_num(0, 0, 0).clamp(min=0)
    bonus = first_bonus.where(state.age == 0, counters.survival_bonus)
    is_early = (state.age > 0) & (
        state.age.double() < _SURVIVAL_BONUS_END * state.constants.iterations.double()
    )
    offsets = bonus.where(state.restrict_to_search(is_early), 0.0) * (buffers.time_limit - lengths)
    state = replace(
        state,
        cost=buffers.returns + offsets.to(buffers.returns),
        step_counters=counters._replace(survival_bonus=bonus),
    )
    return replace_fields(state, has_shaped_costs=(bonus > 0).int())


def _count_steps(state: State) -> State:
    buffers = get_buffers(state)
    counters = _get_counters(state)
    new_steps = buffers.step_counts.sum()
    smoothed_rate = counters.steps_per_iteration.lerp(new_steps.double(), _RATE_SMOOTHING)
    counters = counters._replace(
        step_count=counters.step_count + new_steps,
        steps_per_iteration=smoothed_rate.where(state.age > 0, new_steps.double()),
    )
    state = replace(state, step_counters=counters)
    if buffers.max_steps is None:
        return state
    iterations = _plan_iterations(state, buffers.max_steps - counters.step_count)
    return replace(state, constants=replace(state.constants, iterations=iterations))


def _plan_iterations(state: State, remaining_steps: Tensor) -> Tensor:
    """Returns the run's number of iterations. The last two get enough steps for full-length episodes."""
    buffers = get_buffers(state)
    particle_count = make_size_scalar(len(state.cost), state.cost).long()
    max_iteration_steps = particle_count * _get_episodes_per_point(state) * buffers.time_limit
    unreserved_steps = remaining_steps - 2 * max_iteration_steps
    steps_per_iteration = _get_counters(state).steps_per_iteration.clamp(min=1)
    expected_count = (2 + unreserved_steps / steps_per_iteration).long()
    remaining_count = expected_count.where(unreserved_steps >= 0, remaining_steps // max_iteration_steps)
    planned = (remaining_count + state.age + 1).clamp(max=MAX_INT32).int()
    is_estimating = get_reevaluation(state).phase == ESTIMATING
    return torch.minimum(state.constants.iterations, planned).where(is_estimating, planned)


def _build_normalization_steps(input_layers: tuple[InputLayer, ...]) -> tuple[Step, ...]:
    update = functools.partial(_update_normalization, input_layers=input_layers)
    return (
        Step("updating the normalization", update, when=State.get_search_guard, is_size_generic=False),
        _KEEP_EVALUATED_STATISTICS,
    )


def _update_normalization(state: State, input_layers: tuple[InputLayer, ...]) -> State:
    """Adds the new observations to the statistics.

    The policies of the incumbent and the champion must not change, so their positions are converted.
    """
    statistics = state.observation_statistics
    new_observation_sums = get_buffers(state).observation_sums
    assert statistics is not None
    assert new_observation_sums is not None
    sums = statistics.sums + new_observation_sums.nan_to_num(0, 0, 0)

    def convert_position(position: Tensor) -> Tensor:
        return normalization.convert_positions(position, input_layers, statistics.sums, sums)

    is_champion = make_index_range(len(state.cost), state.cost) == state.champion
    champion_position = convert_position(state.best_position[state.champion])
    state = replace(
        state,
        best_position=champion_position.where(is_champion[:, None], state.best_position),
        observation_statistics=statistics._replace(sums=sums),
    )
    return replace_fields(state, incumbent=convert_position(get_reevaluation(state).incumbent))


def _keep_evaluated_statistics(state: State) -> State:
    assert state.observation_statistics is not None
    sums = state.observation_statistics.sums
    return replace(state, observation_statistics=ObservationStatistics(sums, sums.clone()))


_PLAN_PAIRED_EPISODES = Step(
    "planning the episodes of pairs", functools.partial(_plan_episodes, has_mirrored_moves=True)
)
_PLAN_SHARED_EPISODES = Step(
    "planning the shared episodes", functools.partial(_plan_episodes, has_mirrored_moves=False)
)
_CANCEL_SURVIVAL_BONUS = Step("cancelling the survival bonus", _cancel_survival_bonus)
_COPY_RETURNS = Step("copying the returns", _copy_returns)
_COUNT_STEPS = Step("counting the steps", _count_steps)
_KEEP_EVALUATED_STATISTICS = Step(
    "keeping the statistics of the best point",
    _keep_evaluated_statistics,
    when=lambda state: get_reevaluation(state).phase != SEARCHING,
)
