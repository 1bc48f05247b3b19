"""Tests of inequality constraints, and of SciPy's constraint objects."""

import math

import numpy as np
import pytest
import torch
from evotorch import Problem
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint

import torchswarm as ts
from tests.cost_functions import compute_shifted_sphere, require_first_coordinate_above_two

BOUNDS = [(-5, 5)] * 3
MIXED_VARIABLES = {"a": (0, 20), "b": ts.Choice([10, 20, 30])}


@pytest.mark.parametrize(
    "constraints",
    [
        lambda x: 2 - x.sum(1),
        [lambda x: torch.stack([2 - x.sum(1), x[:, 0] - 4], 1), lambda x: -x[:, 1]],
        LinearConstraint([[1, 1]], 2, np.inf),
        NonlinearConstraint(np.sum, 2, 9),
    ],
)
def test_result_satisfies_the_constraints(constraints):
    result = ts.minimize(ts.functions.sphere, [(-5, 5)] * 2, constraints=constraints, iterations=200)
    assert result.success
    assert result.violation == 0
    assert result.x.tolist() == pytest.approx([1, 1], abs=0.03)


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_infeasible_problem_reports_the_smallest_violation(backend):
    with ts.use_backend(backend):
        result = ts.minimize(compute_shifted_sphere, BOUNDS, constraints=lambda x: 9 - x[:, 0], iterations=40)
    assert not result.success
    assert result.violation == pytest.approx(4)
    assert "infeasible" in result.message


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_boolean_constraint_is_rejected(backend):
    with ts.use_backend(backend), pytest.raises(TypeError, match="truth values"):
        ts.minimize(compute_shifted_sphere, BOUNDS, constraints=lambda x: x[:, 0] > 0)


def test_error_for_a_dict_constraint_names_the_supported_class():
    with pytest.raises(TypeError, match="NonlinearConstraint"):
        ts.minimize(compute_shifted_sphere, BOUNDS, constraints={"type": "ineq", "fun": sum})


def test_constraints_cannot_be_removed_between_calls():
    swarm = ts.Swarm(BOUNDS)
    swarm.run(compute_shifted_sphere, 3, constraints=require_first_coordinate_above_two)
    with pytest.raises(ValueError, match="began with them"):
        swarm.run(compute_shifted_sphere, 3)
    with pytest.raises(ValueError, match="began with them"):
        swarm.tell(compute_shifted_sphere(swarm.ask()))
    assert swarm.run(compute_shifted_sphere, 3, constraints=require_first_coordinate_above_two).x[0] >= 2


def test_constraints_cannot_be_added_between_calls():
    swarm = ts.Swarm(BOUNDS)
    swarm.tell(compute_shifted_sphere(swarm.ask()))
    with pytest.raises(ValueError, match="began without them"):
        swarm.run(compute_shifted_sphere, 3, constraints=require_first_coordinate_above_two)


def test_bounds_object_is_a_constraint_as_in_scipy():
    constraint = Bounds([2, -9, 0], [3, 9, 0])
    result = ts.minimize(compute_shifted_sphere, BOUNDS, constraints=constraint, iterations=60)
    assert result.x.tolist() == pytest.approx([2, 1, 0], abs=1e-5)


def test_linear_inequality_uses_the_value_of_a_choice():
    constraint = LinearConstraint([1, 1], -np.inf, 25)
    result = ts.minimize(
        lambda point: -point["a"] - 2 * point["b"], MIXED_VARIABLES, constraints=constraint, iterations=100
    )
    assert result.x == {"a": pytest.approx(5, abs=1e-3), "b": 20}
    assert result.x["a"] + result.x["b"] <= 25


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_linear_equality_uses_the_value_of_a_choice(dtype):
    equality = LinearConstraint([1, 1], 25, 25)
    result = ts.minimize(
        lambda point: point["a"], MIXED_VARIABLES, equalities=equality, iterations=20, dtype=dtype
    )
    assert result.success
    equality_tolerance = 1e-4 if dtype == torch.float32 else 1e-6
    assert result.x == {"a": pytest.approx(5, abs=equality_tolerance), "b": 20}


@pytest.mark.parametrize("lower_bound", [-np.inf, 25])
def test_linear_constraint_cannot_weight_a_choice_of_strings(lower_bound):
    variables = {"a": (0, 30), "b": ts.Choice(["relu", "tanh"])}
    weighted = LinearConstraint([1, 1], lower_bound, 25)
    with pytest.raises(ValueError, match=r"bounds\['b'\].*not all numbers"):
        ts.minimize(lambda point: point["a"], variables, constraints=weighted)
    unweighted = LinearConstraint([1, 0], lower_bound, 25)
    result = ts.minimize(lambda point: -point["a"], variables, constraints=unweighted, iterations=60)
    assert result.x["a"] == pytest.approx(25, abs=1e-3)


@pytest.mark.parametrize(
    "constraint",
    [
        LinearConstraint([1, 1, 1], -np.inf, -6, keep_feasible=True),
        NonlinearConstraint(lambda x: [x.sum(), x[0]], -np.inf, [-6, 4], keep_feasible=[True, False]),
        Bounds(-5, -2, keep_feasible=True),
    ],
)
def test_keep_feasible_evaluates_no_infeasible_point(constraint):
    def compute_cost(x):
        assert (x.sum(-1) <= -6).all()
        return compute_shifted_sphere(x)

    result = ts.minimize(compute_cost, BOUNDS, constraints=constraint, max_evaluations=2000)
    assert result.success
    assert result.fun == pytest.approx(27, abs=1e-2)


def test_keep_feasible_holds_with_data_and_in_the_searcher():
    def compute_cost(x, centers=None):
        assert (x[..., 0] <= 0).all()
        if centers is not None:
            x = x - centers[:, None, None]
        return compute_shifted_sphere(x)

    constraint = LinearConstraint([1, 0, 0], -np.inf, 0, keep_feasible=True)
    options = {"constraints": constraint, "topology": "global", "iterations": 150}
    result = ts.minimize(compute_cost, BOUNDS, data=[0.0, -3.0], particles=20, **options)
    assert result.fun.tolist() == pytest.approx([1, 0], abs=1e-3)

    problem = Problem("min", compute_cost, solution_length=3, bounds=(-5, 5), vectorized=True, seed=0)
    searcher = ts.PSO(problem, **options)
    searcher.run(150)
    assert searcher.status["best_eval"] == pytest.approx(1, abs=1e-3)


def test_fun_is_nan_if_keep_feasible_allowed_no_evaluation():
    constraint = LinearConstraint([1, 0, 0], 9, np.inf, keep_feasible=True)
    result = ts.minimize(compute_shifted_sphere, BOUNDS, constraints=constraint, iterations=30)
    assert math.isnan(result.fun)
    assert result.violation == pytest.approx(4, abs=1e-2)
    assert not result.success
