"""The random numbers and the results of episodes, for simulators and Gymnasium environments alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend import random
from torchswarm.compiler.frontend.hints import make_index_range

# Training uses the episode IDs below this one, and `PolicyTask.score` uses the others.
FIRST_TEST_EPISODE = 2**30

# `compute_threefry`, which can be traced, or `compute_threefry_on_host`, which is faster outside a trace.
Threefry = Callable[[random.WordPair, Tensor, int], random.WordPair]


class EpisodeResults(NamedTuple):
    """The results of n policies."""

    returns: Tensor  # [n, episodes]
    sums: Tensor  # [n, 3, observations]: Σ1, Σx and Σx² of the network's inputs x, over all episodes

    @classmethod
    def from_episode_sums(cls, returns: Tensor, episode_sums: Tensor) -> EpisodeResults:
        """`episode_sums` [n, episodes, 1 + 2 × observations] holds each episode's step count, Σx and Σx²."""
        totals = episode_sums.cumsum(1)[:, -1]  # unlike `sum`, adds in the same order for every batch size
        return cls(returns, to_power_sums(totals))

    def compute_summary(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each policy's mean return [n] and step count [n], and the total of `sums` over policies."""
        return self.returns.mean(1), self.sums[:, 0, 0].long(), self.sums.sum(0)


def to_power_sums(episode_sums: Tensor) -> Tensor:
    """Rearranges a step count, Σx and Σx² from [..., 1 + 2 × observations] to [..., 3, observations]."""
    power_sums = episode_sums[..., 1:].unflatten(-1, (2, -1))
    step_counts = episode_sums[..., :1, None].expand_as(power_sums[..., :1, :])
    return torch.cat([step_counts, power_sums], -2)


def draw_episode_words(
    seed_key: Tensor, episode_ids: Tensor, word_count: int, threefry: Threefry = random.compute_threefry
) -> tuple[Tensor, Tensor]:
    """Returns each episode's random 32-bit words [..., word_count] and its Threefry key [..., 2].

    Both depend only on `seed_key` [2] and on the episode's entry in `episode_ids` [...].
    """
    key = threefry((seed_key[0], seed_key[1]), episode_ids[..., None], random.RandomStream.EPISODES)
    words, _ = threefry(key, make_index_range(word_count, seed_key), 0)
    return words, torch.cat(key, -1)


def draw_initial_conditions(
    seed_key: Tensor, episode_ids: Tensor, start_bounds: Tensor, threefry: Threefry = random.compute_threefry
) -> tuple[Tensor, Tensor]:
    """Returns the episodes' initial states [..., state_size] within `start_bounds`, and their noise keys."""
    low, high = start_bounds.unbind()
    words, noise_keys = draw_episode_words(seed_key, episode_ids, len(low), threefry)
    return low + random.to_uniform(words, low) * (high - low), noise_keys
