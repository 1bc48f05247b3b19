"""The episodes that controllers train on, as a Gymnasium vector environment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike
from torch import Tensor

from torchswarm.compiler.runtime.dispatch import resolve_device
from torchswarm.controllers.actions import ActionLike
from torchswarm.controllers.features import Features, parse_features
from torchswarm.controllers.inference import count_inputs
from torchswarm.controllers.learned import Learned
from torchswarm.swarm.settings import Settings
from torchswarm.swarm.state import State
from torchswarm.training.controller_spec import ControllerSpec, build_controller_spec
from torchswarm.training.episode import DrivenController, Episode, RewardFunction
from torchswarm.training.problems.user_curriculum import UserProblems, build_curriculum
from torchswarm.training.trainer import draw_training_seed
from torchswarm.validation import validate_choice, validate_integer

# Maps observations [runs, inputs] to action indices [runs].
PolicyFunction = Callable[[np.ndarray], ArrayLike]

_MAX_OBSERVATION = float(np.finfo(np.float32).max)
_SUPPORTED_AUTORESET_MODES = (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)


class SwarmEnv(VectorEnv):
    """A Gymnasium vector environment in which an agent controls swarms. A step lasts until the next decision.

    Each reset draws one problem for all the swarms, so their episodes end together. `info["best"]` holds each
    swarm's best objective value.

    Args:
        problems, actions, features, reward, every, device, options: As in `train_controller`.
        num_envs: The number of swarms.
        seed: The seed of the first reset, unless `reset` is given a seed.
        autoreset_mode: Gymnasium's "NextStep" or "SameStep".
    """

    def __init__(
        self,
        problems: UserProblems,
        num_envs: int = 32,
        *,
        actions: Sequence[ActionLike] | None = None,
        features: Features | None = None,
        reward: RewardFunction | None = None,
        every: int = ControllerSpec.every,
        seed: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        device: str | torch.device = "cpu",
        **options: Any,
    ) -> None:
        self.num_envs = validate_integer("num_envs", num_envs)
        self._controller_spec = build_controller_spec(actions, features, every)
        mode = validate_choice("autoreset_mode", AutoresetMode(autoreset_mode), _SUPPORTED_AUTORESET_MODES)
        self.metadata = {"autoreset_mode": mode, "render_modes": []}

        self._agent = _build_uniform_controller(DrivenController, self._controller_spec)
        self._reward = reward
        self._draw_problems = build_curriculum(problems, options, 1, num_envs)
        self._device = resolve_device(device)
        self._episode: Episode | None = None

        observation_shape = (self._agent.input_size,)
        self.single_observation_space = spaces.Box(
            -_MAX_OBSERVATION, _MAX_OBSERVATION, observation_shape, np.float32
        )
        self.single_action_space = spaces.Discrete(len(self._controller_spec.actions))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        super().reset(seed=seed)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Draws a problem and starts all the swarms on it. Returns the observations and the info."""
        if options:
            raise ValueError(
                f"the swarms can only be reset together, so options={options!r:.80} can't be used"
            )
        super().reset(seed=seed)
        (problem,) = self._draw_problems(self.np_random)
        swarm_seed = draw_training_seed(self.np_random)
        self._episode = Episode(problem, self._agent, swarm_seed, self._device, self._reward)
        return self._observe_episode(self._episode)

    def step(
        self, actions: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Returns the observations, the rewards, the terminations, the truncations and the info.

        The end of the budget is a terminal state, so no episode is ever truncated.
        """
        episode = self._episode
        if episode is None:
            raise ResetNeeded("call reset() before step()")
        if episode.done:  # with "NextStep", the step after a termination ignores its actions
            observations, info = self.reset()
            return observations, np.zeros(self.num_envs), self._make_mask(False), self._make_mask(False), info

        previous_scores = episode.best_scores
        action_indices = self._agent.validate_indices(
            torch.as_tensor(actions), episode.sampled_actions, "step's actions"
        )
        episode.step(action_indices)
        utilities = episode.compute_utilities(torch.stack([previous_scores, episode.best_scores]))
        rewards = (utilities[1] - utilities[0]).double().cpu().numpy()

        observations, info = self._observe_episode(episode)
        if episode.done and self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            final_observations = np.fromiter(observations, object, self.num_envs)
            final_entries = self._add_masks({"final_obs": final_observations, "final_info": info})
            observations, info = self.reset()
            info |= final_entries
        return observations, rewards, self._make_mask(episode.done), self._make_mask(False), info

    def controller(self, policy: PolicyFunction) -> Learned:
        """Returns a controller, for the option `topology`, whose actions come from `policy`.

        Args:
            policy: Maps this environment's observations [runs, inputs] to action indices [runs].
        """
        controller = _build_uniform_controller(ExternalPolicy, self._controller_spec)
        controller.policy = policy
        return controller

    def _observe_episode(self, episode: Episode) -> tuple[np.ndarray, dict[str, Any]]:
        _, best_costs = episode.best_scores
        sign = -1 if episode.problem.settings.maximize else 1
        info = self._add_masks({"best": (sign * best_costs).cpu().numpy()})
        return episode.observation.cpu().numpy(), info

    def _add_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        """Gymnasium pairs each key with a mask "_key" of the sub-environments that have a value."""
        return info | {f"_{key}": self._make_mask(True) for key in info}

    def _make_mask(self, value: bool) -> np.ndarray:
        return np.full(self.num_envs, value)


class ExternalPolicy(Learned):
    """A controller that computes the observations as `Learned` does, and takes its actions from `policy`."""

    policy: PolicyFunction

    def choose(self, state: State, settings: Settings, decision: int) -> Tensor:
        sampled_actions = self.sample_actions(state, settings)  # writes the observations to `state.memory`
        observations = state.memory[:, : self.input_size].float().cpu().numpy()
        actions = self.validate_indices(
            torch.as_tensor(self.policy(observations)), sampled_actions, "the policy"
        )
        self.record_actions(state, actions)
        return actions


def _build_uniform_controller[T: Learned](controller_class: type[T], spec: ControllerSpec) -> T:
    """Returns a controller with zero weights, whose only purpose is to compute observations."""
    action_count = len(spec.actions)
    input_count = count_inputs(list(parse_features(spec.features)), action_count)
    weights = [torch.zeros(action_count, input_count), torch.zeros(action_count)]
    return controller_class(weights=weights, **vars(spec))
