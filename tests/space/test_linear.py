"""The projection of points onto linear equalities."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint

import torchswarm as ts
from torchswarm.space.linear import LinearEqualities, RowProducts

SIMPLEX = LinearConstraint(np.ones(5), 1, 1)
BOUNDS = [(0, 1)] * 5


def compute_weighted_squares(x):
    """The minimum on `SIMPLEX` is 60 / 137."""
    return (x * x * torch.arange(1, 6)).sum(-1)


@given(st.integers(0, 2**32), st.integers(2, 12), st.floats(0, 3))
def test_projected_points_satisfy_the_equations_inside_the_box(seed, dim, max_exponent):
    rng = np.random.default_rng(seed)
    high = torch.from_numpy(10 ** rng.uniform(-max_exponent, max_exponent, dim))
    low = torch.zeros_like(high)
    matrix = torch.from_numpy(rng.normal(size=(rng.integers(1, dim), dim))) / high
    matrix = torch.cat([matrix, 3 * matrix[:1]])  # a linearly dependent row
    feasible_point = high * torch.from_numpy(rng.uniform(0.1, 0.9, dim))
    target = matrix @ feasible_point
    equations = LinearEqualities(matrix, target, template=high)
    points = (high * torch.from_numpy(rng.uniform(-0.2, 1.2, (50, dim)))).clamp(low, high)
    is_movable = torch.ones(dim, dtype=torch.bool)

    projected = equations.project(points, low.expand_as(points), high.expand_as(points), is_movable)

    assert ((projected >= low) & (projected <= high)).all()
    assert (equations.compute_violation(projected) == 0).all()
    torch.testing.assert_close(projected @ matrix.T, target.expand(len(points), -1), rtol=0, atol=1e-12)


@pytest.mark.parametrize("topology", ["learned", "global"])
def test_objective_receives_only_points_that_satisfy_the_equations(topology):
    def check_and_evaluate(x):
        assert (x.sum(-1) - 1).abs().max() < 1e-14
        return compute_weighted_squares(x)

    options = {"seed": 2, "iterations": 120, "topology": topology, "vectorized": True}
    result = ts.minimize(check_and_evaluate, BOUNDS, constraints=SIMPLEX, **options)
    assert result.fun == pytest.approx(60 / 137)
    assert result.success


def test_optimum_on_a_face_of_the_box_is_reached():
    unit_costs = torch.linspace(0, 1, 20, dtype=torch.float64)
    result = ts.minimize(
        lambda x: x @ unit_costs,
        [(0, 0.3)] * 20,
        equalities=LinearConstraint(np.ones(20), 1, 1),
        max_evaluations=3000,
    )
    assert result.x.tolist() == pytest.approx([0.3, 0.3, 0.3, 0.1] + [0] * 16, abs=1e-6)


def test_projection_in_ask_resumes_exactly(tmp_path):
    swarm = ts.Swarm(BOUNDS, linear_equalities=SIMPLEX, iterations=12)
    while not swarm.done:
        swarm.ask()
        swarm.save(tmp_path / "swarm.pt")
        swarm = ts.Swarm.load(tmp_path / "swarm.pt")
        swarm.tell(compute_weighted_squares(swarm.ask()))
    expected = ts.minimize(compute_weighted_squares, BOUNDS, equalities=SIMPLEX, iterations=12)
    assert swarm.result.x.equal(expected.x)


def test_projection_moves_real_and_logarithmic_variables_but_not_integers():
    variables = [ts.Integer(0, 9), ts.Real(1e-3, 10, log=True), ts.Real(0, 10)]
    fixed_sum = LinearConstraint([1, 1, 1], 7.5, 7.5)
    result = ts.minimize(
        lambda x: ((x - 2.4) ** 2).sum(-1), variables, constraints=fixed_sum, iterations=60, topology="global"
    )
    near_optima = [pytest.approx([2, 2.75, 2.75], abs=1e-3), pytest.approx([3, 2.25, 2.25], abs=1e-3)]
    assert result.x.tolist() in near_optima
    assert abs(result.x.sum() - 7.5) < 1e-13


def test_infeasible_equations_are_a_failure():
    infeasible_sum = LinearConstraint(np.ones(5), 7, 7)
    result = ts.minimize(
        compute_weighted_squares, BOUNDS, constraints=infeasible_sum, iterations=3, topology="global"
    )
    assert not result.success
    assert result.violation == pytest.approx(2)


def test_equalities_are_rejected_after_an_unconstrained_start():
    swarm = ts.Swarm(BOUNDS, topology="global")
    swarm.run(compute_weighted_squares, 2)
    with pytest.raises(ValueError, match="always or never"):
        swarm.run(compute_weighted_squares, 2, equalities=SIMPLEX)


@pytest.mark.parametrize("is_real", [[False] * 5, [True] + [False] * 4])
def test_projection_stops_when_no_variable_can_move(is_real, monkeypatch):
    points = torch.ones(3, 5, dtype=torch.float64)
    equalities = LinearEqualities(points[:1], 100 * points[0, :1], points, np.array(is_real))
    rounds = []
    compute_correction = equalities._compute_correction
    monkeypatch.setattr(
        equalities, "_compute_correction", lambda *args: rounds.append(1) or compute_correction(*args)
    )
    projected = equalities.project(points, 0 * points, 9 * points, torch.tensor(is_real))
    assert projected.equal(torch.where(torch.tensor(is_real), 9, points))
    assert len(rounds) <= 3 * any(is_real)


@pytest.mark.parametrize("density", [0.02, 1])
def test_large_products_do_not_depend_on_the_batch(density):
    rng = np.random.default_rng(0)
    matrix = torch.from_numpy(rng.normal(size=(90, 200)) * (rng.random((90, 200)) < density))
    points = torch.from_numpy(rng.normal(size=(7, 200)))
    products = RowProducts(matrix)
    torch.testing.assert_close(products.multiply(points), points @ matrix.T)
    assert products.multiply(points[2:3]).equal(products.multiply(points)[2:3])
