"""The default controller's actions and open-loop baselines, and its training or that of one for policies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchswarm.controllers.actions import Action, Timetable
from torchswarm.controllers.features import GENERAL_FEATURES
from torchswarm.swarm.moves import AxisSearch, Covariance, Differential, QuasiNewton
from torchswarm.swarm.settings import Coefficients
from torchswarm.training import policy_search
from torchswarm.training.controller_spec import ControllerSpec
from torchswarm.training.ppo import PPOSettings
from torchswarm.training.problems import general_curriculum, policy_curriculum
from torchswarm.training.problems.training_problem import HELD_OUT_SEEDS, TrainingProblem
from torchswarm.training.trainer import Trainer, TrainingConfig
from torchswarm.validation import validate_choice, validate_integer, validate_real

# A controller file stores the actions in this order, without their names. Each set of coefficients comes from
# a random search for the best one on a class of training problems. The first three coefficients are inertia,
# cognitive and social.
ACTIONS = {
    # Draws per particle follow a valley in any direction.
    "rotation_invariant": Action(
        "global", Coefficients(0.6, 0.5, 1.0, differential=0.65, particle_draws=1.0, recall=1.0)
    ),
    # Draws per coordinate preserve diversity in many dimensions.
    "high_inertia": Action("global", Coefficients(0.8, 0.55, 0.75, differential=0.38, recall=1.0)),
    "low_inertia": Action("global", Coefficients(0.13, 0.52, 1.89, share=0.94, recall=1.0)),
    # Moving few coordinates suits nearly separable problems.
    "few_coordinates": Action("global", Coefficients(0.3, 0.0, 1.0, differential=0.5, share=0.2, recall=1.0)),
    # Long steps and reseeding suit the plateaus of policy search.
    "reseed_local": Action(
        "local", Coefficients(0.07, 0.25, 1.5, differential=0.64, particle_draws=1.0, reseed=20.0)
    ),
    "reseed_global": Action(
        "global",
        Coefficients(0.73, 1.66, 1.86, differential=0.8, particle_draws=1.0, recall=1.0, reseed=17.0),
    ),
    "reseed_long_steps": Action(
        "global", Coefficients(0.5, 1.0, 1.8, differential=1.3, particle_draws=1.0, recall=1.0, reseed=25.0)
    ),
    "covariance": Action(move=Covariance()),
    "covariance_4": Action(move=Covariance(batches=4)),
    "covariance_16": Action(move=Covariance(batches=16)),
    "covariance_near_best": Action(move=Covariance(follow=0.03)),
    "newton": Action(move=QuasiNewton()),
    "newton_near_best": Action(move=QuasiNewton(hop=0.05)),
    "axes": Action(move=AxisSearch()),
    "differential": Action(move=Differential()),
}

# The numbers were chosen empirically.
CONTROLLER_SPEC = ControllerSpec(
    actions=tuple(ACTIONS.values()),
    every=2,
    decisions=40,
    features=GENERAL_FEATURES,
    temperature=0.5,
)


def build_timetable(*action_names: str) -> Timetable:
    """Returns a timetable of some of `ACTIONS`, with the decision interval of the default controller."""
    actions = [ACTIONS[name] for name in action_names]
    return Timetable(actions, CONTROLLER_SPEC.every, CONTROLLER_SPEC.decisions)


# Selected by `python -m experiments.tune_baselines`.
BASELINES = {
    "constant": build_timetable("covariance"),
    "timetable": build_timetable("newton_near_best", "covariance", "axes", "newton_near_best"),
}


class _Preset(NamedTuple):
    controller_spec: ControllerSpec
    draw_problems: Callable[..., Sequence[TrainingProblem]]
    draw_validation_problems: Callable[..., Sequence[TrainingProblem]]


# By the value of `GeneralTraining.problems`.
_PRESETS = {
    "functions": _Preset(
        CONTROLLER_SPEC, general_curriculum.draw_problems, general_curriculum.draw_function_problems
    ),
    "policies": _Preset(
        policy_search.CONTROLLER_SPEC, policy_curriculum.draw_problems, policy_curriculum.draw_problems
    ),
}


@dataclass
class GeneralTraining(PPOSettings):
    """The Hydra keys `controller.*`. The defaults were chosen empirically.

    The controller observes scale-free ratios and their running means (spread, gain, ties, feasibility and
    each move's progress), each action's results and usage, and the problem's size and traits. The reward is
    the decrease in log error relative to other swarms on the same problem, plus a term for an early lead.
    Only the reward uses the optimum, and only the critic sees the accumulated reward.

    One problem in six is `pendulum_swingup` or `CartPole-v1`. The rest are synthetic, with 1 to 1,000
    dimensions and 50 to a million evaluations. They include curve fits, infinite bounds, constraints,
    discrete variables and noise.

    After a change to a move, `controller.start=FILE.pt controller.updates=500` fine-tunes a saved controller.
    """

    problems: str = "functions"  # or "policies", for a controller of policy search
    start: str | None = None  # the file of a controller whose weights initialize the actor
    updates: int = 1600
    minibatches: int = 4
    hidden: int = 64
    learning_rate: float = 2e-3
    gae_lambda: float = 0.9
    entropy: float = 0.02
    lessons: int = 24  # the number of problems per update
    swarms: int = 12  # the number of runs per problem
    haste: float = 0.25  # `TrainingConfig.anytime_weight`

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("problems", self.problems, _PRESETS)
        validate_real("haste", self.haste, 0)
        validate_integer("lessons", self.lessons)
        validate_integer("swarms", self.swarms, minimum=2)


def build_trainer(training: GeneralTraining, seed: int, device: torch.device) -> Trainer:
    """Returns the trainer of the controller for `training.problems`. The caller loads `start`."""
    preset = _PRESETS[training.problems]
    counts = {"problem_count": training.lessons, "run_count": training.swarms}
    config = TrainingConfig(
        curriculum=functools.partial(preset.draw_problems, **counts),
        controller_spec=preset.controller_spec,
        ppo_settings=training,
        validation_curriculum=functools.partial(
            preset.draw_validation_problems, **counts, seeds=HELD_OUT_SEEDS
        ),
        anytime_weight=training.haste,
    )
    return Trainer(config, seed, device)
