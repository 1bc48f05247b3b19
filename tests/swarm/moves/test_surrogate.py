"""Checks `Surrogate` against a Gaussian process in NumPy."""

import numpy as np
import pytest
import torch

import torchswarm as ts
from torchswarm.compiler.ir import records

SPACE = [ts.Real(-2, 3), ts.Integer(0, 9), ts.Choice([0.0, 2.0, 1.0])]
WIDTH = np.array([5, 10, 3])


def evaluate_cost(point):
    return (point[0] - 1) ** 2 + 0.1 * (point[1] - 4) ** 2 + point[2]


def run_swarm(iterations, **options):
    """Returns a swarm whose model is fitted to the points of `iterations` iterations."""
    swarm = ts.Swarm(SPACE, particles=4, move=ts.moves.Surrogate(), **options)
    swarm.run(evaluate_cost, iterations)
    swarm.ask()
    return swarm


def build_reference_covariance(points, log_precisions, log_noise):
    squared_differences = ((points[:, None] - points) / WIDTH) ** 2
    squared_differences[..., 2] = 0.25 * (squared_differences[..., 2] > 0)
    r = np.sqrt(squared_differences @ np.exp(log_precisions))
    return (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r) + np.exp(log_noise) * np.eye(len(r))


@pytest.mark.parametrize("seed", range(3))
def test_model_matches_reference_gaussian_process(seed):
    batched_state = run_swarm(4, seed=seed).engine.state.moves[0].state
    state = records.map_leaves(lambda tensor: tensor[0].numpy(), batched_state)
    point_count = int(state.occupied.sum())
    assert point_count == 16
    points = state.points[:point_count]
    costs = state.score.cost[:point_count]
    targets = state.model.targets[:point_count]
    log_precisions, log_noise = state.model.hyperparameters

    median_cost = np.sort(costs)[point_count // 2]
    warped_costs = np.log1p((costs - costs.min()) / (median_cost - costs.min()))
    assert targets == pytest.approx(warped_costs - warped_costs.mean())
    expected_weights = np.linalg.solve(build_reference_covariance(points, log_precisions, log_noise), targets)
    assert state.model.weights[:point_count] == pytest.approx(expected_weights)

    def compute_log_posterior(trial_log_precisions):
        covariance = build_reference_covariance(points, trial_log_precisions, log_noise)
        data_fit = targets @ np.linalg.solve(covariance, targets)
        log_likelihood = -point_count / 2 * np.log(data_fit) - np.linalg.slogdet(covariance)[1] / 2
        log_prior = -((trial_log_precisions - np.log(4 / 3)) ** 2).sum() / 16
        return log_likelihood + log_prior

    spacing = 1e-5
    differences = [
        compute_log_posterior(log_precisions + offset) - compute_log_posterior(log_precisions - offset)
        for offset in spacing * np.eye(3)
    ]
    gradient = np.array(differences) / (2 * spacing)
    step = state.next_hyperparameters.log_precisions - log_precisions
    assert step == pytest.approx(gradient / (1 + abs(gradient)), abs=1e-5)


def test_full_model_keeps_best_points():
    swarm = run_swarm(30, record_positions=True)
    stored_costs = swarm.engine.state.moves[0].state.score.cost[0]
    result = swarm.result
    positions = result.history.positions.flatten(0, 1)
    choices = torch.tensor(SPACE[2].values)[positions[:, 2].long()]
    all_costs = evaluate_cost([positions[:, 0], positions[:, 1], choices])
    torch.testing.assert_close(stored_costs.sort().values[:56], all_costs.sort().values[:56])
    assert result.fun < 1e-6


def test_llvm_matches_eager(caplog):
    def compute_points(backend):
        with ts.use_backend(backend):
            return torch.tensor(run_swarm(2, runs=4).ask(), dtype=torch.float64)

    torch.testing.assert_close(compute_points("llvm"), compute_points("eager"), rtol=0, atol=1e-6)
    assert not caplog.text
