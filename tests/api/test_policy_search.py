"""Tests of `minimize` and `Swarm` on a `PolicyTask`."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchswarm as ts
from tests.policies.environments import SlideEnv
from torchswarm.compiler.runtime.dispatch import use_backend
from torchswarm.policies.task import FIRST_TEST_EPISODE
from torchswarm.space.normalization import InputLayer, convert_positions, decode_weights
from torchswarm.threads import use_threads

SLIDE_EPISODE_STEPS = 20
MAX_EPISODES_PER_ITERATION = 13
CARTPOLE_EPISODE_STEPS = 500


def create_slide_task(log=None, **options):
    """Returns a task on `SlideEnv`, which appends each reset's seed and each "step" to `log`."""
    defaults = {"hidden": (), "steps": SLIDE_EPISODE_STEPS}
    return ts.PolicyTask(lambda: SlideEnv(log=log), **defaults | options)


def create_docking_task(survival_bonus):
    """Returns the task of holding a point mass at x = 0. An episode terminates at |x| > 5."""

    def step(state, action):
        velocity = state[1] + 0.1 * action[0]
        position = state[0] + 0.1 * velocity
        return (position, velocity), survival_bonus - position**2, position.abs() > 5

    simulator = ts.Simulator("docking", step=step, start=[(-1, 1), (0, 0)], actions=[(-1, 1)], steps=100)
    return ts.PolicyTask(simulator, hidden=(4, 4))


def create_zero_linear_module():
    module = nn.Linear(2, 1)
    nn.init.zeros_(module.weight)
    nn.init.zeros_(module.bias)
    return module


def draw_weights(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def compute_power_sums(observations):
    """Returns the count, sum and sum of squares [..., 3, K] of `observations` [..., steps, K]."""
    return torch.stack([(observations**power).sum(-2) for power in range(3)], -2)


@pytest.fixture(autouse=True)
def _use_one_thread():
    """Keeps the episodes in this process, where the tests can read the environments' logs."""
    with use_threads(1):
        yield


@pytest.mark.parametrize(
    "options", [{}, {"hidden": 4, "activation": "relu"}, {"hidden": 8, "module": create_zero_linear_module()}]
)
def test_search_without_bounds_handles_unscaled_observations(options):
    task = create_slide_task(**options)
    result = ts.minimize(task, max_steps=20_000)
    test_score = task.score(result.x).item()
    assert test_score > 18.5
    assert result.fun == result.score == pytest.approx(test_score, abs=0.5)


@settings(max_examples=12)
@given(max_steps=st.integers(20, 3000), seed=st.integers(0, 99))
def test_every_step_is_counted_and_max_steps_is_not_exceeded(max_steps, seed):
    log = []
    result = ts.minimize(create_slide_task(log), max_steps=max_steps, seed=seed, history=True)
    assert result.steps == log.count("step") == result.history.steps[-1]
    assert max_steps - MAX_EPISODES_PER_ITERATION * SLIDE_EPISODE_STEPS < result.steps <= max_steps


def test_episode_seeds_are_fresh_and_shared_by_compared_policies():
    log = []
    ts.minimize(create_slide_task(log), max_steps=3000)
    use_count_by_seed = Counter(entry for entry in log if entry != "step")
    seed_count_by_use_count = Counter(use_count_by_seed.values())
    assert set(seed_count_by_use_count) == {1, 2, 3}  # estimates, mirrored pairs and comparisons
    assert seed_count_by_use_count[2] > 50


def test_simulator_counts_only_steps_before_termination():
    task = ts.PolicyTask("CartPole-v1", ())
    weights = draw_weights(9, task.dim)
    episode_indices = torch.arange(18, dtype=torch.int32).view(9, 2) // 3
    episodes = task.rollout.run_episodes(weights, episode_indices, CARTPOLE_EPISODE_STEPS)
    step_counts = episodes.sums[:, 0, 0]
    assert step_counts.tolist() == episodes.returns.sum(1).tolist()  # CartPole's reward is 1 per step
    all_returns = task.rollout.compute_returns(weights, range(6))
    assert episodes.returns.equal(all_returns.gather(1, episode_indices.long()))

    result = ts.minimize(task, max_steps=100_000, runs=3)
    assert (result.steps <= 100_000).all()
    assert task.score(result.x).min() > 475


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_simulator_sums_the_observations_that_the_policy_received(backend):
    task = ts.PolicyTask("CartPole-v1", ())
    weights = draw_weights(task.dim)
    trajectory = task.record_trajectory(weights)
    observations = torch.stack([trajectory[f"state{i}"] for i in range(4)], 1)
    episode_indices = torch.tensor([[FIRST_TEST_EPISODE]], dtype=torch.int32)
    with use_backend(backend):
        episodes = task.rollout.run_episodes(weights[None], episode_indices, CARTPOLE_EPISODE_STEPS)
    torch.testing.assert_close(episodes.sums[0], compute_power_sums(observations))


def test_saved_and_resumed_run_equals_the_same_run_in_a_batch(tmp_path):
    task = create_slide_task(steps=400)
    single_run = ts.Swarm(task, max_steps=20_000, first_run=1)
    single_run.run(task, 11)
    single_run.save(tmp_path / "swarm.pt")
    loaded = ts.Swarm.load(tmp_path / "swarm.pt")
    assert loaded.result.x.equal(single_run.result.x)
    batch_result = ts.minimize(task, max_steps=20_000, runs=2)
    assert loaded.run(task).x.equal(batch_result.x[1])


def test_search_continues_from_x0():
    task = create_slide_task()
    trained_weights = ts.minimize(task, max_steps=10_000).x
    result = ts.minimize(task, max_steps=400, x0=trained_weights)
    assert task.score(result.x) > 17


def test_search_backtracks_from_a_wide_optimum_to_a_better_narrow_one():
    """Terminating at once scores about −190 under any small perturbation, and a slow drift far less."""
    result = ts.minimize(create_docking_task(survival_bonus=0), iterations=100, runs=16)
    assert result.score.min() > -5


@pytest.mark.parametrize("survival_bonus", [0, 100])
def test_search_backtracks_only_without_a_survival_bonus(survival_bonus):
    task = create_docking_task(survival_bonus)
    swarm = ts.Swarm(task, iterations=100, runs=16)
    swarm.run(task)
    restart_counts = swarm.engine.state.moves[0].state.progress.restarts
    assert restart_counts.any() == (survival_bonus == 0)


def test_annealing_leaves_local_optima():
    """Without annealing or restarts, a third of the runs converge to a score near −800."""
    task = ts.PolicyTask("Pendulum-v1", 8)
    scores = task.score(ts.minimize(task, max_steps=2_000_000, runs=64, dtype="float32").x)
    assert (scores < -500).float().mean() < 0.08
    assert (scores > -200).float().mean() > 0.85


@pytest.mark.parametrize(
    ("name", "hidden", "episode_count", "expected"),
    [
        ("Pendulum-v1", 8, 1000, True),
        ("Pendulum-v1", 8, 300, False),
        ("Pendulum-v1", (), 1000, False),
        ("Pendulum-v1", (32, 32), 1000, False),
        ("CartPole-v1", 8, 1000, False),
        ("CartPole-v1", 8, 10_000, True),
    ],
)
def test_small_networks_anneal_and_need_a_larger_budget_if_episodes_terminate(
    name, hidden, episode_count, expected
):
    task = ts.PolicyTask(name, hidden)
    assert ts.Swarm(task, max_steps=episode_count * task.episode_length).settings.anneals == expected


def test_restart_never_replaces_the_result_with_a_worse_policy():
    task = ts.PolicyTask("Pendulum-v1", 8)
    swarm = ts.Swarm(task, iterations=700, particles=6, runs=8, dtype="float32")
    scores = torch.stack([task.score(swarm.run(task, 20).x) for _ in range(35)])
    was_solved = scores.cummax(0).values > -250
    assert was_solved[20].any()
    assert scores[was_solved].min() > -500


@given(seed=st.integers(0, 2**31))
def test_updating_the_statistics_preserves_stored_policies(seed):
    generator = torch.Generator().manual_seed(seed)
    positions = torch.randn(2, 3, 20, generator=generator).double()
    base_weights = torch.randn(20, generator=generator).double()
    layers = [InputLayer(0, 4, 12)]
    sums = torch.zeros(2, 1, 3, 3, dtype=torch.float64)
    expected_weights = decode_weights(positions, base_weights, layers, sums)
    for scale in (1e-3, 1.0, 100.0):
        observations = scale * (1 + torch.randn(2, 50, 3, generator=generator).double())
        new_sums = sums + compute_power_sums(observations)[:, None]
        positions = convert_positions(positions, layers, sums, new_sums)
        sums = new_sums
        torch.testing.assert_close(decode_weights(positions, base_weights, layers, sums), expected_weights)


def test_search_with_bounds_draws_fresh_episodes_unless_episodes_is_given():
    task = ts.PolicyTask("Pendulum-v1", 4)
    bounds = [(-10, 10)] * task.dim
    result = ts.minimize(task, bounds, iterations=150)
    assert result.x.abs().max() <= 10
    assert result.fun == pytest.approx(task.score(result.x, 2000).item(), abs=4 * result.stderr)

    fixed_episodes_task = ts.PolicyTask("Pendulum-v1", 4, episodes=8)
    result = ts.minimize(fixed_episodes_task, bounds, iterations=5)
    assert result.fun == fixed_episodes_task(result.x)


def test_task_with_a_fixed_start_is_searched_within_the_papers_bounds():
    task = ts.PolicyTask("pendulum_swingup")
    steps_per_iteration = 200 * 40  # steps per episode, times particles
    result = ts.minimize(task, max_steps=12 * steps_per_iteration)
    expected = ts.minimize(task, [(-10, 10)] * task.dim, iterations=12)
    assert result.x.equal(expected.x)


@given(seed=st.integers(0, 99))
def test_converted_weights_include_the_observation_normalization(seed):
    task = create_slide_task(hidden=3)
    rng = np.random.default_rng(seed)
    observations = torch.from_numpy(rng.normal([9, -2], [5, 0.01], (30, 2)))
    position = torch.from_numpy(rng.normal(size=task.dim))
    input_layers = task.rollout.network.input_layers
    sums = compute_power_sums(observations)

    actions = task.to_module(decode_weights(position, torch.zeros_like(position), input_layers, sums))(
        observations
    )

    normalized = (observations - observations.mean(0)) / observations.std(0, correction=0)
    torch.testing.assert_close(actions, task.to_module(position)(normalized))


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        (create_slide_task(), {"max_steps": 5}, "too few"),
        (create_slide_task(), {"max_steps": 500, "iterations": 3}, "is the budget"),
        (ts.functions.sphere, {"bounds": [(0, 1)], "max_steps": 500}, "needs a PolicyTask"),
        (ts.functions.sphere, {}, "bounds=None"),
        (create_slide_task(), {"maximize": False}, "always maximised"),
    ],
)
def test_invalid_options_are_rejected(objective, options, message):
    with pytest.raises(ValueError, match=message):
        ts.minimize(objective, **options)
