"""Tests of equality constraints."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint, NonlinearConstraint

import torchswarm as ts

BOUNDS = [(-2, 2)] * 2


def compute_sum(x):
    return x.sum(-1)


def compute_circle_residual(x):
    return (x**2).sum(-1) - 1


@pytest.mark.parametrize(
    "options",
    [
        {"equalities": compute_circle_residual},
        {"equalities": compute_circle_residual, "vectorized": False},
        {"constraints": NonlinearConstraint(compute_circle_residual, 0, 0)},
        {"equalities": NonlinearConstraint(lambda x: x @ x, 1, 1)},
        {"constraints": NonlinearConstraint(lambda x: [x @ x, x[0]], [1, -np.inf], [1, 0])},
        {"equalities": compute_circle_residual, "dtype": "float32"},
    ],
)
def test_every_run_finds_the_minimum_on_a_circle(options):
    result = ts.minimize(compute_sum, BOUNDS, runs=6, max_evaluations=1000, **options)
    tolerance = 2e-4 if options.get("dtype") == "float32" else 1e-6
    assert result.success
    assert result.fun.tolist() == pytest.approx([-math.sqrt(2)] * 6, abs=tolerance)


def test_violation_is_the_excess_over_equality_tolerance():
    infeasible = ts.minimize(
        compute_sum,
        BOUNDS,
        equalities=lambda x: compute_circle_residual(x) + 3,
        equality_tolerance=0.5,
        max_evaluations=500,
    )
    assert not infeasible.success
    assert infeasible.violation == pytest.approx(1.5, abs=1e-3)

    feasible = ts.minimize(
        compute_sum, BOUNDS, equalities=compute_circle_residual, equality_tolerance=1, max_evaluations=500
    )
    assert feasible.success
    assert feasible.fun == pytest.approx(-2)


def test_ask_and_tell_with_saving_and_loading_equals_minimize(tmp_path):
    options = {"max_evaluations": 103, "runs": 2}
    swarm = ts.Swarm(BOUNDS, **options)
    while not swarm.done:
        swarm.save(tmp_path / "swarm.pt")
        swarm = ts.Swarm.load(tmp_path / "swarm.pt")
        x = swarm.ask()
        swarm.tell(compute_sum(x), x[..., 0], compute_circle_residual(x))
    expected = ts.minimize(
        compute_sum, BOUNDS, constraints=lambda x: x[:, 0], equalities=compute_circle_residual, **options
    )
    assert swarm.result.x.equal(expected.x)


def test_equalities_cannot_be_removed_between_calls():
    swarm = ts.Swarm(BOUNDS)
    swarm.run(compute_sum, 2, constraints=compute_sum, equalities=compute_circle_residual)
    with pytest.raises(ValueError, match="always or never"):
        swarm.run(compute_sum, 2, constraints=compute_sum)


def test_constraint_count_may_vary_between_iterations():
    swarm = ts.Swarm(BOUNDS, iterations=60)
    while not swarm.done:
        x = swarm.ask()
        constraint_count = 1 + swarm.nit % 3
        swarm.tell(compute_sum(x), torch.stack([compute_circle_residual(x)] * constraint_count, -1))
    assert compute_circle_residual(swarm.result.x) <= 0
    assert swarm.result.fun < -1.4


def test_inequality_is_rejected_as_an_equality():
    with pytest.raises(ValueError, match="lb == ub"):
        ts.minimize(compute_sum, BOUNDS, equalities=NonlinearConstraint(compute_circle_residual, 0, 1))


def test_noisy_result_is_the_projected_point():
    generator = torch.Generator().manual_seed(0)

    def compute_noisy_cost(x):
        noise = 0.01 * torch.randn(len(x), generator=generator)
        return (x**2 * torch.arange(1, 4)).sum(-1) + noise

    plane = LinearConstraint([1, 1, 1], 1, 1)
    result = ts.minimize(
        compute_noisy_cost, [(0, 1)] * 3, equalities=plane, noisy=True, runs=4, max_evaluations=3000
    )
    assert result.x.sum(-1).tolist() == pytest.approx([1] * 4)
