"""Small Gymnasium environments."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class SlideEnv(gymnasium.Env):
    """Move a point to 0. The observation is badly scaled, and the episode terminates beyond ±2."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 12}
    action_space = spaces.Box(-np.inf, np.inf, (1,))
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, offset=5000.0, log=None, render_mode=None):
        self.offset = offset
        self.log = [] if log is None else log
        self.render_mode = render_mode

    def get_observation(self):
        return np.array([self.offset + 100 * self.position, 1e-3 * self.np_random.normal()])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1)
        self.log.append(seed)
        return self.get_observation(), {}

    def step(self, action):
        self.position += 0.3 * float(action[0])
        self.log.append("step")
        return self.get_observation(), 1 - min(abs(self.position), 1), abs(self.position) > 2, False, {}

    def render(self):
        return np.full((8, 8, 3), int(100 * abs(self.position)), np.uint8)


class RecordingEnv(gymnasium.Env):
    """Appends each action to `actions`. An episode has two steps, each with the reward `get_reward()`."""

    observation_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, action_space=None, actions=None, get_reward=lambda: 1.0):
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.actions = [] if actions is None else actions
        self.get_reward = get_reward

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1), {}

    def step(self, action):
        self.step_count += 1
        self.actions.append(action)
        return np.zeros(1), self.get_reward(), self.step_count == 2, False, {}


class RecallEnv(gymnasium.Env):
    """Rewards the third action if it equals the cue, which appears only in the first observation."""

    action_space = spaces.Discrete(2, start=1)
    observation_space = spaces.Dict({"cue": spaces.Discrete(3), "clock": spaces.Box(0, 3, (1, 1))})

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(1, 3))
        self.clock = 0
        return {"cue": self.cue, "clock": np.zeros((1, 1), np.float32)}, {}

    def step(self, action):
        self.clock += 1
        observation = {"cue": 0, "clock": np.full((1, 1), self.clock, np.float32)}
        terminated = self.clock == 3
        return observation, float(terminated and action == self.cue), terminated, False, {}
