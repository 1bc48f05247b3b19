"""Converts predictions to the terms of a weighted least-squares problem, for each loss function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Far from a minimum, a robust loss's curvature is kept above this fraction of its slope ρ′, so that outliers
# do not make the Hessian singular. Chosen empirically.
_SEARCH_CURVATURE_FLOOR = 0.6
# At a minimum the curvature is only kept positive, as in SciPy, so that the covariance equals SciPy's.
_FINAL_CURVATURE_FLOOR = 1e-12
# A smaller expected count has this count's variance, which keeps its weight finite in float32.
_MIN_POISSON_VARIANCE = 1e-12


class SampleTerms(NamedTuple):
    """Each sample's contribution. With J = weight × the model's Jacobian, g = Jᵀ residual and H = JᵀJ."""

    cost: Tensor
    residual: Tensor
    weight: Tensor | None  # None is 1


# Each function maps z = (residual / f_scale)² to ρ(z), ρ′(z) and 1 + 2 z ρ″(z) / ρ′(z), with SciPy's ρ.


def _evaluate_soft_l1(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    root = (1 + z).sqrt()
    slope = root.reciprocal()
    return 2 * z / (root + 1), slope, slope * slope


def _evaluate_huber(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    root = z.sqrt()
    is_inlier = z <= 1
    return torch.where(is_inlier, z, 2 * root - 1), root.clamp_min(1).reciprocal(), is_inlier.to(z.dtype)


def _evaluate_cauchy(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    slope = (1 + z).reciprocal()
    return z.log1p(), slope, 1 - 2 * z * slope


def _evaluate_arctan(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    slope = (1 + z * z).reciprocal()
    return z.atan(), slope, 4 * slope - 3


_ROBUST_LOSSES: dict[str, Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]] = {
    "soft_l1": _evaluate_soft_l1,
    "huber": _evaluate_huber,
    "cauchy": _evaluate_cauchy,
    "arctan": _evaluate_arctan,
}
GAUSSIAN_LOSS_NAMES = ("linear", *_ROBUST_LOSSES)
LOSS_NAMES = (*GAUSSIAN_LOSS_NAMES, "poisson")


class Loss(NamedTuple):
    """A loss function. `scale` is SciPy's `f_scale`."""

    name: str
    scale: float = 1.0
    curvature_floor: float = _SEARCH_CURVATURE_FLOOR

    def with_final_curvature(self) -> Loss:
        """Returns the same loss, with the Hessian from which the covariance is computed."""
        if self.name in _ROBUST_LOSSES:
            return self._replace(curvature_floor=_FINAL_CURVATURE_FLOOR)
        return self

    def compute_terms(self, predictions: Tensor, observations: Tensor, weights: Tensor | None) -> SampleTerms:
        """`weights` are 1 / sigma. The cost and the residual are 0 where an observation is NaN."""
        is_missing = observations.isnan()
        if self.name == "poisson":
            return _compute_poisson_terms(
                predictions.masked_fill(is_missing, 1), observations.masked_fill(is_missing, 1)
            )
        residuals = predictions - observations
        if weights is not None:
            residuals = residuals * weights
        residuals = residuals.masked_fill(is_missing, 0)
        if self.name == "linear":
            return SampleTerms(residuals * residuals, residuals, weights)

        squared_scale = self.scale**2
        value, slope, curvature = _ROBUST_LOSSES[self.name](residuals * residuals * (1 / squared_scale))
        curvature = curvature.clamp_min(self.curvature_floor)
        robust_weights = (slope * curvature).sqrt()
        return SampleTerms(
            cost=torch.where(residuals.abs() < math.inf, squared_scale * value, math.inf),
            residual=residuals * robust_weights / curvature,
            weight=robust_weights if weights is None else robust_weights * weights,
        )


def _compute_poisson_terms(means: Tensor, counts: Tensor) -> SampleTerms:
    """The cost is the deviance, and the Hessian is the Fisher information."""
    has_counts = counts > 0
    ratios = torch.where(has_counts, means / counts, 1).abs()
    half_deviance = torch.where(has_counts, counts * (ratios - 1 - ratios.log()), means)
    is_possible = (means >= 0) & (counts >= 0)
    weights = means.clamp_min(_MIN_POISSON_VARIANCE).rsqrt()
    return SampleTerms(
        torch.where(is_possible, 2 * half_deviance, math.inf), (means - counts) * weights, weights
    )
