"""The archive of non-dominated points, with moocore as the oracle."""

import moocore
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts


def tell_batches(batches, front_size, violations=None):
    """Returns the result after a swarm is told `batches` [iterations, particles, objectives]."""
    iterations, particles, objectives = batches.shape
    swarm = ts.Swarm(
        [(0, 1)] * 3, objectives=objectives, particles=particles, iterations=iterations, front_size=front_size
    )
    for index, values in enumerate(batches):
        swarm.ask()
        swarm.tell(values, None if violations is None else violations[index])
    return swarm.result


def to_set(values):
    return set(map(tuple, np.asarray(values).tolist()))


def draw_sphere_points(seed, *shape):
    points = np.abs(np.random.default_rng(seed).normal(size=shape))
    return points / np.linalg.norm(points, axis=-1, keepdims=True)


@given(seed=st.integers(0, 999), objectives=st.integers(2, 3))
def test_archive_with_room_holds_each_feasible_non_dominated_value_once(seed, objectives):
    rng = np.random.default_rng(seed)
    batches = rng.integers(0, 6, (3, 50, objectives)).astype(float)  # with many ties
    batches[rng.random(batches.shape) < 0.05] = rng.choice([np.nan, np.inf, -np.inf])
    violations = batches.sum(-1) % 3 - 1
    result = tell_batches(batches, 40, np.nan_to_num(violations))
    usable = batches[np.isfinite(batches).all(-1) & (violations <= 0)]
    assert sorted(map(tuple, result.fun.tolist())) == sorted(to_set(moocore.filter_dominated(usable)))


@given(seed=st.integers(0, 999))
def test_two_objectives_drop_the_least_hypervolume_contributors(seed):
    batches = draw_sphere_points(seed, 1, 20, 2) * [1e-5, 1e7]
    expected = batches[0]
    reference = expected.min(0) + 1.1 * np.ptp(expected, axis=0)
    while len(expected) > 12:
        expected = np.delete(expected, moocore.hv_contributions(expected, ref=reference).argmin(), 0)
    assert to_set(tell_batches(batches, 12).fun) == to_set(expected)


def test_three_objectives_keep_nearly_the_hypervolume_of_exact_selection():
    batches = draw_sphere_points(0, 20, 20, 3)
    expected = np.empty((0, 3))
    for values in batches:
        expected = np.concatenate([expected, values])
        while len(expected) > 30:
            expected = np.delete(expected, moocore.hv_contributions(expected, ref=1.1).argmin(), 0)
    actual = tell_batches(batches, 30).fun.numpy()
    assert len(actual) == 30
    assert moocore.hypervolume(actual, ref=1.1) > 0.99 * moocore.hypervolume(expected, ref=1.1)


@pytest.mark.parametrize("outlier", [1e12, 1e308])
def test_outlier_does_not_collapse_the_front(outlier):
    first = np.linspace(0, 1, 120)
    batches = np.stack([first, 1 - first], -1).reshape(1, 120, 2)
    batches[0, 0, 1] = outlier
    values = tell_batches(batches, 60).fun
    assert len(values) == 60
    assert values[:, 0].diff().max() < 0.05


def test_least_infeasible_points_are_reported_as_a_failure():
    batches = draw_sphere_points(1, 2, 5, 2)
    violations = np.array([[5, 4, 3, 2, 9], [2, 7, 7, 7, 7]], float)
    result = tell_batches(batches, 12, violations)
    assert to_set(result.fun) == to_set([batches[0, 3], batches[1, 0]])
    assert (result.success, result.violation, result.status) == (False, 2, ts.Status.INFEASIBLE)


def test_front_is_empty_without_finite_values():
    result = tell_batches(np.full((3, 5, 2), np.nan), 12)
    assert result.x.shape == (0, 3)
    assert result.fun.shape == torch.Size((0, 2))
    assert result.status == ts.Status.NOT_FINITE
