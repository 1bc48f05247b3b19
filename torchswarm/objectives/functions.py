"""Benchmark functions. Each has the minimum 0, inside its box (boxes from Plevris and Solorzano, 2022).

`function.shifted(dim, seed)` and `function.rotated(dim, seed)` return transformed copies of any of them.

`schwefel_2_22` needs float64, as it starts near 1e78 in 50 dimensions.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchswarm.objectives.formula import Formula

# The maximum of x sin √|x| on [−500, 500].
_SCHWEFEL_OFFSET = 418.9828872724337
# The x at which that maximum is attained.
_SCHWEFEL_ARGMIN = 420.9687463599820
# The ratio of the ellipsoid's largest coefficient to its smallest.
_ELLIPSOID_CONDITION_NUMBER = 1e6


def _compute_schwefel_2_22_terms(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.abs(), x.abs()


def _compute_rastrigin_term(x: Tensor) -> Tensor:
    return x**2 + 20 * torch.sin(math.pi * x) ** 2  # 20 sin² πx = 10 − 10 cos 2πx, without the cancellation


def _compute_griewank_terms(x: Tensor, i: Tensor) -> tuple[Tensor, Tensor]:
    return x**2, torch.cos(x / torch.sqrt(i + 1))


def _combine_griewank_totals(square_sum: Tensor, cosine_product: Tensor) -> Tensor:
    return square_sum / 4000 + (1 - cosine_product)


def _compute_schwefel_term(x: Tensor) -> Tensor:
    # Shifted and rotated forms reach beyond ±500, where the minima are lower, so a penalty applies there.
    clipped = x.clamp(-500, 500)
    return _SCHWEFEL_OFFSET - clipped * torch.sin(clipped.abs().sqrt()) + (x - clipped) ** 2 * 0.01


def _compute_ackley_terms(x: Tensor) -> tuple[Tensor, Tensor]:
    return x**2, torch.sin(math.pi * x) ** 2


def _combine_ackley_totals(square_sum: Tensor, squared_sine_sum: Tensor, dim: Tensor) -> Tensor:
    radial_term = 20 * (1 - torch.exp(-0.2 * torch.sqrt(square_sum / dim)))
    periodic_term = math.e * (1 - torch.exp(-2 * squared_sine_sum / dim))
    return radial_term + periodic_term


def _compute_rosenbrock_term(x: Tensor, following: Tensor) -> Tensor:
    return 100 * (following - x**2) ** 2 + (1 - x) ** 2


def _compute_ellipsoid_term(x: Tensor, i: Tensor, dim: Tensor) -> Tensor:
    log_ratio = math.log(_ELLIPSOID_CONDITION_NUMBER) / (dim - 1).clamp(min=1)
    return torch.exp(i * log_ratio) * x**2


sphere = Formula(torch.square, box=(-100, 100), name="sphere")
schwefel_2_21 = Formula(torch.abs, "max", box=(-100, 100), name="schwefel_2_21")
schwefel_2_22 = Formula(
    _compute_schwefel_2_22_terms, ("sum", "prod"), torch.add, box=(-100, 100), name="schwefel_2_22"
)
rastrigin = Formula(_compute_rastrigin_term, box=(-5.12, 5.12), name="rastrigin")
griewank = Formula(
    _compute_griewank_terms, ("sum", "prod"), _combine_griewank_totals, box=(-100, 100), name="griewank"
)
schwefel = Formula(_compute_schwefel_term, box=(-500, 500), argmin=_SCHWEFEL_ARGMIN, name="schwefel")
ackley = Formula(
    _compute_ackley_terms, ("sum", "sum"), _combine_ackley_totals, box=(-32.768, 32.768), name="ackley"
)
rosenbrock = Formula(_compute_rosenbrock_term, box=(-10, 10), argmin=1.0, name="rosenbrock")
ellipsoid = Formula(_compute_ellipsoid_term, box=(-100, 100), name="ellipsoid")

FUNCTIONS = {name: value for name, value in list(globals().items()) if isinstance(value, Formula)}
for _formula in FUNCTIONS.values():
    _formula.traces.is_trusted = True  # built-in functions skip the runtime comparison with eager torch
