"""The benchmark functions, and the validation of `Formula`."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.objectives.functions import FUNCTIONS

EXPECTED_VALUES = {  # at (1, −2, 0.5)
    "sphere": 5.25,
    "schwefel_2_21": 2,
    "schwefel_2_22": 4.5,
    "rastrigin": 25.25,
    "griewank": 1 + 5.25 / 4000 - math.cos(1) * math.cos(2 / 2**0.5) * math.cos(0.5 / 3**0.5),
    "schwefel": 3 * 418.9828872724337 - math.sin(1) + 2 * math.sin(2**0.5) - 0.5 * math.sin(0.5**0.5),
    "ackley": 20 + math.e - 20 * math.exp(-0.2 * 1.75**0.5) - math.exp(1 / 3),
    "rosenbrock": 900 + 1225 + 9,
    "ellipsoid": 1 + 4e3 + 0.25e6,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_at_a_known_point_and_at_the_optimum(name):
    function = FUNCTIONS[name]
    assert float(function([1, -2, 0.5])) == pytest.approx(EXPECTED_VALUES[name], rel=1e-13)
    transformed = function.shifted(7, seed=1).rotated(7, seed=2)
    assert float(function([function.argmin] * 7)) == pytest.approx(0, abs=1e-11)
    assert float(transformed(transformed.optimum)) == pytest.approx(0, abs=1e-11)


@pytest.mark.parametrize("name", FUNCTIONS)
@given(dim=st.integers(2, 70), seed=st.integers(0, 99), shift=st.booleans(), rotate=st.booleans())
def test_fused_matches_eager_and_exceeds_the_minimum(name, dim, seed, shift, rotate):
    function = FUNCTIONS[name]
    if shift:
        function = function.shifted(dim, seed)
    if rotate:
        function = function.rotated(dim, seed)
    points = torch.empty(3, 5, dim, dtype=torch.float64).uniform_(
        *function.box, generator=torch.Generator().manual_seed(seed)
    )
    torch.testing.assert_close(function(points), function.reference(points), rtol=1e-9, atol=0)
    assert function(points).min() > 0
    assert function(points[1, 2]) == function(points)[1, 2]


def test_strided_empty_half_nan_and_differentiable_inputs():
    function = ts.functions.rastrigin
    points = torch.arange(12.0).view(3, 4) / 7
    torch.testing.assert_close(function(points.T), function.reference(points.T))
    torch.testing.assert_close(torch.vmap(function)(points), function(points))
    assert function(torch.empty(0, 4)).shape == (0,)
    assert function(points.half()).dtype == torch.float16
    assert function([[math.nan, 0], [1, 2]]).isnan().tolist() == [True, False]
    assert ts.functions.schwefel_2_21([1, math.nan, 2]).isnan()
    assert pickle.loads(pickle.dumps(function))(points).equal(function(points))
    assert torch.autograd.grad(ts.functions.sphere(points.requires_grad_()).sum(), points)[0].equal(
        2 * points
    )


def test_in_place_term_does_not_modify_the_input():
    def increment_in_place(x):
        x += 1
        return x

    points = torch.zeros(3)
    assert ts.Formula(increment_in_place)(points) == ts.Formula(increment_in_place).reference(points) == 3
    assert not points.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.functions.sphere.shifted(3)(torch.ones(4)), "3 dimensions, not 4"),
        (lambda: ts.minimize(ts.functions.sphere.rotated(3), [(0, 1)] * 5), "3 dimensions, not 5"),
        (lambda: ts.functions.sphere.shifted(3).rotated(4), r"rotation must have shape \[3, 3\]"),
        (lambda: ts.functions.rosenbrock([1.0]), "2 or more"),
        (lambda: ts.Formula(torch.abs, "mean"), "reduce='mean'"),
        (lambda: ts.Formula(torch.abs, ("sum", "max")), "finish"),
        (lambda: ts.Formula(torch.abs).shifted(2), "no box"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
