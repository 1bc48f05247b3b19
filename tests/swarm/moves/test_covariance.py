"""Checks `Covariance` against MA-ES in its published form, with column vectors and sorted samples."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

import torchswarm as ts

# N and D, as in the formulas: the particle count and the dimension.
N = 9
D = 4
WIDTH = np.array([2.0, 4.0, 6.0, 8.0])
rosenbrock = ts.functions.rosenbrock


class SearchDistribution(NamedTuple):
    mean: np.ndarray
    sigma: float
    matrix: np.ndarray
    path: np.ndarray


def run_reference_generation(distribution, batches, full):
    mean, sigma, matrix, path = distribution
    raw_weights = np.log((N + 1) / 2) - np.log(np.arange(1, N + 1))
    positive_weights = raw_weights.clip(min=0) / raw_weights.clip(min=0).sum()
    negative_weights = raw_weights.clip(max=0) / raw_weights.clip(max=0).sum()
    mu_eff = len(batches) / (positive_weights**2).sum()
    rate_scale = 1.5 * (1 if full else (D + 2) / 3)
    c_sigma = (mu_eff + 2) / (D + mu_eff + 5)
    c_1 = rate_scale * 2 / ((D + 1.3) ** 2 + mu_eff)
    c_mu = min(1 - c_1, rate_scale * 2 * (mu_eff - 2 + 0.25 + 1 / mu_eff) / ((D + 2) ** 2 + mu_eff))
    d_sigma = 1 + c_sigma + 2 * max(0, np.sqrt((mu_eff - 1) / (D + 1)) - 1)
    expected_norm = np.sqrt(D) * (1 - 1 / (4 * D) + 1 / (21 * D**2))

    mean_sample = np.zeros(D)
    moment = np.zeros((D, D))
    for points in batches:
        for rank, x in enumerate(points[rosenbrock(points).numpy().argsort()]):
            z = np.linalg.solve(matrix, (x - mean) / (sigma * WIDTH))
            weight = positive_weights[rank] - negative_weights[rank] * D / (z @ z)
            mean_sample += positive_weights[rank] * z / len(batches)
            moment += weight * np.outer(z, z) / len(batches)

    path = (1 - c_sigma) * path + np.sqrt(c_sigma * (2 - c_sigma) * mu_eff) * mean_sample
    limited_path = path * min(1, 2 * expected_norm / np.linalg.norm(path))
    update = np.eye(D) + c_1 / 2 * (np.outer(limited_path, limited_path) - np.eye(D)) + c_mu / 2 * moment
    if not full:
        update = np.diag(update.diagonal())
    return SearchDistribution(
        mean=mean + sigma * WIDTH * (matrix @ mean_sample),
        sigma=sigma * np.exp(c_sigma / d_sigma * (np.linalg.norm(path) / expected_norm - 1)),
        matrix=matrix @ update,
        path=path,
    )


def evaluate_batch(swarm):
    points = swarm.ask()
    swarm.tell(rosenbrock(points))
    return points.numpy()


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize("batch_count", [1, 3])
def test_generations_match_reference(batch_count, full):
    move = ts.moves.Covariance(full=full, batches=batch_count)
    swarm = ts.Swarm(np.stack([-WIDTH / 2, WIDTH / 2], 1), particles=N, move=move, walls="open")
    evaluate_batch(swarm)
    swarm.ask()
    state = swarm.engine.state.moves[0].state
    expected = SearchDistribution(state.mean[0].numpy().copy(), 0.15, np.eye(D), np.zeros(D))
    for _ in range(8):
        batches = [evaluate_batch(swarm) for _ in range(batch_count)]
        expected = run_reference_generation(expected, batches, full)
        matrix = state.factor[0].T if full else state.factor[0].diag()
        actual = (state.mean[0], state.sigma[0], matrix, state.evolution_path[0])
        for actual_value, expected_value in zip(actual, expected, strict=True):
            assert actual_value.numpy() == pytest.approx(expected_value, rel=1e-8, abs=1e-11)


def test_solves_rotated_ill_conditioned_ellipsoid():
    ellipsoid = ts.functions.ellipsoid.shifted(8).rotated(8)
    result = ts.minimize(
        ellipsoid, [ellipsoid.box] * 8, move=ts.moves.Covariance(), particles=10, iterations=600, runs=4
    )
    assert result.fun.max() < 1e-8


@pytest.mark.parametrize(("follow", "expects_jump"), [(0.0, False), (1e-3, True)])
def test_mean_jumps_to_best_point_only_with_follow(follow, expects_jump):
    swarm = ts.Swarm([(-1, 1)] * 3, x0=[0.9] * 3, move=ts.moves.Covariance(follow=follow))
    swarm.run(lambda x: (x != 0.9).any(1).double(), 1)
    distance_to_best = torch.dist(swarm.ask().mean(0), swarm.result.x)
    assert bool(distance_to_best < 0.01) is expects_jump
