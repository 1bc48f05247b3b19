"""An objective that computes in float32 is minimized as well with float64 points as with float32 points."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.swarm.moves.finite_differences import compute_epsilon_power
from torchswarm.swarm.ranking import Score

DIMENSION = 5
BOUNDS = [(-5, 5)] * DIMENSION
ROTATION = torch.linalg.qr(torch.randn(DIMENSION, DIMENSION, generator=torch.Generator().manual_seed(1)))[0]
WEIGHTS = torch.logspace(0, 4, DIMENSION)
FLOAT32_EPSILON = 2.0**-23
FLOAT64_EPSILON = 2.0**-52


def evaluate_float32_ellipsoid(x):
    return (WEIGHTS * ((x.float() - 0.7) @ ROTATION).square()).sum(-1)


def infer_epsilon(costs):
    costs = torch.as_tensor(costs, dtype=torch.float64)
    run = SimpleNamespace(low=costs, speed_limit=costs[0], best_score=Score(torch.zeros_like(costs), costs))
    return compute_epsilon_power(run, 1).item()


@given(st.integers(0, 2**31), st.integers(-30, 30))
def test_precision_is_inferred_at_any_scale(seed, exponent):
    generator = torch.Generator().manual_seed(seed)
    costs = 10.0**exponent * torch.randn(12, generator=generator, dtype=torch.float64)
    assert infer_epsilon(costs) == FLOAT64_EPSILON
    assert infer_epsilon(costs.float()) == FLOAT32_EPSILON
    assert infer_epsilon([*costs.float().tolist(), torch.inf]) == FLOAT32_EPSILON


@given(st.lists(st.integers(-(10**6), 10**6), min_size=1), st.sampled_from([1, 0.5, 0.125]))
def test_integers_and_round_numbers_do_not_imply_float32(integers, unit):
    assert infer_epsilon([unit * integer for integer in integers]) == FLOAT64_EPSILON


@pytest.mark.parametrize(
    "options", [{}, {"move": ts.moves.QuasiNewton(), "particles": 8}], ids=["default", "QuasiNewton"]
)
def test_solves_ill_conditioned_float32_objective(options):
    result = ts.minimize(evaluate_float32_ellipsoid, BOUNDS, max_evaluations=600, runs=8, seed=0, **options)
    assert result.fun.median() < 1e-7


def test_solves_float32_objective_that_returns_python_floats():
    result = ts.minimize(
        lambda x: evaluate_float32_ellipsoid(x).item(), BOUNDS, max_evaluations=600, vectorized=False, seed=0
    )
    assert result.fun < 1e-7


def test_solves_float32_objective_with_float32_constraint():
    weights = torch.logspace(0, 2, DIMENSION)
    result = ts.minimize(
        lambda x: (weights * x.float().square()).sum(-1),
        BOUNDS,
        constraints=lambda x: 1 - x.float().sum(-1),
        max_evaluations=600,
        runs=8,
        seed=0,
    )
    assert (result.violation == 0).all()
    assert result.fun.median().item() == pytest.approx(1 / (1 / weights).sum().item(), rel=1e-3)


@pytest.mark.parametrize("keyword", ["constraints", "equalities"])
def test_solves_float64_objective_with_float32_constraint(keyword):
    weights = torch.logspace(0, 2, DIMENSION, dtype=torch.float64)
    constraint = {keyword: lambda x: x.float().square().sum(-1) - 1}
    result = ts.minimize(lambda x: x @ weights, BOUNDS, max_evaluations=4000, runs=8, seed=0, **constraint)
    assert result.success
    assert result.fun.tolist() == pytest.approx([-weights.norm().item()] * 8, rel=1e-4)
