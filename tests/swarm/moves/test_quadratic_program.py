"""Checks the dual method against an enumeration of all active sets."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchswarm.swarm.moves.quadratic_program import QuadraticProgram


def solve_by_enumeration(hessian, gradient, rows, lower_limits, upper_limits):
    """Returns the best feasible point among the minimizers for all active sets."""
    dimension = len(gradient)
    feasible_points = []
    for sides in itertools.product((0, -1, 1), repeat=len(rows)):
        active = np.flatnonzero(sides)
        if len(active) > dimension:
            continue
        kkt_matrix = np.block(
            [[hessian, rows[active].T], [rows[active], np.zeros((len(active), len(active)))]]
        )
        active_limits = np.where(np.array(sides) > 0, upper_limits, lower_limits)[active]
        x = np.linalg.lstsq(kkt_matrix, np.append(-gradient, active_limits))[0][:dimension]
        if ((rows @ x >= lower_limits - 1e-9) & (rows @ x <= upper_limits + 1e-9)).all():
            feasible_points.append(x)
    return min(feasible_points, key=lambda x: gradient @ x + x @ hessian @ x / 2)


@given(st.integers(0, 2**32), st.integers(1, 3))
def test_solution_matches_enumeration(seed, dimension):
    rng = np.random.default_rng(seed)
    hessian_root = rng.normal(size=(dimension, dimension))
    hessian = hessian_root @ hessian_root.T + 0.1 * np.eye(dimension)
    gradient = 3 * rng.normal(size=dimension)
    rows = np.vstack([np.eye(dimension), rng.normal(size=(3, dimension))])
    if seed % 2:
        rows[-1] = 2 * rows[-2]  # linearly dependent rows
    feasible_values = rows @ rng.normal(size=dimension)
    lower_limits = feasible_values - rng.random(len(rows))
    upper_limits = feasible_values + rng.random(len(rows))

    scaled_rows = rows @ np.linalg.inv(hessian)
    arguments = (scaled_rows @ rows.T, -scaled_rows @ gradient, lower_limits, upper_limits)
    program = QuadraticProgram.from_gram_matrix(*map(torch.from_numpy, arguments))
    for _ in range(4 * len(rows)):
        program, is_solved = program.take_pivot_step()
    assert is_solved
    expected = solve_by_enumeration(hessian, gradient, rows, lower_limits, upper_limits)
    assert program.values[:dimension].numpy() == pytest.approx(expected)
