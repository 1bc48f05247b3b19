"""The default search of a discrete domain evaluates no point twice."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.swarm import allocation
from torchswarm.swarm.steps import deduplication


def count_distinct_points(variables, max_evaluations, **options):
    """Runs a search, and returns the number of distinct points that the objective received."""
    evaluated_points = set()

    def compute_cost(point):
        evaluated_points.add(tuple(point))
        return sum((value - 3) ** 2 for value in point if not isinstance(value, str))

    bounds = [*variables, ts.Choice(["only"])]
    ts.minimize(compute_cost, bounds, vectorized=False, max_evaluations=max_evaluations, **options)
    return len(evaluated_points)


@settings(max_examples=8)
@given(st.lists(st.integers(2, 7), min_size=2, max_size=3), st.integers(0, 99))
def test_small_grid_is_covered_before_any_duplicate(value_counts, seed):
    variables = [ts.Integer(1, value_counts[0], log=True)]
    variables += [ts.Integer(0, count - 1) for count in value_counts[1:]]
    grid_size = math.prod(value_counts)
    assert count_distinct_points(variables, grid_size, seed=seed) == grid_size


@pytest.mark.parametrize("max_evaluations", [300, 3000])
def test_large_grid_has_no_duplicates(max_evaluations):
    assert count_distinct_points([ts.Integer(0, 19)] * 4, max_evaluations) == max_evaluations


def collect_points(variables, seed, reload_iteration=None):
    """Returns every point of a search by ask and tell, which continues in a copy at `reload_iteration`."""
    swarm = ts.Swarm(variables, particles=18, iterations=40, seed=seed)
    points = []
    while not swarm.done:
        if swarm.nit == reload_iteration:
            swarm = copy.deepcopy(swarm)
        batch = torch.as_tensor(swarm.ask(), dtype=torch.float64)
        swarm.tell((batch - 3).square().sum(-1))
        points += batch.tolist()
    return points


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(2, 20), st.integers(0, 30), st.sampled_from([50, 4096]), st.integers(0, 99))
def test_hash_table_gives_the_points_of_the_torch_steps(log_maximum, maximum, capacity, seed):
    variables = [ts.Integer(1, log_maximum, log=True), ts.Integer(-2, maximum), ts.Choice([5, 3, 4])]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(deduplication, "_MAX_HASHES", capacity)
        points = collect_points(variables, seed, reload_iteration=25)
        monkeypatch.setattr(allocation, "_create_visited_index", lambda *_: None)
        assert points == collect_points(variables, seed)


def test_fixed_topology_does_not_avoid_duplicates():
    assert count_distinct_points([ts.Integer(0, 19)] * 2, 400, topology="global") < 250
