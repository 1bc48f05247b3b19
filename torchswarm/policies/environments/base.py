"""The parts of a rollout that ordinary and vector Gymnasium environments share."""

from __future__ import annotations

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from torchswarm.compiler.frontend.random import compute_threefry_on_host, make_seed_key
from torchswarm.policies.environments.conversion import convert_action_space
from torchswarm.policies.episodes import EpisodeResults, draw_episode_words
from torchswarm.policies.networks import Network, NetworkFactory
from torchswarm.policies.networks.policy import ObservationFlattener


class EnvironmentRollout:
    """The counterpart of `SimulatorRollout` for any environment whose observations can be flattened."""

    noisy = True
    steps: int
    seed: int
    network: Network
    flatten_observation: ObservationFlattener | None = None

    def close(self) -> None:
        """Closes every environment. The next episode creates new ones."""
        raise NotImplementedError

    def is_suitable_for_gpu(self, dtype: torch.dtype) -> bool:
        return False

    def compute_reset_seeds(self, episode_ids: Tensor) -> Tensor:
        """Returns the unsigned 32-bit seed that `Env.reset` receives for each of `episode_ids`."""
        seed_key = make_seed_key(self.seed)
        words, _ = draw_episode_words(seed_key, episode_ids.flatten().cpu(), 1, compute_threefry_on_host)
        seeds = words.long() & 0xFFFFFFFF
        return seeds.view(episode_ids.shape)

    def compute_returns(self, weights: Tensor, episode_ids: range) -> Tensor:
        """Returns the total rewards [..., episodes] of the policies [..., dim] on `episode_ids`."""
        policies = weights.reshape(-1, self.network.dim)
        shared_ids = torch.tensor(episode_ids, dtype=torch.int32, device="cpu").expand(len(policies), -1)
        returns = self._run_shared_episodes(policies, shared_ids)
        return returns.view(*weights.shape[:-1], len(episode_ids))

    def run_episodes(self, weights: Tensor, episode_ids: Tensor, step_limit: int) -> EpisodeResults:
        """Runs each policy in `weights` [n, dim] on its own row of `episode_ids` [n, episodes]."""
        raise NotImplementedError

    def _run_shared_episodes(self, weights: Tensor, episode_ids: Tensor) -> Tensor:
        """Returns the total rewards [n, episodes] of whole episodes. The rows of `episode_ids` are equal."""
        return self.run_episodes(weights, episode_ids, self.steps).returns


def build_network(
    name: str,
    create_network: NetworkFactory,
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
) -> Network:
    """Returns the network for the spaces of the environment `name`, whose observations are flattened."""
    if not observation_space.is_np_flattenable:
        raise ValueError(f"{name} has the observation space {observation_space}, which can't be flattened")
    actions = convert_action_space(action_space, name)
    return create_network((1.0,) * spaces.flatdim(observation_space), actions)


def resolve_steps(name: str, steps: int | None, time_limit: int | None, can_extend: bool) -> int:
    """Returns the length of an episode. `can_extend` is whether `steps` may exceed the `time_limit`."""
    steps = steps or time_limit
    if steps is None:
        raise ValueError(f"{name} has no time limit, so its task needs steps=")
    if time_limit and steps > time_limit and not can_extend:
        raise ValueError(f"{name} truncates episodes after {time_limit} steps, fewer than steps={steps}")
    return steps


def count_result_columns(network: Network) -> int:
    """An episode's row of results holds its return, its step count, each observation's Σx, and each Σx²."""
    return 2 + 2 * network.sizes[0]


def to_episode_results(rows: Tensor, weights: Tensor) -> EpisodeResults:
    """Converts rows of results [n, episodes, columns] to the device of `weights`, and to returns and sums."""
    rows = rows.to(weights.device)
    return EpisodeResults.from_episode_sums(rows[..., 0].to(weights), rows[..., 1:])
