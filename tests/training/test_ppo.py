"""PPO on its own, without swarms."""

import math

import torch

from torchswarm.controllers.network import to_layers
from torchswarm.policies.networks.layers import apply_layers
from torchswarm.training.ppo import PPO, PPOSettings, Trajectories, compute_advantages


def build_ppo(settings, observation_size):
    return PPO(settings, observation_size, context_size=0, action_count=3, seed=0, device=torch.device("cpu"))


def compute_policy(ppo, observations):
    return apply_layers(to_layers(ppo.actor), observations).softmax(-1)


def test_advantages_match_worked_example():
    rewards = torch.tensor([1.0, 0, 2])
    values = torch.tensor([0.5, 1, 1])
    assert compute_advantages(rewards, values, discount=0.5, gae_lambda=0.5).tolist() == [0.9375, -0.25, 1]


def test_initial_weights_are_orthogonal_and_initial_policy_is_uniform():
    ppo = build_ppo(PPOSettings(), observation_size=5)
    hidden_matrix = ppo.actor[2]
    torch.testing.assert_close(hidden_matrix @ hidden_matrix.T, 2 * torch.eye(32))
    assert (compute_policy(ppo, torch.ones(5)) - 1 / 3).abs().max() < 0.02


def test_policy_prefers_larger_delayed_reward():
    """Step 1 shows a cue of 0 or 1. The matching action earns 1 in step 2, and action 2 earns 0.4 at once."""
    episode_count = 256
    ppo = build_ppo(PPOSettings(updates=25), observation_size=3)
    generator = torch.Generator().manual_seed(0)
    zeros = torch.zeros(episode_count)

    def sample_actions(observations):
        return compute_policy(ppo, observations).multinomial(1, generator=generator)[:, 0]

    for _ in range(ppo.settings.updates):
        cues = torch.randint(2, (episode_count,), generator=generator)
        first_observations = torch.stack([cues * 2.0 - 1, zeros, zeros], 1)
        first_actions = sample_actions(first_observations)
        matches = (first_actions == cues).float()
        second_observations = torch.stack([zeros, zeros + 1, matches], 1)
        trajectories = Trajectories(
            observations=torch.stack([first_observations, second_observations]),
            critic_context=torch.empty(2, episode_count, 0),
            actions=torch.stack([first_actions, sample_actions(second_observations)]),
            rewards=torch.stack([0.4 * (first_actions == 2), matches]),
        )
        diagnostics = ppo.update_networks([trajectories])

    assert trajectories.rewards.sum(0).mean() > 0.97
    assert all(map(math.isfinite, diagnostics.values()))
    assert 0 <= diagnostics["clip_fraction"] < 0.2
