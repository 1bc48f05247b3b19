"""Runs whole episodes of many policies in a vector environment, and chooses the environment's size."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchswarm.compiler.runtime.dispatch import CPU, get_backend
from torchswarm.policies.environments.base import (
    EnvironmentRollout,
    build_network,
    count_result_columns,
    resolve_steps,
    to_episode_results,
)
from torchswarm.policies.environments.inference import BatchedPolicyInference
from torchswarm.policies.environments.vector import rounds
from torchswarm.policies.environments.vector.capabilities import (
    SeedMode,
    detect_capabilities,
    find_time_limit,
)
from torchswarm.policies.environments.vector.instance import (
    InstanceOwner,
    RegisteredVectorFactory,
    VectorFactory,
    build_vector_factory,
    get_attribute,
)
from torchswarm.policies.environments.vector.observations import BatchFlattener
from torchswarm.policies.environments.vector.players import DevicePlayer, HostPlayer, RoundPlayer
from torchswarm.policies.episodes import FIRST_TEST_EPISODE, EpisodeResults
from torchswarm.policies.networks import NetworkFactory

# The size of the instance that reveals the spaces. Two slots show whether a list of seeds is followed.
_PROBE_SIZE = 2
# The largest size that is requested, which bounds the simulator's memory. Empirical.
_MAX_BATCHED_SIZE = 8192
# The same for `SyncVectorEnv` and `AsyncVectorEnv`, where a slot is an environment or a process. Empirical.
_MAX_UNBATCHED_SIZE = 48
# Outside a search, the instance is recreated only if a batch would take more rounds than this. Empirical.
_MAX_ROUNDS_WITHOUT_RESIZE = 32


class VectorRollout(EnvironmentRollout):
    """Evaluates policies in one instance of a vector environment, which stays open between calls.

    With a list of seeds, an episode depends only on its ID. With one seed, it depends on the IDs of the whole
    call and on `num_envs`, so `run_episodes` then derives `num_envs` from its arguments alone.

    Args:
        source: A Gymnasium id, or a function from `num_envs` and `keywords` to a vector environment.
        keywords: Keyword arguments for `source`. An entry "num_envs" fixes the size of the instance.
    """

    def __init__(
        self,
        name: str,
        source: str | VectorFactory,
        keywords: dict[str, Any],
        create_network: NetworkFactory,
        steps: int | None,
        seed: int,
    ) -> None:
        self.seed = seed
        self._name = name
        self._players: dict[tuple[int, torch.dtype, str], RoundPlayer] = {}
        self._has_probe_size = True
        self._search_size = 0  # the size that the last call of `run_episodes` requested
        factory, fixed_size = build_vector_factory(source, keywords)
        self._owner = InstanceOwner(name, factory, fixed_size or _PROBE_SIZE, is_resizable=fixed_size is None)
        try:
            self._inspect_environment(factory, create_network, steps)
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_players": {}}

    @property
    def device(self) -> torch.device | None:
        """The device of the environment's tensors, unless its arrays are in host memory."""
        device = self.capabilities.device
        return None if device == CPU else device

    @property
    def couples_episodes(self) -> bool:
        """Whether an episode depends on the other episodes of its call."""
        return self.capabilities.seed_mode is SeedMode.SHARED

    @property
    def max_size(self) -> int:
        """The largest number of episodes in one round."""
        if not self._owner.is_resizable:
            return self._owner.size
        return _MAX_BATCHED_SIZE if self.capabilities.is_batched else _MAX_UNBATCHED_SIZE

    def close(self) -> None:
        self._owner.close()

    def is_suitable_for_gpu(self, dtype: torch.dtype) -> bool:
        return self.device is not None

    def run_episodes(self, weights: Tensor, episode_ids: Tensor, step_limit: int) -> EpisodeResults:
        if episode_ids.numel():
            size = self._choose_size(episode_ids.numel())
            if not self.capabilities.is_batched:
                # Padding costs as much as an episode, so a size that `compute_returns` chose is not kept.
                size = max(size, self._search_size)
            elif not self.couples_episodes:
                size = max(size, self._owner.size)
            self._search_size = size
            self._resize(size)
        return self._play_rounds(weights, episode_ids, step_limit)

    def _run_shared_episodes(self, weights: Tensor, episode_ids: Tensor) -> Tensor:
        """With one seed, only test episodes are equal for all policies, as that takes a round per policy."""
        if not episode_ids.numel():
            return weights.new_empty(episode_ids.shape)
        is_test = bool(episode_ids[0, 0] >= FIRST_TEST_EPISODE)
        batch_size = len(weights)
        if is_test and self.couples_episodes:
            batch_size = 1
        episode_count = batch_size * episode_ids.shape[1]
        if self._has_probe_size or episode_count > _MAX_ROUNDS_WITHOUT_RESIZE * self._owner.size:
            self._resize(max(self._choose_size(episode_count), self._owner.size))
        batches = zip(weights.split(batch_size), episode_ids.split(batch_size), strict=True)
        return torch.cat([self._play_rounds(*batch, self.steps).returns for batch in batches])

    def _inspect_environment(
        self, factory: VectorFactory, create_network: NetworkFactory, steps: int | None
    ) -> None:
        """Derives the network, the episode length and the capabilities from a first instance."""
        environment = self._owner.get_instance()
        observation_space = get_attribute(environment, "single_observation_space")
        action_space = get_attribute(environment, "single_action_space")
        self.network = build_network(self._name, create_network, observation_space, action_space)
        time_limit = find_time_limit(environment)
        self.steps = resolve_steps(
            self._name, steps, time_limit, isinstance(factory, RegisteredVectorFactory)
        )
        self._flatten = BatchFlattener(observation_space)
        self.flatten_observation = self._flatten
        self.capabilities = detect_capabilities(environment, self._flatten, self.network, self._name)
        if isinstance(factory, RegisteredVectorFactory) and time_limit and self.steps > time_limit:
            factory.keywords["max_episode_steps"] = self.steps
            self.close()

    def _choose_size(self, episode_count: int) -> int:
        """Returns the smallest size that runs `episode_count` episodes in the fewest rounds."""
        round_count = math.ceil(episode_count / self.max_size)
        return max(_PROBE_SIZE, math.ceil(episode_count / round_count))

    def _resize(self, size: int) -> None:
        self._owner.resize(size)
        self._has_probe_size = size == _PROBE_SIZE

    def _play_rounds(self, weights: Tensor, episode_ids: Tensor, step_limit: int) -> EpisodeResults:
        plan_rounds = rounds.plan_rounds_with_one_seed
        if self.capabilities.seed_mode is SeedMode.PER_SLOT:
            plan_rounds = rounds.plan_rounds_with_seed_lists
        episodes_per_policy = episode_ids.shape[1]
        column_count = count_result_columns(self.network)
        rows = weights.new_zeros(episode_ids.numel(), column_count, dtype=torch.float64)
        if len(rows):
            seeds = self.compute_reset_seeds(episode_ids).flatten().numpy()
            try:
                environment = self._owner.get_instance()
                player = self._get_player(weights.dtype)
                for jobs, seed in plan_rounds(seeds, self._owner.size):
                    job_indices = torch.from_numpy(jobs).to(weights.device)
                    round_weights = weights.detach()[job_indices // episodes_per_policy]
                    round_rows = player.play_round(environment, round_weights, seed, step_limit)
                    rows[job_indices] = round_rows.to(weights.device)
            except BaseException:
                self.close()  # an interrupted step may leave the instance in any state
                raise
        return to_episode_results(rows.view(*episode_ids.shape, column_count), weights)

    def _get_player(self, dtype: torch.dtype) -> RoundPlayer:
        size = self._owner.size
        backend = get_backend(CPU)
        key = (size, dtype, backend)
        if key not in self._players:
            arguments = (self._name, self.network, self._flatten, self.capabilities)
            player: RoundPlayer
            if self.device is None:
                player = HostPlayer(*arguments, BatchedPolicyInference(self.network, dtype, backend, size))
            else:
                player = DevicePlayer(*arguments, size)
            self._players = {key: player}  # releases the buffers of the previous player
        return self._players[key]
