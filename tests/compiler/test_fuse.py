"""Compares `ts.fuse` with eager torch."""

import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from tests.compiler.objectives import OBJECTIVES

BOUNDS = [(-5, 5)] * 3
F64 = torch.float64


def draw_points(*shape):
    return torch.randn(shape, dtype=F64, generator=torch.Generator().manual_seed(0))


def assert_kernel_matches_eager(fused, points):
    fused.traces.is_trusted = True  # so that no fallback hides a wrong kernel
    assert fused.get_program(points.shape[-1], points.dtype, "llvm")
    torch.testing.assert_close(fused(points), fused.reference(points), equal_nan=True)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_objective_is_fused_and_independent_of_batch(name):
    fused = ts.fuse(OBJECTIVES[name])
    points = draw_points(301, 6)
    assert_kernel_matches_eager(fused, points)
    assert fused(points)[17].equal(fused(points[17]))
    assert fused(points[:0]).shape == (0,)


@pytest.mark.parametrize("dim", [1, 2, 15, 16, 17, 263, 269, 3000])
def test_kernel_matches_eager_in_any_dimension(dim):
    matrix = draw_points(dim, 5)
    fused = ts.fuse(lambda x: (x @ matrix).square().sum(1) + x.amin(1) * x[:, -1])
    assert_kernel_matches_eager(fused, draw_points(dim, dim)[:40])


def scale_last_column(x):
    result = x.contiguous().clone()
    result[:, -1].mul_(3)
    return result


TRANSFORMS = {
    "transpose": lambda x: x.transpose(1, -1),
    "strided slice": lambda x: x[..., ::2],
    "tail": lambda x: x[:, x.shape[1] // 2 :],
    "flatten": lambda x: x.flatten(1),
    "expand": lambda x: x[..., None].expand(*x.shape, 2),
    "sum": lambda x: x.sum(1, keepdim=True),
    "subtract maximum": lambda x: x - x.amax(-1, keepdim=True),
    "sine": lambda x: x.sin(),
    "concatenate": lambda x: torch.cat([x, x[:, :1] * 2], 1),
    "write": scale_last_column,
}


@given(st.lists(st.sampled_from(list(TRANSFORMS)), min_size=2, max_size=5))
def test_chain_of_views_reductions_and_writes_matches_eager(names):
    def apply_transforms(points):
        values = points.view(-1, 2, 3, 4)
        for name in names:
            values = TRANSFORMS[name](values)
        values = values.flatten(1)
        return (values * torch.arange(1, values.shape[1] + 1)).sum(1)

    assert_kernel_matches_eager(ts.fuse(apply_transforms), draw_points(19, 24))


def test_nan_and_out_of_range_index_affect_only_their_point():
    table = draw_points(4)
    points = torch.tensor([[0.0, 1], [math.nan, 1], [1, 7]], dtype=F64)
    costs = ts.fuse(lambda x: x.amax(1) + table[x[:, 1].long()])(points)
    assert costs.isnan().tolist() == [False, True, True]


def test_constant_index_out_of_range_raises_index_error():
    with pytest.raises(IndexError):
        ts.fuse(lambda x: x[:, [5]].sum(-1))(draw_points(4, 3))


def test_extreme_arguments_match_eager():
    points = torch.tensor(
        [[1e200, 2], [0, 0], [-3, math.inf], [7, -2], [-6, 3], [math.inf, math.inf]], dtype=F64
    )
    assert_kernel_matches_eager(ts.fuse(lambda x: torch.hypot(x[:, 0], x[:, 1])), points)
    assert_kernel_matches_eager(ts.fuse(lambda x: x[:, 0] // x[:, 1]), points[2:5])


def test_term_that_reduces_coordinates_is_rejected_for_square_batch():
    with pytest.raises(ValueError, match="a term per coordinate"):
        ts.minimize(ts.Formula(lambda x: (x**2).sum(-1)), BOUNDS, particles=3, iterations=2)


def test_traced_argument_passes_is_tensor():
    assert ts.Formula(lambda x: x if torch.is_tensor(x) else -x)(torch.ones(3)) == 3


def test_unfusible_function_is_called_like_plain_function(caplog):
    calls = []

    def count_calls(x):
        calls.append(1)
        return (x**2).sum(1)

    def add_rare_noise(x):
        return x.sum(1) + (random.random() < 1e-9)

    for function in (count_calls, add_rare_noise, lambda x: np.sum(x**2, axis=1)):
        assert ts.minimize(ts.fuse(function), BOUNDS, iterations=50).success
    assert len(calls) >= 50
    assert "outside itself" in caplog.text
    assert "random numbers outside torch" in caplog.text
    with pytest.raises(ValueError, match="vectorized=False"):
        ts.minimize(ts.fuse(lambda x: sum(x**2)), [(-1, 1)] * 40)


def test_fusing_composed_function_changes_search_only_by_rounding():
    def compute_cost(x):
        return ts.functions.sphere(x - 1) + x[:, 0].abs()

    actual = ts.minimize(ts.fuse(compute_cost), BOUNDS, iterations=20, topology="local")
    expected = ts.minimize(compute_cost, BOUNDS, iterations=20, topology="local")
    assert ts.fuse(compute_cost).get_program(3, F64, "llvm")
    torch.testing.assert_close(actual.x, expected.x)


def test_fused_function_can_be_pickled():
    point = draw_points(3)
    expected = ts.functions.rastrigin(point)
    assert pickle.loads(pickle.dumps(ts.functions.rastrigin))(point) == expected


def test_threads_can_share_fused_function():
    fused = ts.fuse(OBJECTIVES["least squares"])
    batches = [draw_points(500 + k, 6) * k for k in range(4)]
    expected_costs = [fused(batch) for batch in batches]

    def is_repeatable(batch, expected):
        return all(fused(batch).equal(expected) for _ in range(200))

    with ThreadPoolExecutor(len(batches)) as pool:
        assert list(pool.map(is_repeatable, batches, expected_costs)) == [True] * 4
