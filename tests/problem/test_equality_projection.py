"""Noise together with nonlinear equalities."""

import pytest
import torch
from scipy.optimize import LinearConstraint, NonlinearConstraint

import torchswarm as ts

CIRCLE = NonlinearConstraint(lambda x: x @ x, 1, 1, jac=lambda x: 2 * x)


@pytest.mark.parametrize(
    ("dim", "equalities", "expected"),
    [
        (2, lambda x: (x**2).sum(-1) - 1, -(2**0.5)),
        (3, [CIRCLE, LinearConstraint([0, 0, 1], 0.6, 0.6)], 0.6 - 0.8 * 2**0.5),
    ],
)
def test_noisy_sum_on_a_circle(dim, equalities, expected):
    generator = torch.Generator().manual_seed(0)
    result = ts.minimize(
        lambda x: x.sum(-1) + 0.1 * torch.randn(len(x), generator=generator),
        [(-2, 2)] * dim,
        equalities=equalities,
        noisy=True,
        runs=4,
        max_evaluations=1000,
    )
    assert result.success
    assert ((result.x**2).sum(-1) - 1).abs().max() <= 1e-6
    assert (result.x.sum(-1) < expected + 0.05).all()
