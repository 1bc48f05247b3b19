"""The training of the topology paper's agents, which choose among three topologies on one function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from torchswarm.controllers.learned import MIN_TEMPERATURE
from torchswarm.objectives.formula import Formula
from torchswarm.problem.problem import build_problem
from torchswarm.swarm.settings import Settings
from torchswarm.training.controller_spec import ControllerSpec
from torchswarm.training.episode import RewardFunction
from torchswarm.training.ppo import PPOSettings
from torchswarm.training.problems.training_problem import TrainingProblem
from torchswarm.training.trainer import FinalRankTrainer, TrainingConfig
from torchswarm.validation import validate_integer, validate_real

_ERROR_FLOOR = 1e-30  # the study compares errors however small they are
_MIN_RUNS = 2  # per problem, because a run is ranked among the others


@dataclass
class PaperTraining(PPOSettings):
    """The Hydra keys `ppo.*`. The defaults were chosen empirically.

    One choice of topology changes a run's final value far less than the run's random numbers do. So the
    advantages use Monte Carlo returns, which the critic cannot bias toward quick gains, and exploration
    repeats a choice for `hold` decisions. Only the first of those enters the loss, as the others correlate
    with the critic's error and would bias the gradient. On Rastrigin, for example, a critic favors the global
    topology, which improves fastest but ends worse.

    The reward is the rank of a run's final value among the update's runs, because the study compares medians.
    Runs in a zoomed box are ranked separately. The logged `return` is the mean −log₁₀ of the final error in
    the full box. The agents observe the population features of the default controller.

    `actions`, `features` and `reward` take names and `_target_`s. The method `random` also uses `every` and
    `actions`.
    """

    updates: int = 16
    minibatches: int = 4
    gae_lambda: float = 1.0
    entropy: float = 0.003
    swarms: int = 256  # the number of runs per update
    # Each factor scales a copy of the box about the optimum. On the full box alone the swarms soon stall, so
    # the agent would never observe the steady convergence that other functions allow.
    zooms: list[float] = field(default_factory=lambda: [1.0, 0.02])
    zoomed_share: float = 0.125  # the fraction of `swarms` for each factor after the first
    zoomed_weight: float = 0.5  # multiplies the rewards of those runs
    hold: int = 5  # `TrainingConfig.decisions_per_draw`
    temperature: float = 0.6  # of the trained controller; some randomness helps on unseen functions
    every: int = ControllerSpec.every
    # These three are as in `train_controller`. They may hold Hydra's `_target_` entries, so they are untyped.
    actions: Any = None
    features: Any = None
    reward: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.zooms or not all(validate_real("zooms", zoom, 0) > 0 for zoom in self.zooms):
            raise ValueError(f"zooms={self.zooms} must hold one or more factors above 0")
        validate_real("zoomed_share", self.zoomed_share, 0, 1 / len(self.zooms))
        validate_real("zoomed_weight", self.zoomed_weight, 0)
        validate_real("temperature", self.temperature, MIN_TEMPERATURE)
        validate_integer("swarms", self.swarms, minimum=_MIN_RUNS * len(self.zooms))
        validate_integer("every", self.every)
        validate_integer("hold", self.hold)


def build_problems(
    function: Formula, dim: int, settings: Settings, training: PaperTraining
) -> list[TrainingProblem]:
    """Returns a problem for each of `training.zooms`. `function` is built in, so its minimum is 0."""
    assert function.box is not None
    low_offset, high_offset = (bound - function.argmin for bound in function.box)

    def build_zoomed_problem(zoom: float, run_count: int, reward_weight: float) -> TrainingProblem:
        interval = [function.argmin + zoom * low_offset, function.argmin + zoom * high_offset]
        return TrainingProblem(
            build_problem(function, np.tile(interval, (dim, 1))),
            replace(settings, runs=run_count, record_curve=False, record_leaders=False),
            error_floor=_ERROR_FLOOR,
            reward_weight=reward_weight,
        )

    first_zoom, *other_zooms = training.zooms
    zoomed_run_count = max(_MIN_RUNS, round(training.zoomed_share * training.swarms))
    first_run_count = max(_MIN_RUNS, training.swarms - zoomed_run_count * len(other_zooms))
    return [
        build_zoomed_problem(first_zoom, first_run_count, 1.0),
        *(build_zoomed_problem(zoom, zoomed_run_count, training.zoomed_weight) for zoom in other_zooms),
    ]


def build_trainer(
    problems: Sequence[TrainingProblem],
    controller_spec: ControllerSpec,
    training: PaperTraining,
    seed: int,
    device: torch.device,
    reward: RewardFunction | None = None,
) -> FinalRankTrainer:
    """Returns a trainer that uses all of `problems` in every update, and validates on the first."""
    config = TrainingConfig(
        curriculum=lambda rng: problems,
        controller_spec=controller_spec,
        ppo_settings=training,
        validation_curriculum=lambda rng: problems[:1],
        reward=reward,
        decisions_per_draw=training.hold,
    )
    return FinalRankTrainer(config, seed, device)
