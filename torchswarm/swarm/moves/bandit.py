"""Chooses among operators in proportion to their recent rewards (probability matching)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend.hints import make_index_range, make_size_scalar


def draw_indices(weights: Tensor, uniform: Tensor) -> Tensor:
    """Converts `uniform` [N] to indices [N], whose probabilities are proportional to `weights`."""
    indices = make_index_range(len(weights), weights)
    cumulative_weights = weights.where(indices <= indices[:, None], 0.0).sum(1)
    drawn = (cumulative_weights <= uniform[:, None] * weights.sum()).sum(1, dtype=torch.int32)
    return drawn.minimum(make_size_scalar(len(weights), weights) - 1)


class Bandit(NamedTuple):
    """The exponentially decayed sums [operators] of the rewards and of the uses."""

    rewards: Tensor
    counts: Tensor

    @classmethod
    def create(cls, operator_count: int, template: Tensor) -> Bandit:
        return cls(template.new_zeros(operator_count), template.new_zeros(operator_count))

    def draw_operators(self, priors: Sequence[float], prior_fraction: float, uniform: Tensor) -> Tensor:
        """Returns an operator for each of `uniform` [N]. `prior_fraction` of the draws ignore the rewards."""
        prior_weights = torch.stack([uniform.new_full((), prior / sum(priors)) for prior in priors])
        weights = prior_weights * self.rewards / (self.counts + 1)
        total = weights.sum()
        learned_weights = (weights / total).where(total > 0, prior_weights)
        return draw_indices(prior_fraction * prior_weights + (1 - prior_fraction) * learned_weights, uniform)

    def update(self, operators: Tensor, rewards: Tensor, decay: Tensor) -> Bandit:
        """Credits `rewards` [N] to `operators` [N], among which a value that is no index is ignored."""
        is_used = operators == make_index_range(len(self.counts), rewards)[:, None]
        return Bandit(
            decay * self.rewards + rewards.where(is_used, 0.0).sum(1),
            decay * self.counts + is_used.type_as(rewards).sum(1),
        )
