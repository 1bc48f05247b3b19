"""SQP with many variables or constraints, and its interior point solver."""

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint

import torchswarm as ts
from torchswarm.swarm.moves.interior_point import LowRankHessian, solve_program


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.integers(2, 14), st.integers(1, 12))
def test_interior_point_solution_matches_slsqp(seed, dim, row_count):
    generator = np.random.default_rng(seed)
    gradient = 3 * generator.normal(size=dim)
    vectors = generator.normal(size=(2, dim))
    vectors[1] *= 0.9 / np.linalg.norm(vectors[1])
    hessian = np.eye(dim) + np.outer(vectors[0], vectors[0]) - np.outer(vectors[1], vectors[1])
    matrix = generator.normal(size=(row_count, dim))
    matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
    feasible_values = matrix @ generator.uniform(-0.5, 0.5, dim)
    lower = np.r_[feasible_values[0], np.full(row_count - 1, -np.inf)]
    upper = feasible_values + np.r_[0, generator.uniform(0, 1, row_count - 1)]

    solution = solve_program(
        torch.from_numpy(gradient),
        LowRankHessian(*map(torch.tensor, (np.float64(1), vectors, np.array([1.0, -1.0])))),
        torch.from_numpy(matrix),
        torch.from_numpy(np.stack([np.r_[-np.ones(dim), lower], np.r_[np.ones(dim), upper]])),
    )
    rows = [slice(0, 1), slice(1, None)][:row_count]
    expected = scipy.optimize.minimize(
        lambda x: (gradient @ x + x @ hessian @ x / 2, gradient + hessian @ x),
        np.zeros(dim),
        jac=True,
        bounds=[(-1, 1)] * dim,
        constraints=[LinearConstraint(matrix[row], lower[row], upper[row]) for row in rows],
        tol=1e-13,
    )
    step = solution.step.numpy()
    np.testing.assert_allclose(step, expected.x, atol=1e-4)
    constraint_force = solution.multipliers.numpy() @ np.vstack([np.eye(dim), matrix])
    np.testing.assert_allclose(gradient + hessian @ step, -constraint_force, atol=1e-4)


def test_weighted_squares_on_the_simplex_in_256_dimensions():
    weights = torch.linspace(1, 10, 256, dtype=torch.float64)
    expected = 1 / float((1 / weights).sum())
    result = ts.minimize(
        lambda x: (weights * x**2).sum(-1),
        [(0, 1)] * 256,
        equalities=lambda x: x.sum(-1) - 1,
        max_evaluations=40_000,
        target=expected,
    )
    assert result.success
    assert result.fun == pytest.approx(expected, rel=1e-5)


def test_many_inactive_inequalities_do_not_change_the_solution(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(260, 10))
    functions = {
        "f": lambda x: x.sum(-1),
        "constraints": LinearConstraint(matrix, ub=100),
        "equalities": lambda x: (x**2).sum(-1) - 1,
    }
    swarm = ts.Swarm([(-2, 2)] * 10, max_evaluations=700)
    swarm.run(iterations=9, **functions)
    swarm.save(tmp_path / "swarm.pt")
    result = ts.Swarm.load(tmp_path / "swarm.pt").run(**functions)
    assert result.success
    assert result.fun == pytest.approx(-(10**0.5), abs=1e-5)
    assert result.x.equal(swarm.run(**functions).x)


@pytest.mark.parametrize(("jac", "evaluations"), [(None, 20_000), ("autograd", 80)])
def test_sum_in_the_unit_ball_in_1000_dimensions(jac, evaluations):
    result = ts.minimize(
        lambda x: x.sum(-1),
        [(-1, 1)] * 1000,
        jac=jac,
        constraints=lambda x: (x**2).sum(-1) - 1,
        max_evaluations=evaluations,
    )
    assert result.success
    assert result.fun == pytest.approx(-(1000**0.5), rel=1e-4)
