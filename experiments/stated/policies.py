"""Compares torchswarm with augmented random search (ARS) and EvoTorch's PGPE, on linear policies.

The environments are LunarLander and two MuJoCo tasks. Each method's policy is scored on unseen episodes after
every fifth of the step budget.

ARS has its paper's settings for each MuJoCo task. PGPE runs on `GymNE`, with normalization and ClipUp.
torchswarm's defaults are the same for all three environments. They were chosen on fast approximations of
these environments, Walker2d and HalfCheetah, and on the built-in simulators.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import pandas as pd
import torch

import torchswarm as ts

DEFAULT_TRIAL_COUNT = 5
_CHECKPOINT_COUNT = 5  # evenly spaced over the step budget
_CHECKPOINT_EPISODE_COUNT = 5  # episodes that score the policy at every checkpoint but the last
_FINAL_EPISODE_COUNT = 100  # episodes that score the policy at the last checkpoint
_FIRST_EVALUATION_SEED = 2**31

PolicyFunction = Callable[[np.ndarray], int | np.ndarray]  # maps an observation to an action
# After each iteration, a search yields its total step count and a function that exports its current policy.
SearchIterator = Iterator[tuple[int, Callable[[], PolicyFunction]]]
Method = Callable[[str, int], SearchIterator]  # takes an environment id and a seed


class EnvironmentConfig(NamedTuple):
    target_return: float
    max_steps: int
    survival_bonus: float = 0.0  # the reward per step that ARS and PGPE subtract during training


class ARSConfig(NamedTuple):
    learning_rate: float
    noise_std: float
    direction_count: int
    top_direction_count: int


ENVIRONMENT_CONFIGS = {
    "LunarLander-v3": EnvironmentConfig(target_return=270, max_steps=500_000),
    "Swimmer-v5": EnvironmentConfig(target_return=340, max_steps=250_000),
    "Hopper-v5": EnvironmentConfig(target_return=3000, max_steps=500_000, survival_bonus=1.0),
}
# From Mania, Guy and Recht (2018), except for LunarLander, which that paper does not include.
_ARS_CONFIGS = {
    "LunarLander-v3": ARSConfig(learning_rate=0.02, noise_std=0.03, direction_count=8, top_direction_count=4),
    "Swimmer-v5": ARSConfig(learning_rate=0.02, noise_std=0.01, direction_count=1, top_direction_count=1),
    "Hopper-v5": ARSConfig(learning_rate=0.01, noise_std=0.025, direction_count=8, top_direction_count=4),
}
_ARS_MIN_OBSERVATION_STD = 1e-8  # the policy ignores observation components that vary less than this

_PGPE_MAX_SPEED = 0.15  # ClipUp's step limit, from which its authors' heuristics derive two other settings
_PGPE_POPULATION_SIZE = 10  # small, so that the step budget allows several generations


def _run_episode(
    env: gymnasium.Env[Any, Any], policy: PolicyFunction, seed: int
) -> tuple[float, list[np.ndarray]]:
    """Return the episode's return, and the observations that `policy` received."""
    observation, _ = env.reset(seed=seed)
    observations = []
    episode_return = 0.0
    while True:
        observations.append(observation)
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        episode_return += float(reward)
        if terminated or truncated:
            return episode_return, observations


def _has_discrete_actions(env: gymnasium.Env[Any, Any]) -> bool:
    return isinstance(env.action_space, gymnasium.spaces.Discrete)


def _decode_action(env: gymnasium.Env[Any, Any], outputs: np.ndarray) -> int | np.ndarray:
    """Convert the outputs of a peer's linear policy to an action."""
    if _has_discrete_actions(env):
        return int(outputs.argmax())
    return outputs.clip(-1, 1)


def _run_torchswarm(env_id: str, seed: int) -> SearchIterator:
    task = ts.PolicyTask(env_id, hidden=())
    swarm = ts.Swarm(task, max_steps=ENVIRONMENT_CONFIGS[env_id].max_steps, seed=seed)

    def export_policy() -> PolicyFunction:
        """Return the best policy as a NumPy function, like the peers' policies."""
        module = task.to_module(swarm.result.x)
        weight, bias = (parameter.detach().numpy() for parameter in module.parameters())
        with gymnasium.make(env_id) as env:
            is_discrete = _has_discrete_actions(env)
        if is_discrete:
            return lambda observation: int((weight @ observation + bias).argmax())
        return lambda observation: np.tanh(weight @ observation + bias)

    while not swarm.done:
        result = swarm.run(task, 1)
        assert isinstance(result.steps, int)
        yield result.steps, export_policy


def _run_ars(env_id: str, seed: int) -> SearchIterator:
    """Version V2-t of ARS (Mania, Guy and Recht, 2018): normalized observations and top directions only."""
    env = gymnasium.make(env_id)
    rng = np.random.default_rng(seed)
    config = _ARS_CONFIGS[env_id]
    survival_bonus = ENVIRONMENT_CONFIGS[env_id].survival_bonus
    observation_size = gymnasium.spaces.flatdim(env.observation_space)
    weights = np.zeros((gymnasium.spaces.flatdim(env.action_space), observation_size))

    step_count = 0
    observation_sum = np.zeros(observation_size)
    observation_square_sum = np.zeros(observation_size)
    observation_mean = np.zeros(observation_size)
    observation_std = np.ones(observation_size)

    def export_policy(perturbation: np.ndarray | float = 0.0) -> PolicyFunction:
        matrix = (weights + perturbation) / observation_std
        center = observation_mean  # later iterations rebind `observation_mean`
        return lambda observation: _decode_action(env, matrix @ (observation - center))

    while True:
        directions = rng.normal(size=(config.direction_count, *weights.shape))
        returns = np.zeros((config.direction_count, 2))  # for the positive and the negative perturbation
        for direction_index, direction in enumerate(directions):
            for sign_index, sign in enumerate((1, -1)):
                policy = export_policy(sign * config.noise_std * direction)
                episode_return, observations = _run_episode(env, policy, int(rng.integers(2**30)))
                returns[direction_index, sign_index] = episode_return - survival_bonus * len(observations)
                step_count += len(observations)
                observation_sum += np.sum(observations, 0)
                observation_square_sum += np.square(observations).sum(0)

        top_indices = np.argsort(-returns.max(1))[: config.top_direction_count]
        top_returns = returns[top_indices]
        gradient = np.tensordot(top_returns[:, 0] - top_returns[:, 1], directions[top_indices], 1)
        weights += config.learning_rate * gradient / (config.top_direction_count * top_returns.std() + 1e-12)

        observation_mean = observation_sum / step_count
        observation_variance = observation_square_sum / step_count - observation_mean**2
        observation_std = np.sqrt(observation_variance.clip(0))
        observation_std = np.where(observation_std > _ARS_MIN_OBSERVATION_STD, observation_std, np.inf)
        yield step_count, export_policy


def _run_pgpe(env_id: str, seed: int) -> SearchIterator:
    """EvoTorch's PGPE with the ClipUp optimizer, configured as ClipUp's authors recommend."""
    from evotorch.algorithms import PGPE
    from evotorch.neuroevolution import GymNE

    torch.manual_seed(seed)
    env = gymnasium.make(env_id)
    problem = GymNE(
        env_id,
        "Linear(obs_length, act_length)",
        observation_normalization=True,
        decrease_rewards_by=ENVIRONMENT_CONFIGS[env_id].survival_bonus or None,
    )
    searcher = PGPE(
        problem,
        popsize=_PGPE_POPULATION_SIZE,
        radius_init=2 * _PGPE_MAX_SPEED,
        center_learning_rate=_PGPE_MAX_SPEED / 2,
        stdev_learning_rate=0.1,
        optimizer_config={"max_speed": _PGPE_MAX_SPEED},
    )

    def export_policy() -> PolicyFunction:
        network = problem.to_policy(searcher.status["center"], clip_actions=False).requires_grad_(False)

        def compute_action(observation: np.ndarray) -> int | np.ndarray:
            outputs = network(torch.as_tensor(observation, dtype=torch.float32))
            return _decode_action(env, outputs.numpy())

        return compute_action

    while True:
        searcher.step()
        yield searcher.status["total_interaction_count"], export_policy


METHODS: dict[str, Method] = {
    "torchswarm": _run_torchswarm,
    "ars": _run_ars,
    "pgpe": _run_pgpe,
}


def _compute_mean_return(env: gymnasium.Env[Any, Any], policy: PolicyFunction, episode_count: int) -> float:
    seeds = range(_FIRST_EVALUATION_SEED, _FIRST_EVALUATION_SEED + episode_count)
    return float(np.mean([_run_episode(env, policy, seed)[0] for seed in seeds]))


def _run_trial(env_id: str, search: SearchIterator) -> dict[str, float]:
    """Advance `search` to each checkpoint and score its policy. Scoring is excluded from the times."""
    env = gymnasium.make(env_id)
    config = ENVIRONMENT_CONFIGS[env_id]
    search_seconds = 0.0
    step_count = 0
    steps_to_target = math.inf
    seconds_to_target = math.inf
    for checkpoint in range(1, _CHECKPOINT_COUNT + 1):
        start_time = time.perf_counter()
        for step_count, export_policy in search:  # noqa: B007 (export_policy is used after the loop)
            if step_count * _CHECKPOINT_COUNT >= checkpoint * config.max_steps:
                break
        search_seconds += time.perf_counter() - start_time

        episode_count = _FINAL_EPISODE_COUNT if checkpoint == _CHECKPOINT_COUNT else _CHECKPOINT_EPISODE_COUNT
        mean_return = _compute_mean_return(env, export_policy(), episode_count)
        if mean_return >= config.target_return and step_count < steps_to_target:
            steps_to_target = step_count
            seconds_to_target = search_seconds
    return {
        "return": mean_return,
        "seconds": search_seconds,
        "steps to target": steps_to_target,
        "seconds to target": seconds_to_target,
    }


def generate_tables(methods: Mapping[str, Method], trial_count: int) -> Iterator[pd.DataFrame]:
    """Yield every trial, then the medians. Steps and seconds to a target that is not reached are infinite."""
    rows = []
    for env_id in ENVIRONMENT_CONFIGS:
        for method_name, method in methods.items():
            for seed in range(trial_count):
                outcome = _run_trial(env_id, method(env_id, seed))
                rows.append({"environment": env_id, "method": method_name, "seed": seed, **outcome})
    trials = pd.DataFrame(rows).set_index(["environment", "method", "seed"])
    yield trials
    yield trials.groupby(["environment", "method"], sort=False).median()
