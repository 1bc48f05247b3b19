"""A fit that fails, or a parameter that the data do not determine, is flagged and gets no error bar."""

import numpy as np
import pytest
import torch

import torchswarm as ts
from tests.fitting.models import DECAY_BOUNDS, TIMES, decay, fit_with_scipy, generate_decays, numpy_decay


@pytest.fixture(params=["llvm", "eager"], autouse=True)
def backend(request):
    with ts.use_backend(request.param):
        yield


def test_bad_rows_affect_only_their_own_fits():
    samples = generate_decays(7)
    sigma = np.ones_like(samples)
    expected = ts.curve_fit(decay, TIMES, samples, DECAY_BOUNDS, sigma=sigma)
    samples[1] = np.nan
    samples[2, 5] = np.inf
    samples[3, 2:] = np.nan
    sigma[4, 0] = 0
    samples[5] = 1e200
    fit = ts.curve_fit(decay, TIMES, samples, DECAY_BOUNDS, sigma=sigma)
    assert [ts.Status(code).name for code in fit.status.tolist()] == [
        *("CONVERGED", "UNDERDETERMINED", "NOT_FINITE", "UNDERDETERMINED", "NOT_FINITE", "NOT_FINITE"),
        "CONVERGED",
    ]
    assert not fit.success
    assert fit.x[[1, 2, 4, 5]].isnan().all()
    assert fit.x_stderr[1:6].isnan().all()
    torch.testing.assert_close(fit.x[[0, 6]], expected.x[[0, 6]], rtol=1e-12, atol=0)


def test_parameter_on_a_bound_has_no_error_bar():
    samples = generate_decays()
    fit = ts.curve_fit(decay, TIMES, samples, [(0, 5), (0.1, 10), (0.2, 1)])
    expected_x, expected_covariance = fit_with_scipy(samples, p0=(2, 1, 0.3), bounds=([0, 0.1, 0.2], 10))
    assert fit.converged
    assert fit.at_bound.tolist() == [False, False, True]
    np.testing.assert_allclose(fit.x, expected_x, rtol=1e-5)
    np.testing.assert_allclose(fit.covariance[:2, :2], expected_covariance[:2, :2], rtol=1e-4)
    assert fit.x_stderr[2].isnan()
    assert fit.covariance[2].isnan().all()


def test_aliased_parameters_are_not_identifiable():
    samples = 2 * TIMES + generate_decays()
    fit = ts.curve_fit(lambda t, a, b, offset: a * b * t + offset, TIMES, samples, [(0.1, 5)] * 3)
    (slope, offset), covariance = np.polyfit(TIMES, samples, 1, cov="unscaled")
    assert fit.identifiable.tolist() == [False, False, True]
    assert fit.x_stderr[:2].isnan().all()
    assert (fit.x[0] * fit.x[1], fit.x[2]) == pytest.approx((slope, offset), rel=1e-5)
    assert fit.x_stderr[2] == pytest.approx((covariance[1, 1] * fit.fun / fit.degrees_of_freedom) ** 0.5)


@pytest.mark.parametrize("min_amplitude", [0, -5])
def test_lifetime_of_a_constant_signal_is_not_identifiable(min_amplitude):
    fit = ts.curve_fit(decay, TIMES, np.full(16, 0.3), [(min_amplitude, 5), *DECAY_BOUNDS[1:]])
    assert fit.fun < 1e-25
    assert not fit.identifiable[1]
    assert fit.x_stderr[1].isnan()


def test_noise_is_unknown_without_degrees_of_freedom():
    samples = numpy_decay(TIMES[:3], 2, 1.5, 0.1)
    assert ts.curve_fit(decay, TIMES[:3], samples, DECAY_BOUNDS).x_stderr.isnan().all()
    assert (
        ts.curve_fit(decay, TIMES[:3], samples, DECAY_BOUNDS, absolute_sigma=True).x_stderr.isfinite().all()
    )


def test_evaluation_limit_is_reported():
    fit = ts.curve_fit(decay, TIMES, generate_decays(), DECAY_BOUNDS, starts=1, max_nfev=2)
    assert (fit.status, fit.converged, fit.nfev) == (ts.Status.BUDGET_EXHAUSTED, False, 2)
    assert fit.x_stderr.isnan().all()


def test_invalid_bounds_of_one_fit_affect_only_that_fit():
    bounds = np.tile(DECAY_BOUNDS, (3, 1, 1))
    bounds[0, 0, 1] = np.nan
    bounds[1, 1] = (3, 2)
    fit = ts.curve_fit(decay, TIMES, generate_decays(3), bounds)
    assert fit.status.tolist() == [ts.Status.NOT_FINITE, ts.Status.NOT_FINITE, ts.Status.CONVERGED]
