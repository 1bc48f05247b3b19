"""Estimates of the memory that an experiment's parts need.

Each `require_*` function raises MemoryError if its part does not fit, so that the run fails before any work.
"""

from dataclasses import replace

import torch

from torchswarm import memory
from torchswarm.compiler.runtime.dispatch import CPU
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.task import Task
from torchswarm.swarm.allocation import estimate_state_bytes
from torchswarm.swarm.settings import Settings
from torchswarm.training import general, paper
from torchswarm.training.ppo import PPOSettings

_FLOAT32_BYTES = torch.float32.itemsize
_FLOAT64_BYTES = torch.float64.itemsize

# These sizes are all rough estimates.
_ACTOR_BYTES = 150_000_000  # the minimum for a process that has imported torch
_EPISODE_BYTES = 1000  # an episode's initial state and its Python objects
_RETURN_BYTES = 16  # one policy's return in one episode
_RESULT_ROW_BYTES = 500  # the Python objects of a trial's row in the results
_RESULT_VALUE_BYTES = 20  # an entry of a curve or a point, which is held in its batch and again concatenated
_OBSERVATION_FLOATS = 160  # a controller's observation at one decision

_MAX_CURRICULUM_PARTICLES = 100  # the largest swarm in the general controller's curriculum
_MAX_CURRICULUM_DIM = 1000  # the largest problem in that curriculum


def estimate_swarm_trial_bytes(task: Task, method: Method) -> int:
    settings = replace(method.settings, record_curve=True)
    size = estimate_state_bytes(settings, task.dim, dynamic=True)
    if task.policy is not None:
        size += settings.particles * task.policy.episodes * _RETURN_BYTES
    return size


def estimate_result_bytes(task: Task, method: Method, trial_count: int) -> int:
    """The size of the curves and of the two best points that are kept for `trial_count` trials."""
    curve_length = method.settings.iterations
    if method.allotted_evaluations is not None or method.is_open_ended:
        curve_length = len(method.curve_grid)
    if (objective_count := method.settings.objective_count) > 1:
        curve_length = method.settings.front_size * (len(method.curve_grid) * objective_count + task.dim)
    return trial_count * (_RESULT_VALUE_BYTES * (curve_length + 2 * task.dim) + _RESULT_ROW_BYTES)


def require_swarm_trial_memory(task: Task, method: Method, device: torch.device) -> None:
    settings = method.settings
    description = (
        f"one trial of iterations={settings.iterations} × particles={settings.particles} "
        f"× {task.dim} dimensions"
    )
    if task.policy is not None:
        description += f" × episodes={task.policy.episodes}"
    memory.require_memory(estimate_swarm_trial_bytes(task, method), device, description)


def require_scoring_memory(task: Task, trial_count: int, device: torch.device) -> None:
    """For scoring each trial's best policy on `fresh_episodes`."""
    if task.policy is None or not task.policy.noisy:
        return
    episode_count = task.config.fresh_episodes
    size = episode_count * (_RETURN_BYTES * trial_count + _EPISODE_BYTES)
    memory.require_memory(size, device, f"scoring trials={trial_count} on fresh_episodes={episode_count}")


def require_evotorch_memory(algorithm: str, dim: int, population_size: int, budget: int) -> None:
    """For the replay log and the curve, and for the copies of the population."""
    float_count = 5 * budget + 8 * population_size * dim
    if algorithm == "cmaes":  # EvoTorch's update holds two [population, D, D] tensors beside its matrices
        float_count += (2 * population_size + 4) * dim * dim
    description = (
        f"{algorithm} in {dim:,} dimensions, "
        f"with a population of {population_size:,} and {budget:,} evaluations,"
    )
    memory.require_memory(_FLOAT64_BYTES * float_count, CPU, description)


def require_peer_memory(algorithm: str, dim: int, budget: int) -> None:
    """For the replay log, and for the peer's state."""
    float_count = 2 * budget
    if algorithm == "dual_annealing":
        float_count += 100 * dim
    else:  # a few covariance matrices, or a few copies of a population of about 20 points per dimension
        float_count += 60 * dim * dim
    description = f"{algorithm} in {dim:,} dimensions, with {budget:,} evaluations,"
    memory.require_memory(_FLOAT64_BYTES * float_count, CPU, description)


def require_agent_training_memory(
    training: paper.PaperTraining, settings: Settings, dim: int, device: torch.device
) -> None:
    """For training a scenario's agent on swarms with these `settings`."""
    batch_settings = replace(settings, runs=training.swarms, record_curve=False, record_leaders=False)
    decision_count = training.swarms * (settings.iterations // training.every)
    size = estimate_state_bytes(batch_settings, dim, dynamic=True)
    size += _estimate_ppo_bytes(training, decision_count)
    description = f"training with swarms={training.swarms} and hidden={training.hidden}"
    memory.require_memory(size, device, description)


def require_general_training_memory(training: general.GeneralTraining, device: torch.device) -> None:
    batch_settings = Settings(particles=_MAX_CURRICULUM_PARTICLES, iterations=1, runs=training.swarms)
    decision_count = training.lessons * training.swarms * (general.CONTROLLER_SPEC.decisions or 1)
    size = estimate_state_bytes(batch_settings, _MAX_CURRICULUM_DIM, dynamic=False)
    size += _estimate_ppo_bytes(training, decision_count)
    description = (
        f"training with lessons={training.lessons}, swarms={training.swarms} and hidden={training.hidden}"
    )
    memory.require_memory(size, device, description)


def require_actor_memory(actor_count: int | None) -> None:
    if actor_count is not None and actor_count > 1:
        memory.require_memory(actor_count * _ACTOR_BYTES, CPU, f"actors={actor_count}")


def _estimate_ppo_bytes(settings: PPOSettings, decision_count: int) -> int:
    # Two networks, each with its weights, its gradients and Adam's two moments.
    parameter_floats = 2 * 4 * settings.hidden**2
    # One forward pass over all decisions.
    activation_floats = decision_count * (_OBSERVATION_FLOATS + 2 * settings.hidden)
    return _FLOAT32_BYTES * (parameter_floats + activation_floats)
