"""Random objectives for training a controller. Each has the minimum 0, and values near 1 far from it.

None is taken from a benchmark suite. One formula with random parameters for each coordinate covers smooth,
nonsmooth, curved, multimodal, rugged, stepped and mixed landscapes. All ranges and probabilities in this
module were chosen empirically.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from torchswarm.training.problems.distributions import draw_bernoulli, draw_log_uniform, keep_or_zero

Bounds = tuple[Tensor, Tensor]  # the lower and the upper bounds, [D] each

_MAX_DENSE_DIM = 100  # rotations and false basins are used up to this dimension
_LOG_OFFSET = 1e-40  # keeps the logarithm of 0 finite
_TOTAL_WEIGHT = 6  # the sum of the coordinates' weights
_RUGGEDNESS_FREQUENCY = 9  # of the oscillation in the logarithm of a coordinate
_RIPPLE_CHIRP = 0.2  # makes the ripples' spacing uneven
_HASH_SCALE = 1e9  # the fractional part of this multiple of a point's sum is its pseudo-random noise
_FIT_SAMPLE_COUNT = 16  # of a curve fit
_FIT_RATE_SCALE = 8  # multiplies the exponents of a curve fit


class TermParameters[T](NamedTuple):
    """The parameters of each coordinate's term in a `SyntheticFunction`."""

    weight: T
    exponent: T
    asymmetry: T  # the logarithm of a factor that applies on the positive side
    curvature: T  # adds the square of the previous coordinate, which bends the valley
    ruggedness: T  # the amplitude of an oscillation that recurs at every scale
    ripple_amplitude: T
    ripple_frequency: T
    plateau_width: T  # the coordinate is rounded to multiples of this, unless it is 0


class FalseBasins(NamedTuple):
    """K quadratic basins, whose minima are above 0."""

    centers: Tensor  # [K, D], in the transformed coordinates
    curvatures: Tensor  # [K]
    minima: Tensor  # [K]


@dataclass(frozen=True)
class SyntheticFunction:
    """The sum of a term for each coordinate of z, which is a linear map of the offset from `optimum`."""

    optimum: Tensor  # [D]
    grid_spacing: Tensor  # [D]: the offset is rounded to multiples of this, where it is not 0
    slope: Tensor  # [D]: a linear term, which descends toward the bounds that the optimum lies on
    linear_map: Tensor  # [D, D], or its diagonal
    term_parameters: Tensor  # [8, D]: the fields of `TermParameters`
    outer_exponent: float  # applies to the sum
    noise_level: float  # of multiplicative noise, which is a deterministic function of the point
    false_basins: FalseBasins | None

    def __call__(self, x: Tensor) -> Tensor:
        offset = _round_to_multiples(x - self.optimum.to(x), self.grid_spacing.to(x))
        linear_map = self.linear_map.to(x)
        z = offset @ linear_map if linear_map.ndim > 1 else offset * linear_map
        total = _sum_terms(z, TermParameters(*self.term_parameters.to(x)))
        total = total * (1 + self.noise_level * (_HASH_SCALE * x.sum(-1) % 1))
        total = (self.outer_exponent * (total + _LOG_OFFSET).log()).exp()
        if self.false_basins is not None:
            centers, curvatures, minima = (tensor.to(x) for tensor in self.false_basins)
            squared_distances = (z[:, None] - centers).square().sum(-1)
            total = torch.minimum(total, (minima + curvatures * squared_distances).amin(-1))
            total = total / (1 + total)
        return total + offset @ self.slope.to(x)


@dataclass(frozen=True)
class CurveFit:
    """The mean squared error of a sum of exponential decays or of Gaussian peaks, against `samples`."""

    times: Tensor
    has_peaks: bool
    samples: Tensor  # the curve at `times`, for the true parameters

    def compute_curves(self, x: Tensor) -> Tensor:
        """Each row of `x` holds all heights, then all rates, and then for peaks all centers."""
        times = self.times.to(x)
        if self.has_peaks:
            heights, rates, centers = x.view(len(x), 3, -1, 1).unbind(1)
            exponents = (rates * (times - centers)).square()
        else:
            heights, rates = x.view(len(x), 2, -1, 1).unbind(1)
            exponents = rates * times
        return (heights * (-_FIT_RATE_SCALE * exponents).exp()).sum(1)

    def __call__(self, x: Tensor) -> Tensor:
        return (self.compute_curves(x) - self.samples.to(x)).square().mean(-1)


def draw_bounds(rng: Generator, dim: int) -> Bounds:
    """Draws a box. Some have widths that differ by orders of magnitude, and some are far from 0."""
    widths = np.full(dim, draw_log_uniform(rng, 0.1, 1e3))
    if draw_bernoulli(rng, 0.15):
        widths = widths * 1e4 ** rng.uniform(-1, 1, dim)
    low = widths * rng.choice([-0.5, -0.5, 0, 3])
    return torch.from_numpy(low), torch.from_numpy(low + widths)


def draw_function(
    rng: Generator,
    bounds: Bounds,
    *,
    allow_special_cases: bool = True,
    is_smooth: bool = False,
    integer_mask: np.ndarray | None = None,
    rotation_probability: float = 0.7,
) -> SyntheticFunction:
    """Draws a function whose optimum is within `bounds`.

    Args:
        rng: The source of all draws.
        bounds: The search box.
        allow_special_cases: Allows an optimum on the bounds, variables on a grid, and a box that is far wider
            than the function's features.
        is_smooth: Excludes kinks, ruggedness, plateaus, noise and false basins.
        integer_mask: [D]: the variables whose optimal value must be an integer.
        rotation_probability: The probability that the coordinates are rotated.
    """
    low, high = (bound.numpy() for bound in bounds)
    widths = high - low
    dim = len(low)

    relative_optimum, relative_slope = _draw_optimum(rng, dim, allow_on_bounds=allow_special_cases)
    optimum = low + relative_optimum * widths
    if integer_mask is not None:
        optimum = np.where(integer_mask, optimum.round(), optimum)

    grid_spacing = widths / rng.integers(3, 50, dim)
    is_on_grid = (rng.random(dim) < 0.5) & (relative_slope == 0)
    grid_probability = 0.04 if allow_special_cases else 0.0
    grid_spacing = keep_or_zero(rng, np.where(is_on_grid, grid_spacing, 0.0), grid_probability)

    is_box_oversized = allow_special_cases and draw_bernoulli(rng, 0.07)
    scale = draw_log_uniform(rng, 10, 1e4) if is_box_oversized else 1.0
    is_rotated = 1 < dim <= _MAX_DENSE_DIM and draw_bernoulli(rng, rotation_probability)
    if is_rotated:
        linear_map = scale * (_draw_rotation(rng, dim) / widths[:, None])
    else:
        linear_map = scale * (1 / widths)

    term_parameters = _draw_mixed_term_parameters(rng, dim, is_smooth)

    false_basins = None
    if not is_smooth and not is_box_oversized and dim <= _MAX_DENSE_DIM and draw_bernoulli(rng, 0.2):
        basin_count = rng.choice([2, 8, 32])
        offsets = (rng.random((basin_count, dim)) - relative_optimum) * widths
        centers = offsets @ linear_map if is_rotated else offsets * linear_map
        curvatures = draw_log_uniform(rng, 2, 12) / dim * rng.uniform(0.5, 2, basin_count)
        minima = draw_log_uniform(rng, 0.003, 0.1) * rng.uniform(1, 5, basin_count)
        false_basins = FalseBasins._make(map(torch.from_numpy, (centers, curvatures, minima)))

    outer_exponent = float(rng.choice([1, 1, 1, rng.uniform(0.4, 1.2)]))
    noise_level = keep_or_zero(rng, draw_log_uniform(rng, 0.01, 1), probability=0.04)
    return SyntheticFunction(
        optimum=torch.from_numpy(optimum),
        grid_spacing=torch.from_numpy(grid_spacing),
        slope=torch.from_numpy(relative_slope / widths),
        linear_map=torch.from_numpy(np.ascontiguousarray(linear_map)),
        term_parameters=torch.from_numpy(term_parameters.copy()),
        outer_exponent=1.0 if is_smooth else outer_exponent,
        noise_level=0.0 if is_smooth else noise_level,
        false_basins=false_basins,
    )


def draw_curve_fit(rng: Generator) -> tuple[CurveFit, Bounds]:
    """Draws a fit of one to four decays or peaks to noise-free samples."""
    has_peaks = draw_bernoulli(rng, 0.5)
    parameters_per_component = 3 if has_peaks else 2
    component_count = rng.integers(1, 5)
    true_parameters = torch.from_numpy(rng.uniform(0.1, 1, parameters_per_component * component_count))
    upper_bound = draw_log_uniform(rng, 1, 3 if has_peaks else 100)
    bounds = torch.zeros_like(true_parameters), torch.full_like(true_parameters, upper_bound)

    times = torch.linspace(0, 1, _FIT_SAMPLE_COUNT, dtype=torch.float64)
    fit = CurveFit(times, has_peaks, samples=torch.zeros_like(times))
    return replace(fit, samples=fit.compute_curves(true_parameters[None])[0]), bounds


def _round_to_multiples(values: Tensor, spacing: Tensor) -> Tensor:
    """Leaves `values` unchanged where `spacing` is 0."""
    return ((values / spacing).round() * spacing).where(spacing > 0, values)


def _sum_terms(z: Tensor, parameters: TermParameters[Tensor]) -> Tensor:
    u = z + parameters.curvature * z.roll(1, -1).square()
    u = _round_to_multiples(u, parameters.plateau_width)
    log_u = (u.abs() + _LOG_OFFSET).log()
    log_powers = (
        parameters.exponent * log_u
        + parameters.ruggedness * (_RUGGEDNESS_FREQUENCY * log_u).sin()
        + parameters.asymmetry.where(u > 0, 0.0)
    )
    powers = log_powers.exp()
    ripples = (parameters.ripple_frequency * u * (1 + _RIPPLE_CHIRP * u)).sin().square()
    return (parameters.weight * (powers + parameters.ripple_amplitude * ripples)).sum(-1)


def _draw_optimum(rng: Generator, dim: int, allow_on_bounds: bool) -> tuple[np.ndarray, np.ndarray]:
    """Draws the optimum and the slope of the linear term, for the unit box."""
    central_fraction = rng.choice([0.8, 0.8, 0.8, 0.4, 1.0])  # of each range, in which the optimum lies
    optimum = 0.5 + central_fraction * (rng.random(dim) - 0.5)
    slope = np.zeros(dim)
    if allow_on_bounds and draw_bernoulli(rng, 0.08):
        is_on_bound = rng.random(dim) < rng.choice([0.3, 1])
        optimum = np.where(is_on_bound, optimum.round(), optimum)
        inward_signs = np.where(is_on_bound, 1 - 2 * optimum, 0.0)
        slope = inward_signs * draw_log_uniform(rng, 0.01, 10) * rng.random(dim) / dim
    return optimum, slope


def _draw_rotation(rng: Generator, dim: int) -> np.ndarray:
    """Draws an orthogonal matrix that mixes all variables, or only those within each of three groups."""
    group_count = rng.choice([1, 1, 1, 3])
    groups = rng.integers(group_count, size=dim)
    is_same_group = groups[:, None] == groups
    return np.linalg.qr(rng.normal(size=(dim, dim)) * is_same_group)[0]


def _draw_mixed_term_parameters(rng: Generator, dim: int, is_smooth: bool) -> np.ndarray:
    """Draws one or three landscapes, and assigns each coordinate to one of them. Returns [8, D]."""
    landscape_count = rng.choice([1, 1, 1, 1, 3])
    landscapes = np.stack([_draw_term_parameters(rng, dim, is_smooth) for _ in range(landscape_count)])
    assignments = rng.integers(landscape_count, size=dim)
    return landscapes[assignments, :, np.arange(dim)].T


def _draw_term_parameters(rng: Generator, dim: int, is_smooth: bool) -> np.ndarray:
    """Draws one landscape, as a row [D] for each field of `TermParameters`."""
    if draw_bernoulli(rng, 0.5):
        condition_number = draw_log_uniform(rng, 100, 1e7)
    else:
        condition_number = draw_log_uniform(rng, 1, 100)
    spectrum = rng.permutation(np.linspace(0, 1, dim)) ** draw_log_uniform(rng, 0.1, 10)
    weight = condition_number**-spectrum

    common_exponent = rng.choice([2.0, 2.0, 2.0, 2.0, 1.0, rng.uniform(1, 3)])
    exponent = common_exponent + keep_or_zero(rng, rng.random(dim) * 3, probability=0.1)
    asymmetry = keep_or_zero(rng, rng.normal(size=dim) * rng.uniform(0, 4), probability=0.25)
    curvature = keep_or_zero(rng, rng.normal(size=dim) * draw_log_uniform(rng, 0.5, 5), probability=0.2)
    ruggedness: float = rng.choice(
        [0.0, 0.0, 0.0, rng.uniform(0, 0.15), rng.uniform(0, 0.15), rng.uniform(0.2, 1.5)]
    )
    frequency = math.pi * draw_log_uniform(rng, 3, 40) * rng.uniform(0.8, 1.25, dim)
    amplitude = keep_or_zero(rng, draw_log_uniform(rng, 3, 1000) / frequency**2, probability=0.4)
    plateau_width = keep_or_zero(rng, draw_log_uniform(rng, 0.003, 0.1), probability=0.08)

    if is_smooth:
        exponent = np.full(dim, 2.0)
        ruggedness = 0.0
        amplitude = keep_or_zero(rng, amplitude, probability=0.3)
        plateau_width = 0.0
    if amplitude.any():
        weight = weight**0.3  # lowers the condition number of multimodal landscapes
    parameters = TermParameters[np.ndarray | float](
        weight=weight / weight.sum() * _TOTAL_WEIGHT,
        exponent=exponent,
        asymmetry=asymmetry,
        curvature=curvature,
        ruggedness=ruggedness,
        ripple_amplitude=amplitude,
        ripple_frequency=frequency,
        plateau_width=plateau_width,
    )
    return np.stack(np.broadcast_arrays(*parameters))
