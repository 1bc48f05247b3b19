"""`least_squares` calls its function as `minimize` does, and gives the results of `curve_fit`."""

import numpy as np
import pytest
import torch

import torchswarm as ts
from tests.fitting.models import (
    DECAY_BOUNDS,
    TIMES,
    assert_matches_scipy,
    decay,
    fit_with_scipy,
    generate_decays,
    numpy_decay,
)

TIME_TENSOR = torch.from_numpy(TIMES)


def compute_residuals(points, samples):
    return decay(TIME_TENSOR, *points[..., None].unbind(-2)) - samples[:, None]


def compute_numpy_residuals(points, samples):
    return numpy_decay(TIMES, *np.moveaxis(points[..., None], -2, 0)) - samples[:, None]


@pytest.mark.parametrize(
    ("residuals", "vectorized"),
    [
        (compute_residuals, True),
        (ts.fuse(compute_residuals), True),
        (compute_numpy_residuals, True),
        (lambda point, samples: decay(TIME_TENSOR, *point) - samples, False),
        (lambda point, samples: numpy_decay(TIMES, *point) - samples, False),
    ],
)
def test_each_row_of_data_is_a_fit(residuals, vectorized, caplog):
    samples = generate_decays(3)
    samples[1, 2] = np.nan
    fit = ts.least_squares(residuals, DECAY_BOUNDS, data=samples, vectorized=vectorized)
    assert not caplog.records
    assert fit.degrees_of_freedom.tolist() == [13, 12, 13]
    for row in range(3):
        assert_matches_scipy(fit.x[row], fit.covariance[row], fit_with_scipy(samples[row]))


def test_named_parameters_and_a_dict_of_data():
    def compute_named_residuals(points, data):
        columns = {name: column[..., None] for name, column in points.items()}
        times = data["step"][:, None] * TIME_TENSOR[1]
        return decay(times, **columns) - data["samples"][:, None]

    samples = generate_decays(2)
    data = {"step": np.tile(np.arange(16), (2, 1)), "samples": samples}
    bounds = dict(zip(("amplitude", "lifetime", "offset"), DECAY_BOUNDS, strict=True))
    fit = ts.least_squares(compute_named_residuals, bounds, data=data, sigma=0.5, absolute_sigma=True)
    expected = fit_with_scipy(samples[1], sigma=np.full(16, 0.5), absolute_sigma=True)
    assert_matches_scipy([column[1] for column in fit.x.values()], fit.covariance[1], expected)


@pytest.mark.parametrize("dimension", [3, 25])
def test_rosenbrock_without_data(dimension):
    def compute_rosenbrock_residuals(x):
        return torch.cat([10 * (x[:, 1:] - x[:, :-1] ** 2), 1 - x[:, :-1]], 1)

    fit = ts.least_squares(compute_rosenbrock_residuals, [(-2, 2)] * dimension)
    assert fit.converged is True
    assert fit.x.tolist() == pytest.approx([1] * dimension, abs=1e-10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"residuals": lambda x: x.sum(-1)}, r"returned shape \[1\] .* expected \[1, residuals\]"),
        ({"residuals": lambda x: x.sum(), "vectorized": False}, r"returned shape \[\] for one point"),
        ({"data": (np.ones((2, 16)), np.ones(3))}, "data must have a row for each fit"),
        ({"loss": "poisson"}, "loss='poisson' must be one of"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ts.least_squares(**{"residuals": compute_residuals, "bounds": DECAY_BOUNDS} | arguments)
