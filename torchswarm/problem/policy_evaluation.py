"""The parts of an evaluator that are specific to policies: new episodes, and compiled rollouts."""

from __future__ import annotations

import math
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from torchswarm.objectives.objective import Objective
from torchswarm.policies.episodes import EpisodeResults
from torchswarm.policies.rollout import SimulatorRollout
from torchswarm.policies.task import PolicyTask
from torchswarm.problem.compiled_rollouts import MAX_FIXED_EPISODES, FixedEpisodeRollouts, NewEpisodeRollouts
from torchswarm.problem.function_adapter import FunctionAdapter
from torchswarm.problem.problem import Problem
from torchswarm.space.space import Space
from torchswarm.swarm.evaluation import CompiledEvaluation, EpisodePlan, EpisodeStatistics
from torchswarm.swarm.settings import Settings


@runtime_checkable
class EpisodePlayer(Protocol):
    """A `PolicyTask`, or one that is spread over Ray's actors."""

    @property
    def episode_length(self) -> int: ...
    @property
    def observation_count(self) -> int: ...
    def run_episodes(self, weights: Tensor, episode_ids: Tensor, step_limit: int) -> EpisodeResults: ...
    def verify_episodes(self, weights: Tensor) -> None: ...


def require_episode_player(problem: Problem) -> EpisodePlayer:
    """Returns the objective of a search on new episodes. Raises an error if it can't play them."""
    objective = problem.objective
    if not isinstance(objective, EpisodePlayer):
        function = objective.function if isinstance(objective, FunctionAdapter) else objective
        raise TypeError(f"this swarm searches for a policy, so it needs its PolicyTask, not {function!r:.80}")
    if problem.constraints is not None and problem.constraints.keeps_feasible:
        raise ValueError("keep_feasible=True needs fixed episodes: pass noisy=False")
    return objective


def play_episodes(
    player: EpisodePlayer, weights: Tensor, plan: EpisodePlan
) -> tuple[Tensor, EpisodeStatistics]:
    """Returns the mean return of each row of `weights` [R * N, dim], which is NaN in a stopped run."""
    particle_count = len(weights) // len(plan.horizons)
    returns = weights.new_full(plan.episode_ids.shape, math.nan)
    sums = weights.new_zeros(len(weights), 3, player.observation_count, dtype=torch.float64)
    for horizon, run_mask in _group_runs(player, plan.horizons):
        rows = run_mask.repeat_interleave(particle_count)
        returns[rows], sums[rows] = player.run_episodes(weights[rows], plan.episode_ids[rows], horizon)
    # Each run is reduced separately, so that the rounding does not depend on the batch.
    run_results = map(EpisodeResults, returns.split(particle_count), sums.split(particle_count))
    summaries = [results.compute_summary() for results in run_results]
    mean_returns, step_counts, observation_sums = map(torch.stack, zip(*summaries, strict=True))
    return mean_returns.flatten(), EpisodeStatistics(step_counts, observation_sums)


def _group_runs(player: EpisodePlayer, horizons: Tensor) -> list[tuple[int, Tensor]]:
    """Returns the horizon and the mask of the active runs for each call of `run_episodes`.

    Runs with one horizon share a call, unless they would then affect each other's episodes.
    """
    rollout = player.vector_rollout if isinstance(player, PolicyTask) else None
    if rollout is not None and rollout.couples_episodes:
        runs = torch.arange(len(horizons), device=horizons.device)
        return [(horizon, runs == run) for run, horizon in enumerate(horizons.tolist()) if horizon]
    return [(horizon, horizons == horizon) for horizon in set(horizons.tolist()) - {0}]


class RolloutCompiler:
    """Provides the compiled evaluation of a `PolicyTask` that has a simulator."""

    def __init__(self, task: PolicyTask, space: Space, settings: Settings) -> None:
        assert isinstance(task.rollout, SimulatorRollout)
        self._rollout = task.rollout
        self._fixed_episode_count = task.episodes
        self._normalizer = space.normalizer
        self._settings = settings
        self._rollout.require_independent_episodes(space.low)

    @classmethod
    def from_objective(
        cls, task: Objective, space: Space, settings: Settings, takes_positions: bool
    ) -> RolloutCompiler | None:
        """Returns None unless a kernel can read the positions, or weights that are decoded from them.

        `takes_positions` tells whether the positions are the task's points.
        """
        if not isinstance(task, PolicyTask) or not isinstance(task.rollout, SimulatorRollout):
            return None
        if task.objective_count > 1:  # those returns are read from the episodes' final states
            return None
        if settings.episodes_per_point:
            is_supported = takes_positions or space.normalizer is not None
        else:
            is_overridden = type(task).__call__ is not PolicyTask.__call__
            is_supported = takes_positions and not is_overridden and task.episodes <= MAX_FIXED_EPISODES
        return cls(task, space, settings) if is_supported and space.dim == task.dim else None

    def get_compiled_evaluation(self, backend: str) -> CompiledEvaluation | None:
        """Returns None if the simulator must run in eager torch."""
        has_new_episodes = self._settings.episodes_per_point > 0
        kernel = self._rollout.get_kernel(backend, self._settings.dtype, keeps_sums=has_new_episodes)
        if kernel is None:
            return None
        if has_new_episodes:
            return NewEpisodeRollouts(self._rollout, kernel, self._normalizer)
        return FixedEpisodeRollouts(self._rollout, kernel, self._fixed_episode_count)
