"""Checks the active set against the inverse of a Hessian's block and SciPy's bounded least squares."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

import torchswarm as ts
from torchswarm.swarm.moves.active_set import decouple_active_variables

DIMENSION = 8


@given(st.integers(0, 2**32), st.permutations(range(DIMENSION)), st.integers(1, DIMENSION - 1))
def test_decoupling_keeps_inverse_hessian_of_free_variables(seed, activation_order, active_count):
    generator = torch.Generator().manual_seed(seed)
    factor = torch.randn(DIMENSION, DIMENSION, dtype=torch.float64, generator=generator)
    hessian = (factor.T @ factor).inverse()
    is_active = torch.zeros(DIMENSION, dtype=torch.bool)
    for variable in activation_order[:active_count]:
        is_active[variable] = True
        factor = decouple_active_variables(factor, is_active)

    is_free = ~is_active
    inverse_hessian = factor.T @ factor
    expected = hessian[is_free][:, is_free].inverse()
    torch.testing.assert_close(inverse_hessian[is_free][:, is_free], expected, rtol=1e-6, atol=1e-6)
    assert (factor[is_free][:, is_active] == 0).all()
    assert torch.equal(factor[is_active] > 0, torch.eye(DIMENSION, dtype=torch.bool)[is_active])
    assert torch.equal(decouple_active_variables(factor, is_active), factor)


@pytest.mark.parametrize("half_width", [5.0, 2.0], ids=["interior", "on bounds"])
@pytest.mark.parametrize("particle_count", [4, 9, 20])
def test_all_runs_solve_ill_conditioned_bounded_least_squares(half_width, particle_count):
    rng = np.random.default_rng(particle_count)
    rotation = np.linalg.qr(rng.normal(size=(DIMENSION, DIMENSION)))[0]
    matrix = rotation * np.logspace(0, 3, DIMENSION)
    target = rng.uniform(-4, 4, DIMENSION) @ matrix
    expected = lsq_linear(matrix.T, target, (-half_width, half_width), method="bvls")
    result = ts.minimize(
        lambda x: (x @ torch.from_numpy(matrix) - torch.from_numpy(target)).square().sum(-1),
        [(-half_width, half_width)] * DIMENSION,
        move=ts.moves.QuasiNewton(),
        particles=particle_count,
        iterations=400,
        runs=32,
        seed=0,
    )
    assert result.fun.numpy() == pytest.approx(2 * expected.cost, rel=1e-9, abs=1e-8)
    assert (result.x - torch.from_numpy(expected.x)).abs().max() < 1e-4
