"""Lists the steps of an iteration in their order, for the features that a state has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torchswarm.compiler.runtime.steps import RepeatedSteps, Step
from torchswarm.swarm.move import Move
from torchswarm.swarm.state import State
from torchswarm.swarm.steps import (
    adaptive_bounds,
    boundaries,
    convergence,
    deduplication,
    dynamic_topology,
    episodes,
    front,
    indexed_deduplication,
    iteration,
    reevaluation,
)
from torchswarm.swarm.steps.move_steps import MoveSteps, get_move_steps
from torchswarm.swarm.topologies import Topology


class IterationSteps(NamedTuple):
    """An iteration takes the `proposal` steps, evaluates the positions, and takes the `update` steps."""

    proposal: list[Step | RepeatedSteps]
    planning: list[Step]  # of the episodes of a policy search, directly before the evaluation
    update: list[Step | RepeatedSteps]
    refresh: list[Step]  # one for each move, which the engine runs between iterations
    move_axes: dict[str, str]  # the argument of `State.bind_tensors`


def assemble_steps(
    state: State,
    moves: Sequence[Move],
    topologies: Sequence[Topology],
    walls: str,
    episode_steps: episodes.EpisodeSteps | None,
) -> IterationSteps:
    """Returns the steps for `state`. `walls` is the name of the boundary rule."""
    move_steps = [get_move_steps(move, index, walls) for index, move in enumerate(moves)]
    adapts_bounds = state.adaptive_bounds is not None and walls != boundaries.OPEN
    independent_moves = sum(move.independent << index for index, move in enumerate(moves))
    return IterationSteps(
        proposal=_list_proposal_steps(state, move_steps, topologies, adapts_bounds),
        planning=[] if episode_steps is None else [episode_steps.planning],
        update=_list_update_steps(state, move_steps, episode_steps, independent_moves, adapts_bounds),
        refresh=[steps.refresh_step for steps in move_steps],
        move_axes={name: axes for steps in move_steps for name, axes in steps.state_axes.items()},
    )


def _list_proposal_steps(
    state: State, move_steps: Sequence[MoveSteps], topologies: Sequence[Topology], adapts_bounds: bool
) -> list[Step | RepeatedSteps]:
    steps: list[Step | RepeatedSteps] = []
    if state.reevaluation is not None:
        steps += reevaluation.PROPOSAL_STEPS
    if state.graph is not None:
        steps += dynamic_topology.PROPOSAL_STEPS
    topology_kinds = {topology.kind for topology in topologies}
    steps += [step for kind, step in iteration.LEADER_STEP_BY_KIND.items() if kind in topology_kinds]
    for move in move_steps:
        steps += move.proposal_steps
    steps.append(iteration.INITIALIZE_POSITIONS)
    if adapts_bounds:
        steps += adaptive_bounds.PROPOSAL_STEPS
    if state.convergence is not None:
        steps.append(convergence.PROPOSE_PROBES)
    if state.visited_index is not None:
        steps += indexed_deduplication.PROPOSAL_STEPS
    elif state.visited is not None:
        steps += deduplication.PROPOSAL_STEPS
    if state.convergence is not None:
        steps.append(convergence.REPEAT_BEST_POINT)
    return steps


def _list_update_steps(
    state: State,
    move_steps: Sequence[MoveSteps],
    episode_steps: episodes.EpisodeSteps | None,
    independent_moves: int,
    adapts_bounds: bool,
) -> list[Step | RepeatedSteps]:
    steps: list[Step | RepeatedSteps] = [] if episode_steps is None else list(episode_steps.accounting)
    if state.archive is not None:
        steps += front.UPDATE_STEPS
    steps += [*iteration.get_personal_best_steps(independent_moves), iteration.UPDATE_BEST_POINT]
    if state.convergence is not None:
        steps += convergence.BEST_POINT_STEPS
    if state.visited_index is not None:
        steps += indexed_deduplication.UPDATE_STEPS
    elif state.visited is not None:
        steps += deduplication.UPDATE_STEPS
    for move in move_steps:
        steps += move.update_steps
    if state.reevaluation is not None:
        steps.append(reevaluation.INITIALIZE_INCUMBENT)
        # The default centre needs a sort, which a large swarm of policies can't compile.
        if episode_steps is None or not all(move.center_steps for move in move_steps):
            steps.append(reevaluation.COMPUTE_DEFAULT_CENTER)
        steps += reevaluation.UPDATE_STEPS
        for move in move_steps:
            steps += move.center_steps
    if adapts_bounds:
        steps += adaptive_bounds.UPDATE_STEPS
    if state.convergence is not None:
        steps += convergence.UPDATE_STEPS
        if adapts_bounds:
            steps.append(adaptive_bounds.RESTORE_FINITE_RANGES)
    if episode_steps is not None:
        steps += episode_steps.normalization
    if state.log is not None:
        steps.append(iteration.WRITE_LOG)
    steps.append(iteration.FINISH_ITERATION)
    return steps
