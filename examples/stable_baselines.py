"""Trains a controller with Stable-Baselines3's PPO, and uses it in `minimize`. Needs `stable-baselines3`."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv

import torchswarm as ts

DIMENSION = 20
BOUNDS = [(-100, 100)] * DIMENSION


class VecEnvAdapter(VecEnv):
    """Adapts Gymnasium's vector interface, which `SwarmEnv` implements, to that of Stable-Baselines3."""

    def __init__(self, env: ts.SwarmEnv) -> None:
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> np.ndarray:
        observations, _ = self.env.reset()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self.pending_actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, terminated, _, _ = self.env.step(self.pending_actions)
        infos: list[dict[str, Any]] = [{} for _ in terminated]
        return observations, rewards, terminated, infos

    def get_attr(self, attr_name: str, indices: object = None) -> list[Any]:
        return [getattr(self.env, attr_name)] * self.num_envs

    # Abstract methods of VecEnv that this example does not need.
    close = set_attr = env_method = env_is_wrapped = None


training_problems = [(ts.functions.sphere.shifted(DIMENSION, seed), BOUNDS) for seed in range(8)]
env = ts.SwarmEnv(training_problems, num_envs=64, autoreset_mode="SameStep", seed=0)
model = PPO(
    "MlpPolicy", VecEnvAdapter(env), n_steps=40, batch_size=512, gamma=1.0, learning_rate=2e-3, seed=0
)
model.learn(50_000)


def select_actions(observations: np.ndarray) -> np.ndarray:
    actions, _ = model.predict(observations, deterministic=True)
    return actions


# Compare the trained controller with random topology switching, on an unseen problem.
controller = env.controller(select_actions)
test_objective = ts.functions.sphere.shifted(DIMENSION, seed=99)
options: dict[str, Any] = {"runs": 200, "particles": 20, "iterations": 200}
result = ts.minimize(test_objective, BOUNDS, topology=controller, **options)
baseline = ts.minimize(test_objective, BOUNDS, topology="random", **options)
trained_cost = torch.as_tensor(result.fun).median()
baseline_cost = torch.as_tensor(baseline.fun).median()
print(f"Median cost: {trained_cost:.3g} trained, {baseline_cost:.3g} with random switching")
assert trained_cost < baseline_cost
