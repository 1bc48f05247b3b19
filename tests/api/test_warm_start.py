"""`y0`: a search that starts from known values."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint

import torchswarm as ts

BOUNDS = [(-1, 2)] * 3
VARIABLES = {"a": ts.Real(-1, 2), "b": ts.Real(-1, 2), "c": ts.Real(-1, 2)}


def compute_sphere(points):
    return ((points - 0.3) ** 2).sum(-1)


def sample_points(count):
    return np.random.default_rng(0).uniform(-1, 2, (count, 3))


class RecordingSphere:
    def __init__(self):
        self.points = []

    def __call__(self, points):
        self.points += points.tolist()
        return compute_sphere(points)


@settings(max_examples=20, deadline=None)
@given(known_count=st.integers(1, 30), budget=st.integers(6, 40), maximize=st.booleans())
def test_known_points_are_not_evaluated_and_bound_the_result(known_count, budget, maximize):
    x0 = sample_points(known_count)
    y0 = compute_sphere(x0)
    objective = RecordingSphere()
    options = {"max_evaluations": budget, "maximize": maximize, "vectorized": True}
    result = ts.minimize(objective, BOUNDS, x0=x0, y0=y0, **options)
    assert not any(point in objective.points for point in x0.tolist())
    assert len(objective.points) <= result.nfev == budget
    assert result.fun >= y0.max() if maximize else result.fun <= y0.min()


@pytest.mark.parametrize("known_count", [2, 9])
def test_ask_and_tell_equals_run_across_save_and_load(tmp_path, known_count):
    x0 = sample_points(known_count)
    options = {"x0": x0, "y0": compute_sphere(x0), "topology": "local", "particles": 5, "iterations": 4}
    swarm = ts.Swarm(BOUNDS, **options)
    evaluation_count = 0
    while not swarm.done:
        swarm.save(tmp_path / "swarm.pt")
        swarm = ts.Swarm.load(tmp_path / "swarm.pt")
        points = swarm.ask()
        swarm.tell(compute_sphere(points))
        evaluation_count += len(points)
    assert evaluation_count == swarm.result.nfev == 20 - min(known_count, 5)
    assert swarm.result.fun == ts.minimize(compute_sphere, BOUNDS, **options).fun


def test_best_feasible_known_point_is_kept():
    x0 = sample_points(50)
    y0 = x0[:, 0].copy()
    y0[0] = math.nan
    options = {"particles": 4, "iterations": 1, "topology": "local"}
    result = ts.minimize(lambda x: 1 / 0, BOUNDS, x0=x0, y0=y0, constraints=lambda x: 1 - x[:, 0], **options)
    assert result.fun == y0[y0 >= 1].min()


def test_each_run_has_its_own_known_values():
    options = {"data": np.zeros(2), "particles": 2, "iterations": 1, "topology": "local"}
    x0 = sample_points(3)
    result = ts.minimize(lambda x, data: 1 / 0, BOUNDS, x0=x0, y0=[[3, 1, 2], [6, 5, 4]], **options)
    assert result.x.tolist() == x0[1:].tolist()


def test_known_points_train_the_surrogate():
    points = sample_points(60)
    x0 = [dict(zip(VARIABLES, point, strict=True)) for point in points]
    y0 = compute_sphere(points)

    def compute_cost(columns):
        return compute_sphere(torch.stack(list(columns.values()), -1))

    result = ts.minimize(compute_cost, VARIABLES, x0=x0, y0=y0, max_evaluations=12, runs=9)
    assert result.fun.median() < y0.min() / 20


def test_known_integer_points_count_as_visited():
    objective = RecordingSphere()
    x0 = np.array([[a, b] for a in range(6) for b in range(5)])
    options = {"integers": [0, 1], "max_evaluations": 6, "vectorized": True}
    ts.minimize(objective, [(0, 5)] * 2, x0=x0, y0=compute_sphere(x0), **options)
    assert sorted(objective.points) == [[a, 5] for a in range(6)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y0": [1]}, "y0 needs x0"),
        ({"x0": sample_points(3), "y0": [1, 2]}, r"y0 has shape \[2\]; expected \[3\]"),
        ({"x0": sample_points(3), "y0": "abc"}, "y0='abc' must be"),
        ({"x0": sample_points(3), "y0": [1, 2, 3], "data": np.zeros(2)}, r"expected \[2, 3\]"),
        ({"x0": [0, 0, 0], "y0": 1, "constraints": LinearConstraint([1, 1, 1], 1, 1)}, "linear equalities"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ts.minimize(compute_sphere, BOUNDS, **options)


def test_tell_refuses_constraints_that_the_known_points_lack():
    swarm = ts.Swarm(BOUNDS, x0=[0, 0, 0], y0=1)
    costs = compute_sphere(swarm.ask())
    with pytest.raises(ValueError, match="y0 holds no constraint values"):
        swarm.tell(costs, constraints=costs)
