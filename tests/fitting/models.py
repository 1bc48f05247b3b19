"""Models and data that the tests share, so that they also share compiled kernels."""

import numpy as np
import scipy.optimize
import torch

TIMES = np.linspace(0, 8, 16)
DECAY_BOUNDS = [(0, 5), (0.1, 10), (-1, 1)]
DECAY_TRUTH = (2.0, 1.5, 0.1)
NOISE = 0.02


def decay(t, amplitude, lifetime, offset):
    return amplitude * torch.exp(-t / lifetime) + offset


def numpy_decay(t, amplitude, lifetime, offset):
    return amplitude * np.exp(-t / lifetime) + offset


def generate_decays(*batch_shape, seed=0, times=TIMES):
    noise = np.random.default_rng(seed).normal(0, NOISE, (*batch_shape, times.shape[-1]))
    return numpy_decay(times, *DECAY_TRUTH) + noise


def fit_with_scipy(samples, model=numpy_decay, times=TIMES, p0=DECAY_TRUTH, **options):
    """Returns the parameters and the covariance, to a tight tolerance."""
    tolerances = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}
    return scipy.optimize.curve_fit(
        model, times, samples, p0, method="trf", jac="3-point", nan_policy="omit", **tolerances, **options
    )


def assert_matches_scipy(x, covariance, expected, tolerance=1e-3):
    """The differences must be below `tolerance` times SciPy's standard errors."""
    expected_x, expected_covariance = expected
    errors = np.sqrt(np.diag(expected_covariance))
    np.testing.assert_allclose((np.asarray(x) - expected_x) / errors, 0, atol=tolerance)
    differences = np.asarray(covariance) - expected_covariance
    np.testing.assert_allclose(differences / np.outer(errors, errors), 0, atol=tolerance)
