"""Checks `Gradient` against augmented random search, and its statistics against their definitions."""

import numpy as np
import pytest

import torchswarm as ts

PARTICLE_COUNT = 10
BOUNDS = [(-3, 3)] * 4
WIDTH = 6.0
ITERATIONS = 100
rosenbrock = ts.functions.rosenbrock


def make_swarm(**options):
    return ts.Swarm(BOUNDS, particles=PARTICLE_COUNT, move=ts.moves.Gradient(), walls="open", **options)


def test_steps_match_augmented_random_search():
    swarm = make_swarm(iterations=ITERATIONS)
    mean = swarm.run(rosenbrock, 1).x.numpy()
    for iteration in range(1, 20):
        points = swarm.ask().numpy()
        assert points[1::2] == pytest.approx(2 * mean - points[::2])
        costs = rosenbrock(points).numpy()
        swarm.tell(costs)

        best_pairs = np.argsort(costs.reshape(-1, 2).min(1))[:4]
        directions = (points[::2][best_pairs] - mean) / (0.35 * WIDTH)
        forward_costs = costs[::2][best_pairs]
        backward_costs = costs[1::2][best_pairs]
        cost_std = np.std([forward_costs, backward_costs])
        step_size = min(0.09 * PARTICLE_COUNT / 6, 0.35) * (1 - iteration / (2 * ITERATIONS)) * WIDTH
        mean = mean + step_size * (backward_costs - forward_costs) @ directions / (4 * cost_std)


def test_trains_network_with_a_thousand_weights():
    task = ts.PolicyTask("Pendulum-v1", (32, 32))
    result = ts.minimize(task, max_steps=4_000_000, runs=5, dtype="float32")
    scores = task.score(result.x, 1000)
    assert scores.median() > -200


def test_trend_averages_batch_statistics():
    batch_count = 5  # the moving averages weight this many batches equally
    swarm = make_swarm(iterations=ITERATIONS)
    swarm.run(rosenbrock, 1)
    costs = np.zeros((batch_count, PARTICLE_COUNT))
    for index in range(batch_count):
        batch_costs = rosenbrock(swarm.ask()).numpy()
        swarm.tell(batch_costs)
        costs[index] = batch_costs

    state = swarm.engine.state.moves[0].state
    pair_variances = costs.reshape(batch_count, -1, 2).var(2).mean(1)
    expected = {
        "step_count": batch_count,
        "mean_cost": costs.mean(),
        "long_term_mean_cost": costs.mean(),
        "initial_mean_cost": costs[0].mean(),
        "cost_std": costs.std(1).mean(),
        "pair_variance_fraction": (pair_variances / costs.var(1)).mean(),
        "skew": ((costs.mean(1) - costs.min(1)) / np.ptp(costs, 1)).mean(),
        "tie_fraction": 0,
        "center_distance": np.sqrt((state.mean.numpy() ** 2).mean()) / WIDTH,
    }
    assert {name: getattr(state.trend, name).item() for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("slope", "minimum", "maximum"), [(1, 1.8, 9), (0, 0.85, 1.15)])
def test_persistence_distinguishes_slope_from_noise(slope, minimum, maximum):
    swarm = make_swarm(runs=100)
    rng = np.random.default_rng(0)
    for _ in range(40):
        swarm.tell(slope * swarm.ask().numpy().sum(-1) + rng.normal(size=(100, PARTICLE_COUNT)))
    assert minimum < swarm.engine.state.moves[0].state.trend.persistence.mean() < maximum
