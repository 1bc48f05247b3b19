"""Checks `SequentialQuadratic` against SciPy's SLSQP, and on problems with known solutions."""

import numpy as np
import pytest
import torch
from scipy import optimize

import torchswarm as ts


@pytest.mark.parametrize("seed", range(4))
def test_minimum_matches_scipy_slsqp(seed):
    rng = np.random.default_rng(seed)
    center = rng.uniform(1, 3, 6)
    weights = 10 ** rng.uniform(0, 2, 6)
    normal = rng.normal(size=6)

    def evaluate_cost(x):
        return (weights * (x - center) ** 2).sum(-1) + np.exp(x[..., 0] - x[..., 1])

    def evaluate_inequalities(x):
        return np.stack([(x**2).sum(-1) - 4, x[..., 2] + x[..., 3] - 1], -1)

    bounds = [(-2, 2)] * 5 + [(-2, 0.1)]
    scipy_constraints = [
        {"type": "ineq", "fun": lambda x: -evaluate_inequalities(x)},
        {"type": "eq", "fun": normal.dot},
    ]
    expected = optimize.minimize(
        evaluate_cost, np.zeros(6), bounds=bounds, constraints=scipy_constraints, tol=1e-12
    )
    result = ts.minimize(
        evaluate_cost,
        bounds,
        constraints=evaluate_inequalities,
        equalities=lambda x: x @ normal,
        equality_tolerance=1e-9,
        move=ts.moves.SequentialQuadratic(),
        particles=7,
        iterations=120,
        numpy=True,
    )
    assert result.success
    assert result.fun == pytest.approx(expected.fun, rel=1e-7)


@pytest.mark.parametrize("particle_count", [5, 8, 30])
@pytest.mark.parametrize("multiplier", [0.0, 1.0], ids=["inactive", "active"])
def test_reaches_known_minimum_of_ill_conditioned_quadratic(particle_count, multiplier):
    """The linear term makes `center` a Karush-Kuhn-Tucker point with the Lagrange multiplier `multiplier`."""
    rng = np.random.default_rng(particle_count)
    center = rng.uniform(-3, 3, 7)
    rotation = np.linalg.qr(rng.normal(size=(7, 7)))[0]
    matrix = rotation * np.logspace(0, 4, 7)
    result = ts.minimize(
        lambda x: (((x - center) @ matrix) ** 2).sum(-1) - multiplier * (x - center).sum(-1),
        [(-5, 5)] * 7,
        constraints=lambda x: (x - center).sum(-1) - (1 - multiplier),
        move=ts.moves.SequentialQuadratic(),
        particles=particle_count,
        iterations=300,
        runs=4,
        numpy=True,
        seed=0,
    )
    assert result.fun.abs().max() < 1e-8


def test_llvm_matches_eager(caplog):
    def compute_points(backend):
        with ts.use_backend(backend):
            swarm = ts.Swarm([(-3, 4)] * 3, particles=5, runs=5, move=ts.moves.SequentialQuadratic())
            swarm.run(
                ts.functions.sphere,
                4,
                constraints=lambda x: 1 - x,
                equalities=lambda x: x[:, 0] * x[:, 1] - 2,
            )
            return swarm.ask()

    torch.testing.assert_close(compute_points("llvm"), compute_points("eager"), rtol=0, atol=1e-6)
    assert not caplog.text
