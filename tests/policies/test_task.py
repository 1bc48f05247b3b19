"""`PolicyTask` and the built-in simulators, compared with Gymnasium and with eager torch."""

import dataclasses
import logging
import math

import gymnasium
import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import torchswarm as ts
from tests.policies.weights import draw_weights
from torchswarm.policies.simulators import SIMULATORS

GYMNASIUM_IDS = [name for name in SIMULATORS if name != "pendulum_swingup"]
MOUNTAIN_CAR_ID = "MountainCarContinuous-v0"
# The largest magnitude of each state variable in the single-step test.
STATE_LIMITS = {"Pendulum-v1": [9, 8], "CartPole-v1": [2.5, 2, 0.25, 2], "Acrobot-v1": [3, 3, 9, 18]}


def draw_state(name, rng):
    if name == MOUNTAIN_CAR_ID:
        return rng.uniform([-1.2, -0.07], [0.6, 0.07])
    return rng.uniform(-1, 1, len(STATE_LIMITS[name])) * STATE_LIMITS[name]


def draw_action(simulator, rng):
    if isinstance(simulator.actions, int):
        return int(rng.integers(simulator.actions))
    return rng.uniform(-3, 3, 1)


def run_discrete_episode(environment, policy, observation):
    """Returns the total reward of an episode that starts with `observation`."""
    total_reward = 0
    while True:
        observation, reward, terminated, truncated, _ = environment.step(int(policy(observation)))
        total_reward += reward
        if terminated or truncated:
            return total_reward


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_single_steps_match_gymnasium(name):
    simulator = SIMULATORS[name]
    environment = gymnasium.make(name).unwrapped
    rng = np.random.default_rng(0)
    state_tolerance = 1e-7 if name == MOUNTAIN_CAR_ID else 1e-9
    termination_count = 0
    for _ in range(400):
        environment.reset(seed=0)
        state = draw_state(name, rng)
        action = draw_action(simulator, rng)
        environment.state = state.copy()
        observation, reward, terminated, *_ = environment.step(action)
        actual = simulator.step(torch.tensor(state).unbind(), torch.tensor(action).double().view(-1).unbind())
        np.testing.assert_allclose(torch.stack(actual.state), environment.state, atol=state_tolerance)
        np.testing.assert_allclose(torch.stack(simulator.observe(actual.state)), observation, atol=2e-6)
        assert float(actual.reward) == pytest.approx(reward)
        assert bool(actual.terminated) == terminated
        termination_count += terminated
    assert termination_count > 0 or name == "Pendulum-v1"
    assert simulator.steps == gymnasium.spec(name).max_episode_steps


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_initial_state_distribution_matches_gymnasium(name):
    environment = gymnasium.make(name).unwrapped
    states = []
    for seed in range(500):
        environment.reset(seed=seed)
        states.append(environment.state)
    expected = np.array(states)
    actual = ts.PolicyTask(name).rollout.compute_initial_states(range(500)).numpy()
    np.testing.assert_allclose(np.ptp(actual, axis=0), np.ptp(expected, axis=0), rtol=0.05)
    assert (np.abs(actual.mean(0) - expected.mean(0)) <= 0.07 * np.ptp(expected, axis=0)).all()


@pytest.mark.parametrize(
    ("name", "hidden", "dtype"),
    [
        *((name, 8, torch.float64) for name in SIMULATORS),
        ("pendulum_swingup", 8, torch.float32),
        ("Pendulum-v1", (), torch.float64),
        ("CartPole-v1", (5, 17, 3), torch.float32),
    ],
)
def test_fused_matches_eager_for_most_policies(name, hidden, dtype):
    task = ts.PolicyTask(name, hidden, episodes=2)
    weights = 2 * draw_weights(task, 3, 27, dtype=dtype)
    with ts.use_backend("eager"):
        expected = task(weights)
    error = (task(weights) - expected).abs() / expected.abs().clamp(min=1)
    assert error.quantile(0.8) < 100 * torch.finfo(dtype).eps ** 0.9  # episodes are chaotic
    assert task(weights[1, 5]) == task(weights)[1, 5]


def test_batch_matches_a_plain_loop_and_adds_no_reward_after_termination():
    task = ts.PolicyTask("CartPole-v1", 8, episodes=2)
    environment = gymnasium.make("CartPole-v1")
    weights = 2 * draw_weights(task, 3, 8)
    expected = []
    for policy in map(task.to_module, weights.flatten(0, 1)):
        for initial_state in task.rollout.compute_initial_states(range(2)):
            environment.reset()
            environment.unwrapped.state = initial_state.numpy()
            expected.append(run_discrete_episode(environment, policy, initial_state))
    assert task(weights).equal(torch.tensor(expected).view(3, 8, 2).mean(2).double())
    assert len(set(expected)) > 5


@pytest.mark.parametrize("name", SIMULATORS)
def test_exported_policy_has_the_same_return_in_gymnasium(name, tmp_path):
    task = ts.PolicyTask(name)
    weights = draw_weights(task)
    assert task.replay(weights, 2) == pytest.approx(float(task.score(weights, 2)), rel=1e-4)
    rewards = task.record_trajectory(weights)["reward"]
    assert float(rewards.sum()) == pytest.approx(float(task.score(weights, 1)), rel=1e-6)
    task.save(weights, tmp_path / "policy.pt")
    assert parameters_to_vector(ts.load_policy(tmp_path / "policy.pt").parameters()).equal(weights)


def test_swingup_reward_uses_the_angle_before_each_step():
    task = ts.PolicyTask("pendulum_swingup")
    assert task.dim == 41
    assert task.record_trajectory(2 * draw_weights(task))["reward"][0] == 0
    assert float(task(torch.zeros(41, dtype=torch.float64))) == pytest.approx(0, abs=1e-12)
    assert task(torch.full((41,), math.nan)).isnan()


def test_policies_share_training_episodes_and_score_uses_test_episodes():
    task = ts.PolicyTask("Pendulum-v1", episodes=2)
    weights = 2 * draw_weights(task)
    assert task(weights.expand(70, -1)).unique().numel() == 1
    assert task(weights) != task.score(weights, 2)
    assert task(weights) != ts.PolicyTask("Pendulum-v1", episodes=2, seed=1)(weights)
    result = ts.minimize(task, [(-5, 5)] * task.dim, iterations=20, topology="global")
    assert result.fun == task(result.x) > task(weights)
    assert result.score == task.score(result.x) != result.fun


def test_registered_gymnasium_id_matches_a_plain_loop():
    gymnasium.register("Copy-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=30)
    task = ts.PolicyTask("Copy-v0", (4, 3), episodes=2)
    environment = gymnasium.make("Copy-v0")
    weights = 2 * draw_weights(task, 5)
    seeds = task.rollout.compute_reset_seeds(torch.arange(2, dtype=torch.int32)).tolist()
    expected = []
    for policy in map(task.to_module, weights):
        for seed in seeds:
            observation, _ = environment.reset(seed=seed)
            expected.append(run_discrete_episode(environment, policy, observation))
    assert task(weights).tolist() == task(weights).tolist() == np.reshape(expected, (5, 2)).mean(1).tolist()


def test_custom_simulator_is_fused_or_logs_the_fallback_reason(caplog):
    def step(state, action):
        position = state[0] + action[0] - action[1]
        return (position,), -(position**2), position.abs() > 3

    fusible = ts.Simulator(
        "drift", step=step, start=[(-1, 1)], actions=[(0, 1), (-math.inf, math.inf)], steps=9
    )
    unfusible = dataclasses.replace(fusible, observe=lambda state: (state[0].flip(0).flip(0),))
    fused_task = ts.PolicyTask(fusible, 3)
    eager_task = ts.PolicyTask(unfusible, 3)
    weights = 2 * draw_weights(fused_task, 7)
    with caplog.at_level(logging.WARNING):
        torch.testing.assert_close(fused_task(weights), eager_task(weights))
    assert caplog.text.count("can't be fused") == caplog.text.count("mixes") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.PolicyTask("pendulum"), "pendulum_swingup"),
        (lambda: ts.PolicyTask("CartPole-v1", hidden=0), "hidden=0"),
        (lambda: ts.PolicyTask("CartPole-v1", episodes=0), "episodes=0"),
        (lambda: ts.PolicyTask("pendulum_swingup")(torch.ones(3, 40)), r"\[\.\.\., 41\].*\[3, 40\]"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
