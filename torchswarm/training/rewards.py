"""Reward shaping: from the utilities [T + 1, R] of R runs on one problem, to potentials, to PPO's rewards."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_LOG_ERROR_STD_OFFSET = 0.02  # in decades; limits the scaling if all runs end alike. Chosen empirically
_MIN_STD = 1e-30  # prevents division by zero
_MIN_RANK_VARIANCE = 1e-12  # prevents division by zero


def compute_relative_potentials(utilities: Tensor, is_log_error: bool) -> Tensor:
    """Returns each run's lead over the mean of the runs, scaled and then compressed by asinh.

    Problems differ far more than actions do, so the utilities are normalized within one problem. A user's
    rewards have an unknown unit, and are divided by the standard deviation of the final utilities. Log errors
    have a common unit, and are divided by only its square root.
    """
    leads = utilities - utilities.mean(1, keepdim=True)
    final_std = leads[-1].std(correction=0)
    if is_log_error:
        scale = (final_std + _LOG_ERROR_STD_OFFSET).sqrt()
    else:
        scale = final_std.clamp(min=_MIN_STD)
    return (leads / scale).asinh()


def compute_final_rank_potentials(utilities: Tensor) -> Tensor:
    """Returns the least-squares prediction of each run's final rank from its rank at each step.

    An early rank that does not predict the final one has potential 0, and adds no noise to the returns.
    """
    ranks = compute_standardized_ranks(utilities)
    covariances = (ranks * ranks[-1]).mean(1, keepdim=True)
    variances = ranks.square().mean(1, keepdim=True)
    return ranks * covariances / variances.clamp(min=_MIN_RANK_VARIANCE)


def compute_standardized_ranks(values: Tensor) -> Tensor:
    """Returns ranks along the last axis, with mean 0 and variance near 1. Ties get their mean rank."""
    sorted_values = values.sort().values
    lower_count = torch.searchsorted(sorted_values, values)
    higher_count = values.shape[-1] - torch.searchsorted(sorted_values, values, right=True)
    return math.sqrt(3) * (lower_count - higher_count) / values.shape[-1]


def compute_rewards(potentials: Tensor, active_mask: Tensor, anytime_weight: float) -> Tensor:
    """Returns rewards [T, R] that sum to the potential's increase plus `anytime_weight` times its mean.

    `active_mask` [T, R] is False once a run has reached its target. Such a run receives all of its later
    rewards in its last active step.
    """
    step_count = len(active_mask)
    rewards = potentials.diff(dim=0) + anytime_weight * potentials[1:] / step_count
    is_active_next = torch.cat([active_mask[1:], torch.zeros_like(active_mask[:1])])
    is_last_step = active_mask & ~is_active_next
    later_rewards = (rewards * ~active_mask).sum(0)
    return rewards * active_mask + is_last_step * later_rewards
