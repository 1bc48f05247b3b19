"""Replays a simulator's episodes in the equivalent Gymnasium environment."""

from __future__ import annotations

import contextlib
from typing import Any

import gymnasium
import torch
from torch import Tensor

from torchswarm.policies.environments.conversion import convert_reward, to_gymnasium_action
from torchswarm.policies.environments.factory import Environment
from torchswarm.policies.networks import Policy
from torchswarm.policies.rollout import SimulatorRollout
from torchswarm.policies.simulator import Simulator


@torch.no_grad()
def replay_episodes(rollout: SimulatorRollout, policy: Policy, episode_ids: range) -> list[float]:
    """Returns each episode's return in the simulator's `gymnasium_id`, from the same initial state."""
    simulator = rollout.simulator
    if simulator.gymnasium_id is None:
        raise ValueError(f"simulator {simulator.name!r} has no gymnasium_id, which replay requires")
    environment = gymnasium.make(simulator.gymnasium_id, max_episode_steps=rollout.steps)
    with contextlib.closing(environment):
        initial_states = rollout.compute_initial_states(episode_ids)
        return [_replay_episode(environment, simulator, policy, state) for state in initial_states]


def _replay_episode(
    environment: Environment, simulator: Simulator, policy: Policy, initial_state: Tensor
) -> float:
    assert simulator.gymnasium_id is not None
    unwrapped: Any = environment.unwrapped
    action_space = environment.action_space
    action_offset = getattr(action_space, "start", 0)  # a simulator's discrete actions count from 0
    environment.reset(seed=0)
    policy.reset()
    unwrapped.state = initial_state.numpy().copy()
    observation = torch.stack(simulator.compute_observation(initial_state.unbind()))
    total_reward = 0.0
    while True:
        state = torch.tensor(unwrapped.state).unbind()
        action = policy(observation)
        gymnasium_action = to_gymnasium_action(action.numpy() + action_offset, action_space)
        observation, reward, terminated, truncated, _ = environment.step(gymnasium_action)
        if not simulator.gymnasium_reward:
            reward = simulator.compute_step(state, action.double().reshape(-1).unbind()).reward
        total_reward += convert_reward(reward, simulator.gymnasium_id)
        if terminated or truncated:
            return total_reward
