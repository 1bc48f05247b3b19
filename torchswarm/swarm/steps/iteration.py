"""The steps that every iteration takes, whatever its move: leaders, personal bests, the log and stopping."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range
from torchswarm.compiler.frontend.random import WordPair, compute_threefry, to_uniform
from torchswarm.compiler.runtime.steps import Step
from torchswarm.swarm.ranking import Score
from torchswarm.swarm.state import IterationLog, State
from torchswarm.swarm.steps import boundaries, convergence, reevaluation
from torchswarm.swarm.topologies import FIXED, GLOBAL


def compute_iteration_key(seed_key: Any, run_number: Any, age: Any) -> WordPair:
    """Returns the random key of one iteration of one run. The arguments are int32, of torch or of NumPy."""
    return compute_threefry((seed_key[0], seed_key[1]), run_number, age)


def _select_global_leaders(state: State) -> State:
    return replace(state, leader=state.champion.expand_as(state.leader))


def _select_neighborhood_leaders(state: State) -> State:
    neighbor_indices = state.constants.neighbor_indices
    return replace(state, leader=state.best_score.select(neighbor_indices).argmin(neighbor_indices))


def _initialize_positions(state: State) -> State:
    """Gives uniformly random positions to the fresh particles, and to all at a start or a restart."""
    particles, dim = state.position.shape
    low = state.low
    high = state.high
    is_fresh = (state.fresh != 0) | (state.restart != 0)
    particle_indices = make_index_range(particles, low)[:, None]
    words, _ = compute_threefry((state.key[0], state.key[1]), particle_indices, make_index_range(dim, low))
    random_positions = boundaries.clip_to_box(low + to_uniform(words, low) * (high - low), low, high)
    position = random_positions.where(is_fresh[:, None], state.position)
    return replace(state, position=position, fresh=is_fresh.int())


def _update_personal_bests(state: State) -> State:
    """Replaces a personal best if the new point is better, or if the particle was re-initialized."""
    score = state.score
    is_fresh = state.fresh != 0
    is_better = score.is_better_than(state.best_score)
    is_replaced = is_better | is_fresh
    best_score = score.where(is_replaced, state.best_score)
    return replace(
        state,
        best_position=state.position.where(is_replaced[:, None], state.best_position),
        best_violation=best_score.violation,
        best_cost=best_score.cost,
        stall=torch.where(is_replaced, 0, state.stall + 1),
        failure_count=torch.where(is_replaced, 0, state.failure_count + 1),
        improvement_count=state.improvement_count + (is_better & ~is_fresh),
    )


def _update_champion_best(state: State) -> State:
    """Replaces only the champion's personal best, by the best point of the batch.

    This step follows an independent move, whose points would otherwise cluster the personal bests.
    """
    scores = state.score
    best_index = scores.argmin()
    is_champion = make_index_range(len(state.cost), state.cost) == state.champion
    batch_best = scores.select(best_index)
    is_replaced = is_champion & batch_best.is_better_than(state.best_score)
    best_score = batch_best.where(is_replaced, state.best_score)
    return replace(
        state,
        best_position=state.position[best_index].where(is_replaced[:, None], state.best_position),
        best_violation=best_score.violation,
        best_cost=best_score.cost,
        stall=torch.where(is_replaced, 0, state.stall + is_champion),
    )


def _update_best_point(state: State) -> State:
    """Finds the champion and the run's best point, and completes a restart."""
    state = replace(state, champion=state.best_score.argmin())
    found = state.found
    if state.reevaluation is None:  # in a noisy run, only a comparison or an estimate sets `found`
        found = state.merge_champion(found)
    return replace(
        state,
        found=found,
        started_moves=torch.where(state.restart != 0, 0, state.started_moves | (1 << state.move)),
        restart=torch.zeros_like(state.restart),
    )


def _write_log(state: State) -> State:
    assert state.log is not None
    best_score = state.found.score
    best_feasible_cost = best_score.cost.where(best_score.violation == 0, math.inf)
    if (archive := state.archive) is not None:
        is_feasible = (archive.is_member != 0) & (archive.violation == 0)
        best_feasible_cost = archive.values.where(is_feasible, math.inf).amin(1)
    leaders = None
    if state.log.leaders is not None:  # a fresh particle had no leader, and is logged as its own
        leaders = state.leader.where(state.fresh == 0, make_index_range(len(state.leader), state.leader))
    step_count = None if state.step_counters is None else state.step_counters.step_count
    return replace(state, log=IterationLog(best_feasible_cost, state.topology, leaders, step_count))


def _finish_iteration(state: State) -> State:
    """Advances the age and the random key, and applies the stopping criteria."""
    constants = state.constants
    best_score = state.found.score
    reference = state.reference_score
    age = state.age + 1
    has_improved = best_score.is_better_than(Score(reference.violation, reference.cost - constants.tolerance))
    idle = torch.where(has_improved, 0, state.idle + 1)
    is_search_paused = ~state.restrict_to_search(age > 0)  # `age > 0` is a tensor that is always true
    has_reached_target = (best_score.violation == 0) & (best_score.cost <= constants.target)
    current_move = torch.where(state.started_moves == 0, -1, state.move)
    state = replace(
        state,
        reference_score=best_score.where(has_improved, reference),
        idle=idle,
        active=((idle < constants.patience) & ~has_reached_target).int(),
        age=age,
        key=torch.stack(compute_iteration_key(constants.seed, state.run_number, age)),
        last_move=state.last_move.where(is_search_paused, current_move),
    )
    if state.convergence is not None:
        state = replace(state, active=state.active * ~convergence.should_stop(state))
    if state.reevaluation is not None:
        state = reevaluation.schedule_next_phase(state)
    if state.episodes is not None and state.episodes.max_steps is not None:
        state = replace(state, active=state.active * (age < constants.iterations))
    return state


LEADER_STEP_BY_KIND = {
    GLOBAL: Step(
        "selecting the global leader",
        _select_global_leaders,
        when=lambda state: state.constants.topology_kind == GLOBAL,
    ),
    FIXED: Step(
        "selecting the leaders in a fixed graph",
        _select_neighborhood_leaders,
        when=lambda state: state.constants.topology_kind == FIXED,
    ),
}
INITIALIZE_POSITIONS = Step("initializing positions", _initialize_positions, when=State.get_search_guard)
UPDATE_BEST_POINT = Step("updating the best point", _update_best_point, when=State.get_search_guard)
WRITE_LOG = Step("writing the log", _write_log)
FINISH_ITERATION = Step("finishing the iteration", _finish_iteration)


@functools.cache  # a step holds its traces
def get_personal_best_steps(independent_moves: int) -> tuple[Step, ...]:
    """Returns the steps that update the personal bests.

    `independent_moves` has a bit for each move whose `independent` is true.
    """
    if not independent_moves:
        return (Step("updating the personal bests", _update_personal_bests, when=State.get_search_guard),)

    def is_independent_batch(state: State) -> Tensor:
        is_independent_move = (1 << state.move) & independent_moves != 0
        return is_independent_move & (state.fresh[state.champion] == 0)

    return (
        Step(
            "updating the personal bests",
            _update_personal_bests,
            when=lambda state: state.restrict_to_search(~is_independent_batch(state)),
        ),
        Step(
            "updating the champion",
            _update_champion_best,
            when=lambda state: state.restrict_to_search(is_independent_batch(state)),
        ),
    )
