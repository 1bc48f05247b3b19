"""The generated objectives and their variants, whose minimum must be 0."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from torchswarm.problem.batch import PointBatch
from torchswarm.problem.problem import build_problem
from torchswarm.training.problems.function_variants import ConstrainedFunction, draw_discrete_function
from torchswarm.training.problems.synthetic_functions import draw_bounds, draw_function

SEEDS = st.integers(0, 2**32)


def draw_uniform_points(bounds):
    low, high = bounds
    fractions = torch.rand(200, len(low), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return low.lerp(high, fractions)


@given(SEEDS, st.sampled_from([1, 2, 7, 120]))
def test_function_has_minimum_zero_within_bounds(seed, dim):
    rng = np.random.default_rng(seed)
    bounds = draw_bounds(rng, dim)
    function = draw_function(rng, bounds)

    low, high = bounds
    assert ((low <= function.optimum) & (function.optimum <= high)).all()
    assert 0 <= function(function.optimum[None]) < 1e-14
    assert function(draw_uniform_points(bounds)).min() >= 0


def test_constrained_function_is_positive_at_feasible_points():
    feasible_costs = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        bounds = draw_bounds(rng, 6)
        function = ConstrainedFunction(rng, bounds)
        problem = function.add_constraints(build_problem(function, torch.stack(bounds, 1)))
        if problem.linear_equalities is not None:  # random points never satisfy equalities
            continue
        points = draw_uniform_points(bounds)
        values = problem.constraints.evaluate(PointBatch(points, None), None)
        if values.equalities is None:
            is_feasible = values.inequalities.amax(1) <= 0
            feasible_costs += function(points)[is_feasible].tolist()
    assert 0 < len(feasible_costs) < 800
    assert min(feasible_costs) > 0


@given(SEEDS)
def test_discrete_function_has_minimum_zero_at_valid_point(seed):
    function, variables = draw_discrete_function(np.random.default_rng(seed), 5)
    optimum = function.continuous_function.optimum.clone()
    for index, variable in enumerate(variables):
        if isinstance(variable, ts.Choice):
            optimum[index] = (function.choice_values[index] == optimum[index]).nonzero()[0]
            assert optimum[index] < len(variable.values)
    assert 0 <= function(optimum[None]) < 1e-14
