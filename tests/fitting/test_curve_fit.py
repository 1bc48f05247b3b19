"""`curve_fit` agrees with SciPy, for every form of its arguments."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchswarm as ts
from tests.fitting.models import (
    DECAY_BOUNDS,
    DECAY_TRUTH,
    NOISE,
    TIMES,
    assert_matches_scipy,
    decay,
    fit_with_scipy,
    generate_decays,
    numpy_decay,
)
from torchswarm.fitting import driver


@given(
    seed=st.integers(0, 2**32),
    sample_count=st.integers(6, 100),
    starts=st.sampled_from([None, 1, 5]),
    missing_count=st.integers(0, 2),
)
def test_single_fit_matches_scipy(seed, sample_count, starts, missing_count):
    rng = np.random.default_rng(seed)
    times = rng.permutation(np.linspace(0, 5, sample_count))
    samples = generate_decays(seed=seed, times=times)
    samples[:missing_count] = np.nan
    fit = ts.curve_fit(decay, times, samples, DECAY_BOUNDS, starts=starts, seed=seed)
    assert fit.status is ts.Status.CONVERGED
    assert fit.converged is fit.success is True
    assert_matches_scipy(fit.x, fit.covariance, fit_with_scipy(samples, times=times))
    assert fit.fun == pytest.approx(np.nansum((numpy_decay(times, *fit.x.numpy()) - samples) ** 2))
    assert fit.degrees_of_freedom == sample_count - missing_count - 3
    torch.testing.assert_close(fit.x_stderr, fit.covariance.diagonal().sqrt())


@pytest.mark.parametrize("absolute_sigma", [False, True])
@pytest.mark.parametrize("sigma_shape", [(), (16,), (3, 16), (3, 1)], ids=str)
def test_sigma_matches_scipy(sigma_shape, absolute_sigma):
    samples = generate_decays(3)
    sigma = np.random.default_rng(1).uniform(0.01, 0.1, sigma_shape)
    fit = ts.curve_fit(decay, TIMES, samples, DECAY_BOUNDS, sigma=sigma, absolute_sigma=absolute_sigma)
    for row, row_sigma in enumerate(np.broadcast_to(sigma, samples.shape)):
        expected = fit_with_scipy(samples[row], sigma=row_sigma, absolute_sigma=absolute_sigma)
        assert_matches_scipy(fit.x[row], fit.covariance[row], expected)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_robust_loss_matches_scipy(loss):
    samples = generate_decays()
    samples[[3, 11]] += [1.0, -0.7]
    options = {"loss": loss, "f_scale": 3 * NOISE}
    fit = ts.curve_fit(decay, TIMES, samples, DECAY_BOUNDS, **options)
    assert_matches_scipy(fit.x, fit.covariance, fit_with_scipy(samples, **options))
    expected = scipy.optimize.least_squares(lambda p: numpy_decay(TIMES, *p) - samples, fit.x, **options)
    assert fit.fun == pytest.approx(2 * expected.cost)


def test_poisson_loss_maximizes_the_likelihood():
    counts = np.random.default_rng(0).poisson(numpy_decay(TIMES, 30, 1.5, 0.8))
    assert (counts == 0).any()
    fit = ts.curve_fit(decay, TIMES, counts, [(0, 100), (0.1, 10), (-5, 5)], loss="poisson")

    def compute_deviance(point):
        log_likelihood = scipy.stats.poisson.logpmf(counts, numpy_decay(TIMES, *point))
        return 2 * (scipy.stats.poisson.logpmf(counts, counts) - log_likelihood).sum()

    expected = scipy.optimize.minimize(compute_deviance, [30, 1.5, 0.8], method="Nelder-Mead", tol=1e-9)
    jacobian = scipy.optimize.approx_fprime(expected.x, lambda point: numpy_decay(TIMES, *point))
    information = jacobian.T @ (jacobian / numpy_decay(TIMES, *expected.x)[:, None])
    assert_matches_scipy(fit.x, fit.covariance, (expected.x, np.linalg.inv(information)))
    assert fit.fun == pytest.approx(expected.fun)


def test_intervals_cover_the_truth():
    fit = ts.curve_fit(decay, TIMES, generate_decays(20_000), DECAY_BOUNDS)
    half_widths = scipy.stats.t.ppf(0.975, 13) * fit.x_stderr
    coverage = ((fit.x - torch.tensor(DECAY_TRUTH)).abs() < half_widths).double().mean(0)
    assert ((coverage > 0.94) & (coverage < 0.96)).all()


def test_named_parameters_are_keywords_and_equal_bounds_fix_one():
    samples = generate_decays()
    bounds = {"offset": (0.1, 0.1), "lifetime": ts.Real(1e-3, 1e3, log=True), "amplitude": (0, None)}
    fit = ts.curve_fit(decay, TIMES, samples, bounds, x0={"amplitude": 3})
    expected = fit_with_scipy(samples, lambda t, tau, a: numpy_decay(t, a, tau, 0.1), p0=(1.5, 2))
    assert_matches_scipy([fit.x["lifetime"], fit.x["amplitude"]], fit.covariance[1:, 1:], expected)
    assert (fit.x["offset"], fit.x_stderr["offset"], fit.at_bound["offset"]) == (0.1, 0, False)
    assert not fit.covariance[0].any()


@pytest.mark.parametrize(
    ("bounds", "x0"),
    [
        (None, [1, 3, 0]),
        ([(None, None), (0, None), (None, 1)], None),
        (scipy.optimize.Bounds(0, np.inf), [1, 1, 1]),
        ([(0, 1e6), (0, 1e6), (-1e6, 1e6)], None),
    ],
)
def test_open_and_wide_bounds(bounds, x0):
    samples = generate_decays()
    fit = ts.curve_fit(decay, TIMES, samples, bounds, x0=x0)
    assert_matches_scipy(fit.x, fit.covariance, fit_with_scipy(samples))


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_each_pixel_has_its_own_xdata_bounds_and_x0(convert, monkeypatch):
    monkeypatch.setattr(driver, "_get_chunk_size", lambda problem: 4)
    times = TIMES * np.linspace(0.5, 1, 6).reshape(2, 3, 1)
    samples = generate_decays(2, 3, times=times)
    bounds = np.tile(np.array(DECAY_BOUNDS), (2, 3, 1, 1))
    bounds[1, 2, 1] = (2, 3)
    x0 = np.array([[[1, 1, 0]], [[3, np.nan, 0]]])
    fit = ts.curve_fit(decay, convert(times), convert(samples), convert(bounds), x0=convert(x0))
    assert fit.covariance.shape == (2, 3, 3, 3)
    assert fit.fun.shape == fit.status.shape == fit.converged.shape == (2, 3)
    assert fit.at_bound.nonzero().tolist() == [[1, 2, 1]]
    assert fit.x[1, 2, 1] == 2
    for pixel in [(0, 0), (0, 2), (1, 1)]:
        expected = fit_with_scipy(samples[pixel], times=times[pixel])
        assert_matches_scipy(fit.x[pixel], fit.covariance[pixel], expected)


@pytest.mark.parametrize("fit_count", [2, 5])
@pytest.mark.parametrize("is_shared", [True, False])
def test_several_predictors(fit_count, is_shared):
    """With two fits, the two shared predictors have the shape of `ydata`."""

    def predict_plane(predictors, x_slope, y_slope, offset):
        x, y = predictors
        return x_slope * x + y_slope * y + offset

    predictors = np.random.default_rng(0).random((2, 16) if is_shared else (2, fit_count, 16))
    truth = np.random.default_rng(1).random((fit_count, 3))
    samples = predict_plane(predictors, *truth.T[..., None])
    fit = ts.curve_fit(predict_plane, tuple(predictors), samples, [(-5, 5)] * 3)
    np.testing.assert_allclose(fit.x, truth, atol=1e-10)


def test_integer_stack_is_read_from_a_memory_map(tmp_path):
    frames = np.moveaxis(generate_decays(2, 3) * 1000 + 1000, -1, 0).astype(">u2")
    np.save(tmp_path / "frames.npy", frames)
    stack = np.moveaxis(np.load(tmp_path / "frames.npy", mmap_mode="r"), 0, -1)[::-1]
    bounds = [(0, 5000), (0.1, 10), (0, 2000)]
    fit = ts.curve_fit(decay, TIMES, stack, bounds)
    assert torch.equal(fit.x, ts.curve_fit(decay, TIMES, stack.astype(float), bounds).x)


def test_float32():
    samples = generate_decays(50)
    fit = ts.curve_fit(decay, TIMES, samples, DECAY_BOUNDS, dtype="float32")
    expected = ts.curve_fit(decay, TIMES, samples, DECAY_BOUNDS)
    assert fit.success
    assert fit.x.dtype == fit.covariance.dtype == torch.float32
    assert ((fit.x - expected.x).abs() < 0.02 * expected.x_stderr).all()
    torch.testing.assert_close(fit.x_stderr.double(), expected.x_stderr, rtol=0.01, atol=0)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_units_do_not_matter(scale):
    samples = generate_decays()
    units = np.array([scale, 1 / scale, scale])
    fit = ts.curve_fit(decay, TIMES / scale, samples * scale, np.array(DECAY_BOUNDS) * units[:, None])
    assert_matches_scipy(
        fit.x.numpy() / units, fit.covariance.numpy() / np.outer(units, units), fit_with_scipy(samples)
    )


def test_progress_bar_counts_fits(capsys):
    ts.curve_fit(decay, TIMES, generate_decays(7), DECAY_BOUNDS, progress=True)
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"ydata": generate_decays(5).T},
            r"returned shape \[16\]; expected \[5\].*ydata has shape \[16, 5\]",
        ),
        ({"ydata": np.empty((0, 16))}, r"ydata has shape \[0, 16\]"),
        ({"ydata": [[1, 2], [3]]}, "ydata must be a regular array"),
        ({"ydata": np.ones(16, complex)}, "real numbers"),
        ({"xdata": np.ones((4, 16))}, r"returned shape \[4, 16\]"),
        ({"sigma": np.ones(5)}, r"sigma has shape \[5\], which does not broadcast to \[3, 16\]"),
        ({"sigma": 0}, "sigma has the value 0"),
        ({"sigma": 1, "loss": "poisson"}, "sigma must be None"),
        ({"loss": "l1"}, "loss='l1' must be one of"),
        ({"f_scale": 0}, "f_scale=0 must be positive"),
        ({"starts": 0}, "starts=0"),
        ({"x0": [1, 1]}, "expected 3 parameters"),
        ({"x0": [1, 20, 0]}, r"value 20.0 for parameter 1.*\(0.1, 10.0\)"),
        ({"x0": np.ones((4, 3))}, r"x0 has shape \[4, 3\]"),
        ({"x0": {"amplitude": 1}}, "bounds must be a dict"),
        ({"bounds": None}, "needs an initial point"),
        ({"bounds": ([0, 0, 0], [5, 5, 5])}, r"list\(zip\(lows, highs\)\)"),
        ({"bounds": [(0, 5), (2, 1), (0, 1)]}, r"\(2.0, 1.0\) of parameter 1"),
        ({"bounds": [(0, 5), (0, math.nan), (0, 1)]}, "of parameter 1"),
        ({"bounds": [(0, 5), ts.Integer(1, 9), (0, 1)]}, "parameter 1 must be a .* pair or a Real"),
        ({"bounds": np.tile(DECAY_BOUNDS, (4, 1, 1))}, r"bounds has shape \[4, 3\]"),
        ({"bounds": [(0, 5)] * 4}, "takes 4 positional arguments but 5"),
        ({"model": lambda t, a, b, c: None}, "must return an array"),
        ({"model": 3}, "model must be callable"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    defaults = {"model": decay, "xdata": TIMES, "ydata": generate_decays(3), "bounds": DECAY_BOUNDS}
    with pytest.raises((ValueError, TypeError), match=message):
        ts.curve_fit(**defaults | arguments)
