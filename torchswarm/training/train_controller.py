"""Trains a controller on a user's own problems."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchswarm.compiler.runtime.dispatch import resolve_device
from torchswarm.controllers.actions import ActionLike
from torchswarm.controllers.features import Features
from torchswarm.controllers.learned import Learned
from torchswarm.training.controller_spec import ControllerSpec, build_controller_spec
from torchswarm.training.episode import RewardFunction
from torchswarm.training.ppo import PPOSettings
from torchswarm.training.problems.user_curriculum import UserProblems, build_curriculum
from torchswarm.training.trainer import Trainer, TrainingConfig
from torchswarm.validation import validate_integer, validate_seed

# The constants below were chosen empirically.
_TEMPERATURE = 0.5  # of the trained controller
_DECISIONS_PER_DRAW = 3  # see `TrainingConfig`
_MINIBATCHES = 4  # the default of `ppo["minibatches"]`
_GAE_LAMBDA = 1.0  # the default of `ppo["gae_lambda"]`, which gives Monte Carlo returns


def train_controller(
    problems: UserProblems,
    *,
    actions: Sequence[ActionLike] | None = None,
    features: Features | None = None,
    reward: RewardFunction | None = None,
    seed: int = 0,
    every: int = ControllerSpec.every,
    updates: int = 30,
    problems_per_update: int = 4,
    swarms: int = 32,
    ppo: Mapping[str, float] | None = None,
    device: str | torch.device = "cpu",
    progress: bool = False,
    **options: Any,
) -> Learned:
    """Trains a controller with PPO.

    Four pilot runs of the default optimizer estimate each optimum, so costs may have any sign. A stated
    `optimum` that they beat is rejected. The features default to those of the topology paper's agents, and
    `median_gain` and `budget_used` are added if `features` has nothing of their kind. A custom `reward` gets
    costs, which are negated when maximizing.

    Six rows of the controller's `log` hold the `gain` over random switching on held-out runs, in decades of
    error, with a 95% interval. A controller with a custom move can't be saved.

    Args:
        problems: A list of problems, or a function that draws one from a NumPy generator. A problem is
            (f, bounds), (f, bounds, optimum), a `PolicyTask`, or a dict with "f", "bounds", "optimum" and
            options of `minimize`.
        actions: `Action`s, topologies, topology names, or moves. By default global, local and dynamic.
        features: Names of built-in features, and functions from a swarm's state to a value for each run.
        reward: A function of each run's best cost before and after an action. By default the decrease of
            the logarithm of the error.
        seed: The seed of the network and of the runs.
        every: The number of iterations between decisions.
        updates: The number of PPO updates.
        problems_per_update: The number of problems that each update draws.
        swarms: The number of runs on each of those problems.
        ppo: Other fields of `PPOSettings`.
        device: The device of the swarms and of the network.
        progress: Whether to show a progress bar.
        **options: Options of `minimize`, for all problems. The defaults are 20 particles and 200 iterations.

    Returns:
        The controller, to save or to pass as `topology`. Its `log` has a row for each update.
    """
    from tqdm.auto import trange  # imported here, so that the core works without tqdm

    problem_count = validate_integer("problems_per_update", problems_per_update)
    run_count = validate_integer("swarms", swarms, minimum=2)
    ppo_fields: dict[str, Any] = {"updates": updates, "minibatches": _MINIBATCHES, "gae_lambda": _GAE_LAMBDA}
    ppo_fields.update(ppo or {})
    config = TrainingConfig(
        curriculum=build_curriculum(problems, options, problem_count, run_count),
        controller_spec=build_controller_spec(actions, features, every, _TEMPERATURE),
        ppo_settings=PPOSettings(**ppo_fields),
        reward=reward,
        decisions_per_draw=_DECISIONS_PER_DRAW,
    )
    trainer = Trainer(config, validate_seed(seed), resolve_device(device))
    for _ in trange(config.ppo_settings.updates, disable=not progress, unit="update"):
        trainer.run_update()
    return trainer.build_controller()
