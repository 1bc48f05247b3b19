"""Tests of the check that a resumed swarm still has the same objective and constraints."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint

import torchswarm as ts

BOUNDS = [(-5, 5)] * 3
OPTIONS = {"topology": "local", "particles": 8, "iterations": 30}


def build_objective(center=1.0):
    return lambda x: ((x - center) ** 2).sum(-1)


@pytest.fixture(scope="module")
def run_and_reload(tmp_path_factory):
    """A function that runs a swarm for 20 iterations, saves it, and returns the loaded swarm."""
    path = tmp_path_factory.mktemp("swarms") / "swarm.pt"

    def run_save_and_load(objective, bounds=BOUNDS, run_options=None, **options):
        swarm = ts.Swarm(bounds, **OPTIONS | options)
        swarm.run(objective, 20, **(run_options or {}))
        swarm.save(path)
        return ts.Swarm.load(path)

    return run_save_and_load


@pytest.mark.parametrize(
    "options", [{}, {"runs": 3}, {"maximize": True}, {"integers": [0]}, {"device": "auto"}]
)
def test_changed_objective_is_rejected_without_accept_changes(run_and_reload, options):
    swarm = run_and_reload(build_objective(), **options)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"objective changed .* now gives .* accept_changes=True"):
            swarm.run(build_objective(1.2))
    assert swarm.nit == 20
    assert swarm.run(build_objective(1.2), 1, accept_changes=True).nit == 21
    assert swarm.run(build_objective(1.2)).nit == 30


def test_objective_that_now_returns_nan_is_rejected(run_and_reload):
    with pytest.raises(ValueError, match="now gives nan"):
        run_and_reload(build_objective()).run(build_objective(math.nan))


def test_changed_constraint_is_rejected(run_and_reload):
    swarm = run_and_reload(build_objective(), run_options={"constraints": lambda x: x[:, 0] - 2})
    with pytest.raises(ValueError, match="constraint violation 0 now gives"):
        swarm.run(build_objective(), constraints=lambda x: x[:, 0] + 2)


def test_check_respects_keep_feasible(run_and_reload):
    def compute_cost(x, center=1.0):
        assert (x[:, 0] <= 0).all()
        return build_objective(center)(x)

    run_options = {"constraints": LinearConstraint([1, 0, 0], -np.inf, 0, keep_feasible=True)}
    swarm = run_and_reload(compute_cost, run_options=run_options)
    with pytest.raises(ValueError, match="objective changed"):
        swarm.run(lambda x: compute_cost(x, 2.0), **run_options)
    assert swarm.run(compute_cost, **run_options).nit == 30


def test_check_costs_one_evaluation_and_leaves_the_search_unchanged(run_and_reload):
    evaluated_points = []

    def compute_cost(x):
        evaluated_points.append(x)
        return float(np.sum(x**2))

    run_options = {"vectorized": False, "numpy": True}
    swarm = run_and_reload(compute_cost, run_options=run_options)
    swarm.run(compute_cost, 1, **run_options)
    result = swarm.run(compute_cost, **run_options)
    assert len(evaluated_points) == result.nfev + 1 == 241
    assert result.x.equal(ts.minimize(compute_cost, BOUNDS, **OPTIONS, **run_options).x)

    swarm = run_and_reload(compute_cost, run_options=run_options, iterations=20)
    evaluated_points.clear()
    swarm.run(compute_cost, **run_options)
    assert not evaluated_points  # the budget was already spent


@given(seed=st.integers(0, 2**31), noise_scale=st.sampled_from([1e-7, 1e-3, 1.0, 100.0]), noisy=st.booleans())
def test_stochastic_objective_is_not_rejected(run_and_reload, seed, noise_scale, noisy):
    generator = torch.Generator().manual_seed(seed)

    def compute_cost(x):
        return (x**2).sum(-1) + noise_scale * torch.randn(len(x), generator=generator)

    assert run_and_reload(compute_cost, noisy=noisy).run(compute_cost).nit == 30


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 30 + (x**2 - 10 * torch.cos(2 * math.pi * x)).sum(-1),
        lambda x: torch.sin(1e7 * x.exp()).sum(-1),  # as sensitive to rounding as a chaotic simulation
    ],
)
def test_rounding_difference_is_not_rejected(run_and_reload, function):
    swarm = run_and_reload(function, dtype=torch.float32)
    assert swarm.run(lambda x: function(x.double())).nit == 30


def test_check_restores_the_global_random_state(run_and_reload):
    def compute_cost(x):
        return (x**2).sum(-1) + torch.rand(len(x))

    torch.manual_seed(0)
    resumed = run_and_reload(compute_cost).run(compute_cost)
    torch.manual_seed(0)
    assert resumed.x.equal(ts.minimize(compute_cost, BOUNDS, **OPTIONS).x)
