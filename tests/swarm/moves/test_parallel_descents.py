"""The descents with true gradients, beside textbook BFGS and SciPy's solvers."""

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.swarm.moves.curvature import HISTORY_LENGTH, FullMatrix, LimitedMemory


@pytest.mark.parametrize(
    ("curvature_class", "history_length"), [(FullMatrix, 99), (LimitedMemory, HISTORY_LENGTH)]
)
@settings(max_examples=10)
@given(st.integers(0, 2**32), st.integers(1, 20))
def test_product_matches_textbook_bfgs(curvature_class, history_length, seed, update_count):
    generator = np.random.default_rng(seed)
    steps = generator.normal(size=(update_count, 5))
    changes = steps * generator.uniform(1, 4, steps.shape)
    curvature = curvature_class.from_positions(torch.zeros(1, 5, dtype=torch.float64))
    for step, change in zip(torch.from_numpy(steps), torch.from_numpy(changes), strict=True):
        expected_curvature = 1.5 * (step @ change)[None]
        curvature = curvature.update(step[None], change[None], torch.tensor([True]), expected_curvature)
        curvature = curvature.update(step[None], 0 * change[None], torch.tensor([False]), expected_curvature)

    # The full matrix is scaled by the first pair, and grows before each later update.
    is_full = curvature_class is FullMatrix
    index = 0 if is_full else -1
    growth = 1.5 if is_full else 1
    expected = np.eye(5) * (steps[index] @ changes[index]) / (changes[index] @ changes[index]) / growth
    for step, change in zip(steps[-history_length:], changes[-history_length:], strict=True):
        projector = np.eye(5) - np.outer(step, change) / (step @ change)
        expected = growth * projector @ expected @ projector.T + np.outer(step, step) / (step @ change)
    vector = generator.normal(size=5)
    np.testing.assert_allclose(curvature.multiply(torch.from_numpy(vector)[None])[0], expected @ vector)


@pytest.mark.parametrize("dim", [20, 150])
def test_bounded_least_squares_matches_scipy(dim):
    generator = np.random.default_rng(dim)
    matrix = generator.normal(size=(2 * dim, dim))
    target = matrix @ generator.normal(size=dim)

    def compute_value_and_gradient(x):
        residuals = x @ matrix.T - target
        return (residuals**2).sum(-1), 2 * residuals @ matrix

    result = ts.minimize(
        compute_value_and_gradient, [(-1, 1)] * dim, jac=True, numpy=True, max_evaluations=300
    )
    expected = scipy.optimize.lsq_linear(matrix, target, (-1, 1), method="bvls")
    np.testing.assert_allclose(result.x, expected.x, atol=1e-6)


def test_hops_find_the_global_minimum_of_rastrigin():
    rastrigin = ts.functions.rastrigin.shifted(6)
    result = ts.minimize(rastrigin, [(-5, 5)] * 6, jac="autograd", max_evaluations=6000, runs=3)
    assert (result.fun < 1e-9).all()


def test_descents_avoid_undefined_values_and_infinite_gradients():
    def compute_cost(x):
        return (x - 2 * x.sqrt()).sum(-1).where(x[:, 0] < 1.5, torch.nan)

    result = ts.minimize(compute_cost, [(0, 4)] * 6, jac="autograd", max_evaluations=400)
    assert result.fun == pytest.approx(-6, abs=1e-12)
