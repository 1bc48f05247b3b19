"""Infinite bounds, and finite bounds so wide that they stand for no bound."""

import math

import pytest
import torch

import torchswarm as ts


@ts.fuse
def compute_shifted_ellipsoid(x):
    """The optimum is (0, 1, 2, ...)."""
    dim = x.shape[1]
    return ((x - torch.arange(dim)) ** 2 * torch.arange(1, 1 + dim)).sum(-1)


@pytest.mark.parametrize("interval", [(0, 1e12), (-1e15, 50), (-1e6, 1e6)])
def test_small_optimum_is_found_in_a_very_wide_box(interval):
    assert ts.minimize(compute_shifted_ellipsoid, [interval] * 30, runs=16).fun.max() < 1e-6
    assert ts.minimize(ts.functions.rosenbrock, [interval] * 10, runs=8).fun.median() < 1e-12


def test_optimum_at_the_scale_of_the_box_is_found():
    optimum = torch.tensor([7e11, -2e11, 3.0, 5e8], dtype=torch.float64)
    result = ts.minimize(lambda x: ((x - optimum) ** 2).sum(-1), [(-1e12, 1e12)] * 4, runs=8)
    torch.testing.assert_close(result.x, optimum.expand(8, -1), rtol=1e-12, atol=1e-3)


def test_run_that_stagnates_near_the_origin_searches_the_whole_box_again():
    def compute_two_basins(x):
        squared_norm = (x**2).sum(-1)
        local_basin = 1 + squared_norm / (1 + squared_norm)
        global_basin = ((x / 1e9 - 0.6) ** 2).sum(-1) * 300
        return torch.minimum(local_basin, global_basin)

    assert ts.minimize(compute_two_basins, [(-1e9, 1e9)] * 2, runs=8).fun.max() < 1e-6


@pytest.mark.parametrize("topology", ["learned", "global"])
@pytest.mark.parametrize(
    ("x0_scale", "optimum_scale"), [(1, 1), (1, 1e7), (1e7, 1), (1e-12, 1e-11), (0, 1e3), (1e-17, 1)]
)
def test_infinite_side_is_searched_at_any_scale(topology, x0_scale, optimum_scale):
    unscaled_optimum = torch.tensor([3, 0.5, -2], dtype=torch.float64)
    result = ts.minimize(
        lambda x: ((x / optimum_scale - unscaled_optimum) ** 2).sum(-1),
        [(0, math.inf), (-math.inf, math.inf), (-math.inf, 0)],
        x0=[x0_scale, x0_scale, -x0_scale],
        runs=4,
        topology=topology,
    )
    assert result.success
    assert result.fun.max() < 1e-12


def test_declared_variables_may_be_unbounded_and_keep_their_finite_bound():
    def compute_cost(point):
        return point["size"] + (point["count"] - 5000).abs() + (point["rate"].log() - 20) ** 2

    variables = {
        "size": ts.Real(2, math.inf),
        "count": ts.Integer(0, math.inf),
        "rate": ts.Real(1, math.inf, log=True),
    }
    result = ts.minimize(compute_cost, variables, x0={"size": 9, "count": 1, "rate": 2})
    assert result.x == {"size": 2, "count": 5000, "rate": pytest.approx(math.exp(20))}


def test_divergence_along_an_infinite_side_is_a_failure():
    result = ts.minimize(lambda x: -x.sum(-1), [(0, math.inf)] * 2, x0=[1, 1])
    assert not result.success
    assert "infinite bound" in result.message


def test_infinite_bound_requires_x0():
    with pytest.raises(ValueError, match=r"bounds\[1\] = \(0.0, inf\) is not finite, so it needs an x0"):
        ts.Swarm([(0, 1), (0, math.inf)])


def test_single_resumed_run_equals_the_same_run_in_a_batch(tmp_path):
    options = {"bounds": [(0, math.inf)] * 3, "x0": [1e-3] * 3, "iterations": 60, "particles": 7}
    swarm = ts.Swarm(**options, first_run=2)
    swarm.run(compute_shifted_ellipsoid, 4)
    swarm.save(tmp_path / "swarm.pt")
    resumed_result = ts.Swarm.load(tmp_path / "swarm.pt").run(compute_shifted_ellipsoid)
    batch_result = ts.minimize(compute_shifted_ellipsoid, **options, runs=3)
    assert resumed_result.x.equal(batch_result.x[2])
