"""Runs whole episodes of many policies in a Gymnasium environment."""

from __future__ import annotations

import contextlib
import functools
from typing import cast

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchswarm.compiler.runtime.dispatch import CPU, get_backend
from torchswarm.policies.environments.base import (
    EnvironmentRollout,
    build_network,
    count_result_columns,
    resolve_steps,
    to_episode_results,
)
from torchswarm.policies.environments.factory import EnvironmentFactory, RegisteredFactory, get_time_limit
from torchswarm.policies.environments.runner import EpisodeBatch, EpisodeRunner
from torchswarm.policies.environments.workers import EpisodeWorkers
from torchswarm.policies.episodes import EpisodeResults
from torchswarm.policies.networks import NetworkFactory
from torchswarm.policies.networks.policy import ObservationFlattener


class GymnasiumRollout(EnvironmentRollout):
    """Steps each episode in an environment of its own, in this process or in a worker."""

    def __init__(
        self,
        name: str,
        create_environment: EnvironmentFactory,
        create_network: NetworkFactory,
        steps: int | None,
        seed: int,
    ) -> None:
        environment = create_environment()
        if not isinstance(environment, gymnasium.Env):
            hint = "; for a VectorEnv, pass vectorized=True" if hasattr(environment, "num_envs") else ""
            raise TypeError(f"{name} must return a Gymnasium environment, not {environment!r:.80}{hint}")
        with contextlib.closing(environment):
            observation_space = environment.observation_space
            action_space = environment.action_space
            time_limit = get_time_limit(environment)
        self.network = build_network(name, create_network, observation_space, action_space)
        steps = resolve_steps(name, steps, time_limit, _accepts_time_limit(create_environment))
        create_limited_environment = create_environment
        if _accepts_time_limit(create_environment):
            create_limited_environment = functools.partial(create_environment, max_episode_steps=steps)

        self.create_environment = create_environment
        self.steps = steps
        self.seed = seed
        if not (isinstance(observation_space, spaces.Box) and len(observation_space.shape) == 1):
            # `flatten` returns an array for every space that `build_network` accepts.
            flatten = functools.partial(spaces.flatten, observation_space)
            self.flatten_observation = cast(ObservationFlattener, flatten)
        self._runner = EpisodeRunner(name, create_limited_environment, self.network, self.flatten_observation)
        # The user's code may read state that exists only in this process, so it must not run in a worker.
        can_use_workers = (
            isinstance(create_environment, RegisteredFactory)
            and create_environment.is_self_contained
            and not self.network.runs_user_code
        )
        self._workers = EpisodeWorkers(self._runner, can_use_workers)

    def close(self) -> None:
        """Closes every environment and stops every worker. The next episode creates new ones."""
        try:
            self._workers.close()
        finally:
            self._runner.close()

    def run_episodes(self, weights: Tensor, episode_ids: Tensor, step_limit: int) -> EpisodeResults:
        seeds = self.compute_reset_seeds(episode_ids).numpy()
        batch = EpisodeBatch(weights.numpy(force=True), seeds, step_limit, get_backend(CPU))
        column_count = count_result_columns(self.network)
        table = np.zeros((seeds.size, column_count))
        if seeds.size:
            try:
                for job, row in self._workers.run_batch(batch).items():
                    table[job] = row
            except BaseException:
                self.close()
                raise
        return to_episode_results(torch.from_numpy(table).view(*episode_ids.shape, column_count), weights)


def _accepts_time_limit(factory: EnvironmentFactory) -> bool:
    """Whether `factory` passes `max_episode_steps` on to `gymnasium.make`."""
    return isinstance(factory, RegisteredFactory) or getattr(factory, "func", None) is gymnasium.make
