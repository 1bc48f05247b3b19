"""Builds the PPO trainers that an experiment's config describes."""

from dataclasses import replace

import torch

from torchswarm.controllers.learned import Learned
from torchswarm.objectives.formula import Formula
from torchswarm.objectives.functions import FUNCTIONS
from torchswarm.studies.config import targets
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.method_builder import build_agent_spec
from torchswarm.studies.config.schema import Config
from torchswarm.studies.config.task import Task
from torchswarm.studies.trials import memory_estimates
from torchswarm.training import general, paper
from torchswarm.training.problems.training_problem import TrainingProblem
from torchswarm.training.problems.user_curriculum import UserProblem
from torchswarm.training.trainer import Trainer


def build_general_trainer(config: Config, device: torch.device) -> Trainer:
    """The trainer of study=controller, from the `controller` keys."""
    training = config.controller
    memory_estimates.require_general_training_memory(training, device)
    trainer = general.build_trainer(training, config.seed, device)
    if training.start is not None:
        trainer.load_actor(Learned.load(training.start))
    return trainer


def build_agent_trainer(config: Config, task: Task, method: Method, device: torch.device) -> Trainer:
    """The trainer of a scenario's agent, from the `ppo` keys. It runs the swarms of `method` on `task`."""
    training = config.ppo
    memory_estimates.require_agent_training_memory(training, method.settings, task.dim, device)
    objective = task.problem.objective
    if isinstance(objective, Formula) and _is_unmodified_built_in(task):
        problems = paper.build_problems(objective, task.dim, method.settings, training)
    else:
        problems = [_build_user_training_problem(task, method, training.swarms)]
    reward = None
    if training.reward:
        reward = targets.build_target(training.reward, "ppo.reward", call_functions=False)
    return paper.build_trainer(problems, build_agent_spec(training), training, config.seed, device, reward)


def _is_unmodified_built_in(task: Task) -> bool:
    """Whether `task` minimizes a built-in function in its default box, as the topology paper does."""
    return (
        task.problem.objective in FUNCTIONS.values()
        and task.config.bounds is None
        and task.all_constraints is None
        and not task.problem.maximize
    )


def _build_user_training_problem(task: Task, method: Method, swarm_count: int) -> TrainingProblem:
    if task.problem.data is not None or method.options.max_steps is not None:
        raise ValueError("data and max_steps can't be set for a problem that a controller trains on")
    options = replace(
        method.options,
        particles=method.settings.particles,
        iterations=method.settings.iterations,
        record_leaders=False,
    )
    problem = replace(task.problem, noisy=task.config.noisy, gradient=None).select_runs(range(1))
    return UserProblem(problem, options, task.config.optimum).to_training_problem(swarm_count)
