"""Reward shaping."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from torchswarm.training import rewards


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=20))
def test_standardized_ranks_match_scipy(values):
    expected = math.sqrt(12) * ((rankdata(values) - 0.5) / len(values) - 0.5)
    ranks = rewards.compute_standardized_ranks(torch.tensor(values))
    assert ranks.numpy() == pytest.approx(expected, abs=1e-6)


def test_potentials_depend_only_on_final_rank_and_its_predictors():
    constant = [1.0, 1.0, 1.0, 1.0]
    uncorrelated = [0.0, 70.0, -70.0, 1.0]
    reversed_order = [4.0, 3.0, 2.0, 1.0]
    final = [1.0, 2.0, 3.0, 1000.0]
    utilities = torch.tensor([constant, uncorrelated, reversed_order, final])
    potentials = rewards.compute_final_rank_potentials(utilities)

    final_ranks = math.sqrt(3) * torch.tensor([-0.75, -0.25, 0.25, 0.75])
    torch.testing.assert_close(potentials[:2], torch.zeros(2, 4))
    torch.testing.assert_close(potentials[2:], final_ranks.expand(2, 4))


def test_stopped_run_receives_later_rewards_in_its_last_step():
    potentials = torch.tensor([[0.0, 0.0], [1.0, 1.0], [3.0, 3.0], [7.0, 7.0]])
    active_mask = torch.tensor([[True, True], [True, False], [True, False]])
    step_rewards = rewards.compute_rewards(potentials, active_mask, anytime_weight=0.0)
    assert step_rewards.T.tolist() == [[1, 2, 4], [7, 0, 0]]
