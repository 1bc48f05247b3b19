"""Tests of `data=`, and of other batches in which each run solves a different problem."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchswarm as ts

BOUNDS = [(-5, 5)] * 2
BOUNDS_3D = [(-5, 5)] * 3
CENTERS = torch.tensor([[1.0, 2], [-3, 0.5], [4, -4], [0, 0]], dtype=torch.float64)
BUDGET = {"particles": 10, "iterations": 150}


def compute_squared_distance(x, centers):
    return ((x - centers[:, None]) ** 2).sum(-1)


def compute_weighted_distance(x, data):
    return compute_squared_distance(x, data["center"]) * data["weight"][:, None]


def compute_misaligned_distance(x, centers):
    """Lacks `[:, None]`, so the rows of `centers` are aligned with the particles instead of the runs."""
    return ((x - centers) ** 2).sum(-1)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("objective", "data", "options"),
    [
        (compute_squared_distance, CENTERS, {}),
        (ts.fuse(compute_squared_distance), CENTERS, {}),
        (ts.fuse(compute_weighted_distance), {"center": CENTERS, "weight": [1, 2, 3, 4]}, {}),
        (
            lambda x, halves: compute_squared_distance(x, halves[0] + halves[1]),
            (CENTERS / 2, CENTERS.float().numpy() / 2),
            {},
        ),
        (lambda x, centers: np.sum((x - centers[:, None]) ** 2, axis=-1), CENTERS.numpy(), {}),
        (lambda x, center: math.dist(x, center) ** 2, CENTERS.tolist(), {"vectorized": False, "numpy": True}),
    ],
    ids=["tensor", "fused", "fused_dict", "tuple", "numpy", "one_point"],
)
def test_each_run_receives_its_row_of_data(objective, data, options, caplog):
    result = ts.minimize(objective, BOUNDS, data=data, **BUDGET, **options)
    assert_near(result.x, CENTERS)
    assert not caplog.text


@settings(max_examples=10)
@given(runs=st.integers(1, 5), particles=st.sampled_from([2, 3, 16]), seed=st.integers(0, 99))
def test_fused_costs_equal_eager_costs_and_runs_are_independent(runs, particles, seed):
    def compute_cost(x, samples):
        residuals = x[..., :1] * samples[:, None] - samples.mean(-1)[:, None, None] + x[..., 1:]
        return (residuals**2).sum(-1)

    data = torch.randn(runs, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    options = {"particles": particles, "iterations": 9, "seed": seed, "topology": "global"}
    batch = ts.minimize(ts.fuse(compute_cost), BOUNDS, data=data, **options)
    torch.testing.assert_close(batch.fun, compute_cost(batch.x[:, None], data)[:, 0])
    last_run = ts.minimize(ts.fuse(compute_cost), BOUNDS, data=data[-1:], first_run=runs - 1, **options)
    assert last_run.x.equal(batch.x[-1:])


def test_function_that_reduces_over_runs_is_not_fused(caplog):
    objective = ts.fuse(lambda x, centers: compute_squared_distance(x, centers - centers.mean(0)))
    result = ts.minimize(objective, BOUNDS, data=CENTERS, **BUDGET)
    assert_near(result.x, CENTERS - CENTERS.mean(0))
    assert "mixes the runs" in caplog.text


def test_stopped_runs_are_not_evaluated():
    point_counts = []

    def compute_cost(x, centers):
        point_counts.append(x.shape[0] * x.shape[1])
        return compute_squared_distance(x, centers)

    def limit_distance(x, centers):
        return compute_squared_distance(x, centers) - 9

    result = ts.minimize(
        compute_cost, BOUNDS, data=CENTERS, target=1e-6, constraints=limit_distance, topology="global"
    )
    assert sum(point_counts) == result.evaluations.sum() < len(CENTERS) * result.nfev
    assert compute_squared_distance(result.x[:, None], CENTERS).max() <= 1e-6


def test_constraint_with_one_parameter_receives_no_data():
    result = ts.minimize(
        compute_squared_distance, BOUNDS, data=CENTERS, constraints=lambda x: x[:, 0], **BUDGET
    )
    assert result.x[:, 0].tolist() == pytest.approx([0, -3, 0, 0], abs=1e-4)


def test_bounds_and_x0_may_differ_by_run():
    bounds_by_run = torch.stack([CENTERS, CENTERS + 1], -1)
    assert ts.Swarm(bounds_by_run, x0=CENTERS + 0.5).ask()[:, 0].equal(CENTERS + 0.5)
    assert ts.Swarm(BOUNDS, x0=CENTERS, data=CENTERS).ask()[:, 0].equal(CENTERS)
    assert ts.Swarm(BOUNDS, x0=CENTERS[:, None], runs=4).ask()[:, 0].equal(CENTERS)
    assert ts.Swarm(BOUNDS, x0=CENTERS, runs=4).ask()[0, :4].equal(CENTERS)
    assert ts.minimize(ts.fuse(lambda x: x.sum(-1)), bounds_by_run, **BUDGET).x.equal(CENTERS)


def test_named_variables_accept_bounds_and_x0_for_each_run():
    @ts.fuse
    def compute_cost(point, best_rates):
        return (point["rate"] / best_rates[:, None]).log() ** 2 + point["count"]

    variables = {"rate": ts.Real([1e-3, 1.0], [1.0, 1e3], log=True), "count": ts.Integer([0, 10], math.inf)}
    result = ts.minimize(
        compute_cost, variables, data=[0.01, 0.5], x0={"rate": 1.0, "count": [5, 50]}, **BUDGET
    )
    assert result.x == [{"rate": pytest.approx(0.01, rel=1e-4), "count": 0}, {"rate": 1, "count": 10}]


def test_data_is_saved_and_cannot_change_between_calls(tmp_path):
    data = CENTERS.clone()
    swarm = ts.Swarm(BOUNDS, runs=4, **BUDGET)
    swarm.run(compute_squared_distance, 7, data=data)
    data += 1
    swarm.save(tmp_path / "swarm.pt")
    loaded = ts.Swarm.load(tmp_path / "swarm.pt")
    with pytest.raises(ValueError, match="data differs"):
        loaded.run(compute_squared_distance, data=data)
    expected = ts.minimize(compute_squared_distance, BOUNDS, data=CENTERS, **BUDGET)
    assert loaded.run(compute_squared_distance).x.equal(expected.x)


def test_data_cannot_be_added_after_the_first_iteration():
    swarm = ts.Swarm([(0, 1)] * 2, runs=2, topology="global")
    swarm.run(lambda x: x.sum(-1), 3)
    with pytest.raises(ValueError, match="began without data"):
        swarm.run(lambda x, offsets: x.sum(-1) + offsets[:, None], data=torch.tensor([100.0, 200.0]))


def test_objective_may_modify_its_data_in_place():
    def compute_cost(x, centers):
        return compute_squared_distance(x, centers.mul_(0.5))

    assert_near(ts.minimize(compute_cost, BOUNDS, data=CENTERS, **BUDGET).x, CENTERS / 2)


@pytest.mark.parametrize(
    ("objective", "data_shape", "options"),
    [
        (compute_misaligned_distance, (40, 3), {}),
        (ts.fuse(compute_misaligned_distance), (40, 3), {}),
        (compute_misaligned_distance, (40, 3), {"numpy": True, "vectorized": True}),
        (lambda x, data: (x[..., 0] - data) ** 2, (2,), {"particles": 2}),
        (compute_misaligned_distance, (3,), {}),
        (lambda x, data: (x[..., :1] * torch.arange(16) - data).sum(-1), (16,), {}),
        (lambda x, data: x.sum(-1), (40, 3), {"constraints": lambda x, data: (x - data).sum(-1)}),
    ],
)
def test_data_that_broadcasts_by_coincidence_is_rejected(objective, data_shape, options):
    data = torch.rand(data_shape)
    with pytest.raises((RuntimeError, ValueError), match=r"data\[:, None\]"):
        ts.minimize(objective, BOUNDS_3D, data=data, iterations=2, topology="global", **options)


def test_objective_that_fails_on_an_empty_batch_may_take_data():
    def compute_cost(x, centers):
        return compute_squared_distance(x, centers) + 0 * x.max()

    centers = torch.linspace(-2, 2, 120).view(40, 3)
    result = ts.minimize(compute_cost, BOUNDS_3D, data=centers, iterations=150, topology="global")
    assert result.fun.max() < 1e-8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": CENTERS, "runs": 3}, r"runs \(3\), the rows of data \(4\)"),
        ({"data": (CENTERS, CENTERS[:2])}, "a row for each run"),
        ({"data": 3.0}, "a row for each run"),
        ({"data": ["a", "b"]}, "must be numbers"),
        ({"data": CENTERS, "bounds": [BOUNDS] * 3}, "rows of bounds"),
        (
            {"data": CENTERS, "f": lambda x, data: x.sum(-1).flatten()},
            r"\[4, 7\], which is \[runs, points\]",
        ),
        ({"data": CENTERS, "x0": CENTERS * 2}, r"x0\[1, 0\] = -6.0 is outside"),
        ({"bounds": [BOUNDS, [(0, 1), (3, 2)]]}, r"bounds\[1, 1\] = \(3.0, 2.0\)"),
    ],
)
def test_invalid_batches_are_rejected(options, message):
    arguments = {"f": compute_squared_distance, "bounds": BOUNDS} | options
    with pytest.raises((ValueError, TypeError), match=message):
        ts.minimize(**arguments)
