"""On a quadratic with exact line searches, BFGS and nonlinear conjugate gradients both take the steps of
linear conjugate gradients."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

import torchswarm as ts

DIMENSION = 5
BOUNDS = [(-1, 1)] * DIMENSION
WIDTH = 2
HESSIAN_ROOT = np.random.default_rng(0).normal(size=(DIMENSION, DIMENSION)) + 2 * np.eye(DIMENSION)
HESSIAN = HESSIAN_ROOT @ HESSIAN_ROOT.T


class Iterate(NamedTuple):
    point: np.ndarray
    inverse_hessian: np.ndarray | None


def evaluate_quadratic(x):
    return 0.5 * ((x @ torch.from_numpy(HESSIAN)) * x).sum(-1)


def collect_iterates(full, particle_count, iterate_count):
    """Returns the base point and the inverse Hessian at the start of each of the first line searches."""
    swarm = ts.Swarm(BOUNDS, particles=particle_count, move=ts.moves.QuasiNewton(full=full), walls="open")
    state = swarm.engine.state.moves[0].state
    iterates = []
    while len(iterates) < iterate_count:
        swarm.run(evaluate_quadratic, 1)
        base = state.base[0].numpy().copy()
        is_line_search = state.stencil.evaluated_count < 0
        is_new_point = not iterates or (base != iterates[-1].point).any()
        if is_line_search and is_new_point:
            inverse_hessian = WIDTH**2 * (state.factor[0].T @ state.factor[0]).numpy() if full else None
            iterates.append(Iterate(base, inverse_hessian))
    return iterates


@pytest.mark.parametrize("particle_count", [3, 6, 11, 40])
@pytest.mark.parametrize("full", [True, False])
def test_iterates_match_linear_conjugate_gradients(full, particle_count):
    iterates = collect_iterates(full, particle_count, iterate_count=4)
    expected_point = iterates[0].point
    residual = -HESSIAN @ expected_point
    direction = residual
    for iterate in iterates[1:]:
        step_size = residual @ residual / (direction @ HESSIAN @ direction)
        expected_point = expected_point + step_size * direction
        assert iterate.point == pytest.approx(expected_point, abs=2e-3)

        next_residual = residual - step_size * HESSIAN @ direction
        direction = next_residual + next_residual @ next_residual / (residual @ residual) * direction
        residual = next_residual


def test_factor_matches_bfgs_inverse_hessian():
    iterates = collect_iterates(full=True, particle_count=11, iterate_count=4)
    point, expected = iterates[0]
    for iterate in iterates[1:]:
        s = iterate.point - point
        y = HESSIAN @ s
        projection = np.eye(DIMENSION) - np.outer(s, y) / (s @ y)
        expected = projection @ expected @ projection.T + np.outer(s, s) / (s @ y)
        assert iterate.inverse_hessian == pytest.approx(expected, rel=1e-5, abs=1e-7)
        point = iterate.point


def test_active_variables_end_exactly_on_bounds():
    center = torch.tensor([3.0, -3.0, 0.5, 0.2, -0.1])
    result = ts.minimize(
        lambda x: ((x - center) ** 2).sum(-1), BOUNDS, move=ts.moves.QuasiNewton(), iterations=40
    )
    assert result.x[:2].tolist() == [1, -1]
    assert result.x[2:].tolist() == pytest.approx(center[2:].tolist(), abs=1e-6)


@pytest.mark.parametrize("failed_step", range(6))
def test_line_search_interpolates_around_a_failed_step(failed_step):
    swarm = ts.Swarm([(-100, 100)] * 5, x0=[10] * 5, move=ts.moves.QuasiNewton(), particles=6, iterations=4)
    for iteration in range(4):  # random points, a stencil, a line search, and the next stencil
        costs = swarm.ask().square().sum(-1)
        if iteration == 2:
            costs[failed_step] = torch.nan
        swarm.tell(costs)
    assert costs[0] < 1e-6
