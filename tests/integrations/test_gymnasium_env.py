"""`SwarmEnv`, which offers the training episodes as a Gymnasium vector environment."""

import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics

import torchswarm as ts
from torchswarm.training.episode import DrivenController, Episode

BOUNDS = [(-5, 5)] * 6
SWARM_OPTIONS = {"particles": 8, "iterations": 41}  # an episode has 4 steps


def shifted_sphere(x):
    return ((x - 1) ** 2).sum(-1)


def build_env(num_envs, **options):
    return ts.SwarmEnv([(shifted_sphere, BOUNDS)], num_envs, **SWARM_OPTIONS, **options)


def run_steps(env, actions, step_count):
    """Returns the rewards, terminations, truncations and infos, each with an entry per step."""
    steps = [env.step(actions) for _ in range(step_count)]
    _, rewards, terminations, truncations, infos = zip(*steps, strict=True)
    return np.array(rewards), np.array(terminations), np.array(truncations), infos


def test_env_follows_gymnasium_vector_api():
    env = build_env(3)
    with pytest.raises(ResetNeeded):
        env.step(env.action_space.sample())

    wrapped = RecordEpisodeStatistics(NormalizeObservation(env))
    wrapped.reset(seed=0)
    rewards, terminations, truncations, infos = run_steps(wrapped, np.array([0, 1, 2]), 10)
    assert terminations.all(1).tolist() == [False, False, False, True, False] * 2
    assert not truncations.any()
    assert infos[3]["episode"]["l"].tolist() == [4] * 3
    assert (infos[3]["episode"]["r"] > 0).all()
    assert not rewards[4].any()  # this step only resets

    observations, _ = env.reset(seed=5)
    assert observations in env.observation_space
    assert (observations == env.reset(seed=5)[0]).all()
    assert (observations != env.reset()[0]).any()
    with pytest.raises(ValueError, match="index 3"):
        env.step(np.array([0, 1, 3]))


def test_same_step_autoreset_returns_final_observation():
    env = build_env(2, autoreset_mode="SameStep")
    env.reset(seed=0)
    _, terminations, _, infos = run_steps(env, [0, 1], 8)
    assert terminations.all(1).tolist() == [False, False, False, True] * 2
    assert infos[3]["final_obs"][1] in env.single_observation_space


def test_policy_receives_same_observations_in_env_and_in_minimize():
    recorded_observations = []

    def select_actions(observations):
        recorded_observations.append(observations.copy())
        return (1e4 * observations[:, 0]).astype(int) % 3

    env = build_env(3)
    observations, _ = env.reset(seed=0)
    episode = env._episode
    assert type(episode) is Episode  # the classes that `Trainer` uses
    assert type(env._agent) is DrivenController
    while not episode.done:
        observations, *_, info = env.step(select_actions(observations))
    expected_observations = recorded_observations.copy()
    recorded_observations.clear()

    controller = env.controller(select_actions)
    seed = episode._engine.settings.seed
    result = ts.minimize(shifted_sphere, BOUNDS, topology=controller, runs=3, seed=seed, **SWARM_OPTIONS)
    assert np.array_equal(recorded_observations, expected_observations)
    assert result.fun.tolist() == info["best"].tolist()
