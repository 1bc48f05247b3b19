"""The benchmark's models and their synthetic data. Each model takes its array library."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = Any  # of torch, NumPy or JAX
Range = tuple[float, float]


class Case(NamedTuple):
    """A model. The true parameters are uniform in `true_ranges`, and the noise is Gaussian."""

    title: str
    model: Callable[..., Array]  # (array library, xdata, *parameters)
    xdata: np.ndarray
    bounds: tuple[Range, ...]
    true_ranges: tuple[Range, ...]
    noise: float

    @property
    def sample_count(self) -> int:
        return self.xdata.shape[-1]

    def generate_data(self, fit_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the true parameters [fits, P] and the noisy samples [fits, samples]."""
        rng = np.random.default_rng(seed)
        lows, highs = np.transpose(self.true_ranges)
        truth = rng.uniform(lows, highs, (fit_count, len(lows)))
        samples = self.model(np, self.xdata, *truth.T[..., None])
        samples += rng.normal(0, self.noise, samples.shape)
        return truth, samples


def predict_decay(xp: Any, t: Array, amplitude: Array, lifetime: Array, offset: Array) -> Array:
    return amplitude * xp.exp(-t / lifetime) + offset


def predict_ivim(xp: Any, b: Array, signal: Array, fraction: Array, fast: Array, slow: Array) -> Array:
    return signal * (fraction * xp.exp(-b * fast) + (1 - fraction) * xp.exp(-b * slow))


def predict_spot(
    xp: Any, pixels: Array, height: Array, x: Array, y: Array, width: Array, offset: Array
) -> Array:
    return height * xp.exp(-((pixels[0] - x) ** 2 + (pixels[1] - y) ** 2) / (2 * width**2)) + offset


def predict_response(xp: Any, dose: Array, bottom: Array, top: Array, log_ec50: Array, slope: Array) -> Array:
    return bottom + (top - bottom) / (1 + xp.exp(math.log(10) * slope * (log_ec50 - dose)))


def predict_fringes(
    xp: Any, t: Array, amplitude: Array, rate: Array, frequency: Array, phase: Array, offset: Array
) -> Array:
    return amplitude * xp.exp(-rate * t) * xp.cos(frequency * t + phase) + offset


def predict_spectrum(xp: Any, shift: Array, offset: Array, *peaks: Array) -> Array:
    """`peaks` are the height, center and half width of each Lorentzian line in turn."""
    for height, center, width in zip(peaks[0::3], peaks[1::3], peaks[2::3], strict=True):
        offset = offset + height / (1 + ((shift - center) / width) ** 2)
    return offset


_B_VALUES = np.array([0, 10, 20, 30, 40, 60, 80, 100, 150, 200, 300, 400, 500, 600, 800, 1000.0])

CASES = {
    "decay": Case(
        "Fluorescence decay",
        predict_decay,
        np.linspace(0, 8, 16),
        bounds=((0, 5), (0.1, 10), (-1, 1)),
        true_ranges=((0.5, 3), (0.5, 4), (-0.3, 0.3)),
        noise=0.02,
    ),
    "ivim": Case(
        "Diffusion MRI (IVIM)",
        predict_ivim,
        _B_VALUES,
        bounds=((0.5, 1.5), (0, 0.7), (0.005, 0.2), (0, 0.005)),
        true_ranges=((0.9, 1.1), (0.05, 0.4), (0.01, 0.1), (0.0005, 0.0025)),
        noise=0.02,
    ),
    "response": Case(
        "Dose response",
        predict_response,
        np.repeat(np.linspace(-10, -4.5, 12), 2),
        bounds=((-50, 50), (50, 150), (-11, -3), (0.2, 5)),
        true_ranges=((-5, 10), (85, 110), (-9, -5.5), (0.6, 2.5)),
        noise=4.0,
    ),
    "spot": Case(
        "5 × 5 Gaussian spot",
        predict_spot,
        np.indices((5, 5), float).reshape(2, 25),
        bounds=((0, 1000), (0, 4), (0, 4), (0.3, 3), (0, 100)),
        true_ranges=((200, 800), (1.3, 2.7), (1.3, 2.7), (0.7, 1.3), (5, 30)),
        noise=10.0,
    ),
    "fringes": Case(
        "Ramsey fringes",
        predict_fringes,
        np.linspace(0, 10, 100),
        bounds=((0, 2), (0, 2), (0.5, 12), (-2 * math.pi, 2 * math.pi), (-1, 1)),
        true_ranges=((0.5, 1.5), (0.05, 0.5), (1, 11), (-math.pi, math.pi), (-0.3, 0.3)),
        noise=0.1,
    ),
    "spectrum": Case(
        "Two Raman lines",
        predict_spectrum,
        np.linspace(0, 100, 1000),
        bounds=((-1, 1), *((0, 5), (0, 100), (0.3, 10)) * 2),
        true_ranges=((-0.2, 0.2), (1, 3), (10, 45), (1, 4), (0.5, 2), (55, 90), (1, 4)),
        noise=0.1,
    ),
}
