"""Integers that switch real variables on and off, beside an enumeration of all their values."""

import itertools

import numpy as np
import pytest
import scipy.optimize
import torch
from scipy.optimize import LinearConstraint

import torchswarm as ts

IDENTITY = np.eye(10)
AS_FUNCTIONS = {
    "constraints": lambda x: x[:, :10].abs() - 3 * x[:, 10:],
    "equalities": lambda x: x[:, 10:].sum(-1) - 3,
}
AS_MATRICES = {
    "constraints": [
        LinearConstraint(np.block([[IDENTITY, -3 * IDENTITY], [-IDENTITY, -3 * IDENTITY]]), ub=0),
        LinearConstraint([0] * 10 + [1] * 10, 3, 3),
    ]
}


@pytest.mark.parametrize("constraints", [AS_FUNCTIONS, AS_MATRICES])
@pytest.mark.parametrize("noise_std", [0, 2])
def test_regression_finds_the_best_three_columns(constraints, noise_std):
    generator = np.random.default_rng(5)
    columns = generator.normal(size=(40, 10))
    target = columns[:, [1, 4, 8]] @ [2, -1, 1.5] + noise_std * generator.normal(size=40)
    expected = min(
        2 * scipy.optimize.lsq_linear(columns[:, subset], target, (-3, 3), method="bvls").cost
        for subset in itertools.combinations(range(10), 3)
    )
    result = ts.minimize(
        lambda x: (x[:, :10] @ torch.from_numpy(columns.T) - torch.from_numpy(target)).square().sum(-1),
        [(-3, 3)] * 10 + [(0, 1)] * 10,
        integers=list(range(10, 20)),
        max_evaluations=15_000,
        runs=3,
        target=expected + 1e-6,
        **constraints,
    )
    assert result.success
    assert (result.x[:, :10].count_nonzero(1) == 3).all()
