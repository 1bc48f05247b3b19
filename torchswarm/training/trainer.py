"""The training loop: runs batches of swarms under the current actor, and updates it with PPO."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchswarm.controllers.actions import RandomChoice
from torchswarm.controllers.features import parse_features
from torchswarm.controllers.inference import count_inputs, get_section_sizes
from torchswarm.controllers.learned import Learned
from torchswarm.swarm.controller import Controller
from torchswarm.training import rewards
from torchswarm.training.controller_spec import ControllerSpec
from torchswarm.training.episode import DrivenController, Episode, RewardFunction
from torchswarm.training.ppo import PPO, PPOSettings, Trajectories
from torchswarm.training.problems.training_problem import Curriculum, TrainingProblem

_VALIDATION_COUNT = 6  # the number of evenly spaced updates after which the controller is validated
_NORMAL_QUANTILE = 1.96  # of a two-sided 95% confidence interval
_MIN_TRAINING_SEED = 2**63  # training uses the top half of the seed range, which tests and benchmarks do not


@dataclass(frozen=True)
class TrainingConfig:
    """Everything that defines a training, other than its seed and device.

    Attributes:
        curriculum: Draws the problems of one update.
        controller_spec: The controller to train.
        ppo_settings: The hyperparameters, and the number of updates.
        validation_curriculum: Draws the problems of the validation. By default `curriculum`.
        reward: Replaces the default reward, which is the decrease of the logarithm of the error.
        anytime_weight: The weight of a run's mean lead over the episode, relative to its final lead.
        decisions_per_draw: The number of consecutive decisions that share a random number. PPO learns from
            the first of them.
    """

    curriculum: Curriculum
    controller_spec: ControllerSpec
    ppo_settings: PPOSettings
    validation_curriculum: Curriculum | None = None
    reward: RewardFunction | None = None
    anytime_weight: float = 0.0
    decisions_per_draw: int = 1


class Trainer:
    """Trains a controller to maximize each run's lead over the other runs on the same problem.

    Attributes:
        log: A row of diagnostics for each update.
        step_count: The number of decisions that this object has collected, for measuring throughput.
    """

    def __init__(self, config: TrainingConfig, seed: int, device: torch.device) -> None:
        self.config = config
        self.seed = seed
        self.device = device
        self.curriculum = config.curriculum
        self.validation_curriculum = config.validation_curriculum or config.curriculum

        feature_names = list(parse_features(config.controller_spec.features))
        action_count = len(config.controller_spec.actions)
        self._ratio_count = get_section_sizes(feature_names, action_count).ratios
        self.ppo = PPO(
            config.ppo_settings,
            observation_size=count_inputs(feature_names, action_count),
            context_size=self._ratio_count + 1,  # see `_build_critic_context`
            action_count=action_count,
            seed=seed,
            device=device,
        )
        self.log: list[dict[str, float]] = []
        self.step_count = 0
        self._random_log_errors: Tensor | None = None  # of `RandomChoice` on the validation problems
        self._particle_count: int | None = None  # of the last problem

    @property
    def done(self) -> bool:
        return self.ppo.update_count >= self.ppo.settings.updates

    def run_update(self) -> dict[str, float]:
        """Runs swarms on newly drawn problems and makes one PPO update. Returns the new row of `log`."""
        rng = np.random.default_rng([self.seed, self.ppo.update_count])
        exploration_spec = replace(self.config.controller_spec, temperature=1.0)
        agent = DrivenController(weights=self.ppo.actor, **vars(exploration_spec))
        agent.decisions_per_draw = self.config.decisions_per_draw

        batches = []
        problem_utilities = []
        for problem in self.curriculum(rng):
            trajectories, utilities = self._collect_trajectories(agent, problem, draw_training_seed(rng))
            batches.append(trajectories)
            problem_utilities.append(utilities)
            self._particle_count = problem.settings.particles
        self.step_count += sum(batch.actions.numel() for batch in batches)

        diagnostics = self.ppo.update_networks(batches)
        row = {
            "update": self.ppo.update_count,
            "return": self._compute_mean_return(problem_utilities),
            **diagnostics,
        }
        if self._is_validation_due():
            row |= self._measure_validation_gain()
        self.log.append(row)
        return row

    def build_controller(self) -> Learned:
        """Returns a controller with a copy of the actor's current weights."""
        weights = [weight.to("cpu", copy=True) for weight in self.ppo.actor]
        controller = Learned(weights=weights, **vars(self.config.controller_spec))
        controller.particle_count = self._particle_count
        controller.log = self.log
        return controller

    @torch.no_grad()
    def load_actor(self, controller: Learned) -> None:
        """Copies the weights of `controller`, which the option `start` names. A controller has no critic."""
        expected = self.build_controller().to_dict()
        actual = controller.to_dict()
        if actual["actions"] != expected["actions"] or actual["features"] != expected["features"]:
            raise ValueError("start must name a controller with the same actions and features")
        hidden_size = len(controller.weights[0])
        if hidden_size != self.ppo.settings.hidden:
            raise ValueError(f"start names a network that needs hidden={hidden_size}")
        for weight, trained_weight in zip(self.ppo.actor, controller.weights, strict=True):
            weight.copy_(trained_weight)

    def state_dict(self) -> dict[str, Any]:
        """Returns the content of a checkpoint. Its keys are part of the file format."""
        return {"ppo": self.ppo.state_dict(), "log": self.log, "particles": self._particle_count}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.ppo.load_state_dict(stored["ppo"])
        self.log = list(stored["log"])
        self._particle_count = stored.get("particles")  # older checkpoints lack the key

    def _collect_trajectories(
        self, agent: DrivenController, problem: TrainingProblem, seed: int
    ) -> tuple[Trajectories, Tensor]:
        """Runs an episode for each run of `problem`. Also returns the utilities [T + 1, R]."""
        episode = Episode(problem, agent, seed, self.device, self.config.reward)
        steps = []
        score_history = [episode.best_scores]
        while not episode.done:
            steps.append((episode.observation, episode.sampled_actions, episode.active_mask))
            episode.step(episode.sampled_actions)
            score_history.append(episode.best_scores)
        observations, actions, active_mask = (torch.stack(column) for column in zip(*steps, strict=True))

        utilities = episode.compute_utilities(torch.stack(score_history)).float()
        potentials = problem.reward_weight * self._compute_potentials(utilities)
        trajectories = Trajectories(
            observations=observations,
            critic_context=self._build_critic_context(observations, potentials),
            actions=actions,
            rewards=rewards.compute_rewards(potentials, active_mask, self.config.anytime_weight),
            active_mask=active_mask,
            sampled_mask=episode.get_sampled_mask(len(steps)),
        )
        return trajectories, utilities

    def _build_critic_context(self, observations: Tensor, potentials: Tensor) -> Tensor:
        """Returns each run's ratio features relative to the mean of the runs, and its potential."""
        ratios = observations[..., : self._ratio_count]
        return torch.cat([ratios - ratios.mean(1, keepdim=True), potentials[:-1, :, None]], -1)

    def _compute_potentials(self, utilities: Tensor) -> Tensor:
        return rewards.compute_relative_potentials(utilities, is_log_error=self.config.reward is None)

    def _compute_mean_return(self, problem_utilities: Sequence[Tensor]) -> float:
        """Returns the value of the log's key "return", from each problem's utilities [T + 1, R]."""
        returns = [(utilities[-1] - utilities[0]).mean() for utilities in problem_utilities]
        return float(torch.stack(returns).mean())

    def _is_validation_due(self) -> bool:
        """Whether the last update completed one of `_VALIDATION_COUNT` equal parts of the training."""
        total = self.ppo.settings.updates
        completed_parts = self.ppo.update_count * _VALIDATION_COUNT // total
        previous_parts = (self.ppo.update_count - 1) * _VALIDATION_COUNT // total
        return completed_parts > previous_parts

    def _measure_validation_gain(self) -> dict[str, float]:
        """Returns the mean gain over random actions in decades of error, with its 95% confidence interval."""
        if self._random_log_errors is None:
            spec = self.config.controller_spec
            random_controller = RandomChoice(spec.actions, spec.every, spec.decisions)
            self._random_log_errors = self._measure_validation_errors(random_controller)
        gains = self._random_log_errors - self._measure_validation_errors(self.build_controller())
        mean = float(gains.mean())
        margin = _NORMAL_QUANTILE * float(gains.std()) / math.sqrt(len(gains))
        return {"gain": mean, "gain_low": mean - margin, "gain_high": mean + margin}

    def _measure_validation_errors(self, controller: Controller) -> Tensor:
        """Returns the final log error of every validation run. Each call has the same problems and seeds."""
        rng = np.random.default_rng([self.seed, 0, 1])  # distinct from each update's [seed, update]
        log_errors = []
        for problem in self.validation_curriculum(rng):
            best_score = problem.run_search(controller, draw_training_seed(rng), self.device)
            log_errors.append(problem.compute_log_error(best_score))
        return torch.cat(log_errors)


class FinalRankTrainer(Trainer):
    """Maximizes the rank of a run's final value within its batch, for studies that compare medians."""

    def __init__(self, config: TrainingConfig, seed: int, device: torch.device) -> None:
        super().__init__(config, seed, device)
        # The potentials already predict the final rank, so the critic's output matrix starts at 0.
        torch.nn.init.zeros_(self.ppo.critic[-2])

    def _compute_potentials(self, utilities: Tensor) -> Tensor:
        return rewards.compute_final_rank_potentials(utilities)

    def _compute_mean_return(self, problem_utilities: Sequence[Tensor]) -> float:
        """Returns the mean final utility on the first problem.

        The initial utilities and the other problems vary by more than any policy changes that mean, so they
        are omitted.
        """
        return float(problem_utilities[0][-1].mean())


def draw_training_seed(rng: np.random.Generator) -> int:
    return _MIN_TRAINING_SEED + int(rng.integers(2**63))
