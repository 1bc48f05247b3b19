"""Unusual inputs, which must give the right result or a clear error, and never a wrong result."""

import math
from types import SimpleNamespace

import pytest
import torch

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere

BOUNDS = [(-5, 5)] * 3


@pytest.mark.parametrize(
    "values",
    [
        [{"C": ts.Real(1, 2)}, {}],
        [ts.Integer(1, 2)],
        [("svm", [ts.Choice([1])])],
        [SimpleNamespace(c=ts.Real(1, 2))],
    ],
)
def test_variable_inside_a_choice_is_rejected(values):
    with pytest.raises(TypeError, match="would not be searched"):
        ts.Choice(values)


def test_speed_limit_selects_plain_pso():
    result = ts.minimize(
        compute_shifted_sphere, BOUNDS, speed_limit=0.001, iterations=30, record_positions=True
    )
    assert result.history.topology_names == ("local",)
    assert result.history.positions.diff(dim=0).abs().max() <= 0.01 + 1e-12


def test_speed_limit_applies_to_a_policy_search():
    assert ts.Swarm(ts.PolicyTask("CartPole-v1"), speed_limit=0.01).settings.speed_limit == 0.01


@pytest.mark.parametrize("options", [{"topology": "learned"}, {"move": ts.moves.Covariance()}])
def test_speed_limit_is_rejected_for_moves_without_a_velocity(options):
    with pytest.raises(ValueError, match=r"speed_limit=0\.001"):
        ts.Swarm(BOUNDS, speed_limit=0.001, **options)


@pytest.mark.parametrize("options", [{"topology": "local"}, {"noisy": True}])
def test_tolerance_without_patience_or_a_test_of_convergence_is_rejected(options):
    with pytest.raises(ValueError, match="tolerance=1e-06 needs patience"):
        ts.minimize(compute_shifted_sphere, BOUNDS, tolerance=1e-6, **options)


@pytest.mark.parametrize(
    "stopping_options", [{}, {"patience": 2, "tolerance": 1e9}, {"callback": lambda result: True}]
)
def test_missed_target_is_a_failure(stopping_options):
    result = ts.minimize(
        lambda x: compute_shifted_sphere(x) + 102, BOUNDS, target=1e-8, iterations=9, **stopping_options
    )
    assert not result.success
    assert "the target 1e-08 was not reached" in result.message
    assert "was reached" not in result.message


def test_message_counts_the_runs_that_missed_the_target():
    def compute_fitness(x, offsets):
        return offsets[:, None] - compute_shifted_sphere(x)

    result = ts.minimize(
        compute_fitness, BOUNDS, data=[2.0, 0.0, 3.0], target=1, maximize=True, iterations=50
    )
    assert "the target 1.0 was not reached in 1 of 3 runs" in result.message


def test_writing_to_one_history_changes_no_other():
    def erase_history(result):
        assert result.history.best[0] > 0
        result.history.best.zero_()
        result.history.positions.zero_()

    options = {"iterations": 12, "record_positions": True}
    expected = ts.minimize(compute_shifted_sphere, BOUNDS, **options).history
    swarm = ts.Swarm(BOUNDS, **options)
    early_history = swarm.run(compute_shifted_sphere, 4).history
    swarm.result.history.best.numpy()[:] = 0
    final_history = swarm.run(compute_shifted_sphere, callback=erase_history).history
    assert early_history.best.equal(expected.best[:4])
    assert final_history.best.equal(expected.best)
    assert final_history.positions.equal(expected.positions)


@pytest.mark.parametrize("bounds", [[(0, None), (None, None)], [ts.Real(0, None), (None, None)]])
def test_none_is_an_infinite_bound(bounds):
    result = ts.minimize(lambda x: ((x + 20) ** 2).sum(-1), bounds, x0=[1, 1], iterations=100)
    assert result.x.tolist() == pytest.approx([0, -20], abs=1e-4)
    with pytest.raises(ValueError, match="needs an x0"):
        ts.Swarm(bounds)


@pytest.mark.parametrize("failure_cost", [math.inf, math.nan])
def test_noisy_estimate_excludes_failed_samples(failure_cost):
    generator = torch.Generator().manual_seed(0)

    def compute_cost(x):
        noise, failure_draw = torch.rand(2, len(x), generator=generator)
        return (compute_shifted_sphere(x) + noise).masked_fill(failure_draw < 0.05, failure_cost)

    result = ts.minimize(compute_cost, BOUNDS, noisy=True, max_evaluations=5000)
    noise_free_cost = compute_shifted_sphere(result.x)
    mean_noise = 0.5
    assert result.success
    assert noise_free_cost < 0.1
    assert abs(result.fun - noise_free_cost - mean_noise) < 4 * result.stderr
    assert "were not finite" in result.message


def create_task_with_nan_rewards(is_invalid, **options):
    """The state stays at its start, and the reward is the action, or NaN if `is_invalid(start, action)`."""

    def step(state, action):
        reward = action[0].masked_fill(is_invalid(state[0], action[0]), math.nan)
        return state, reward, False

    simulator = ts.Simulator("invalid", step=step, start=[(0, 1)], actions=[(-1, 1)], steps=5)
    return ts.PolicyTask(simulator, (), **options)


@pytest.mark.parametrize("budget", [{"max_steps": 20_000}, {"iterations": 20}])
def test_policy_with_nan_returns_is_a_failure(budget):
    result = ts.minimize(create_task_with_nan_rewards(lambda start, action: start < 1 / 3), **budget)
    assert not result.success
    assert math.isnan(result.fun)
    assert "NaN in some episodes" in result.message


def test_nan_on_test_episodes_is_a_failure():
    task = create_task_with_nan_rewards(lambda start, action: start < 0.1, episodes=1)
    result = ts.minimize(task, [(-1, 1)] * task.dim, iterations=5)
    assert math.isnan(result.score)
    assert not result.success


def test_nan_returns_penalize_a_policy():
    def is_invalid(start, action):
        return (start < 1 / 3) & (action > 0.5)

    task = create_task_with_nan_rewards(is_invalid)
    result = ts.minimize(task, max_steps=40_000, runs=8)
    starts = torch.linspace(0, 1, 300)[:, None]
    actions = torch.stack([task.to_module(weights)(starts) for weights in result.x])
    failure_fraction = is_invalid(starts, actions).double().mean()
    assert failure_fraction < 0.2  # a policy that ignored NaN would fail in a third of its episodes
    assert result.success == bool(result.fun.isfinite().all())
