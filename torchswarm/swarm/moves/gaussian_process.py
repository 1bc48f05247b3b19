"""The Gaussian process of the `Surrogate` move: its kernel, and the fitting of its hyperparameters.

The kernel is Matérn 5/2 with one length scale per variable, in box widths, plus a noise term. Any two
different values of a choice variable are equally far apart. Equation numbers refer to Rasmussen and Williams,
"Gaussian Processes for Machine Learning" (2006).

The training points fill a fixed number K of slots. `occupied` [K] is 1.0 for a slot with a point, else 0.0.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from torchswarm.swarm.move import Run
from torchswarm.swarm.moves.run_tensors import get_box_width, get_dimension
from torchswarm.swarm.moves.tensor_ops import get_diagonal, make_diagonal_mask
from torchswarm.swarm.state import CHOICE

# The constants below were chosen empirically.
_CHOICE_SQUARED_DISTANCE = 0.25  # between different values of a choice variable, in squared box widths
_PRIOR_TOTAL_PRECISION = 4  # the prior's mode for each variable's precision is this value divided by D
_PRIOR_WEIGHT = 0.125  # the inverse variance of the normal prior of each log precision
_NOISE_PENALTY = 0.05  # subtracted from the log noise's derivative if the objective is deterministic
_MAX_LOG_PRECISION_STEP = 1.0  # the largest change of a log precision in one iteration
_MAX_LOG_NOISE_STEP = 1.5  # the largest change of the log noise in one iteration
_NOISE_HALF_STEP_DERIVATIVE = 0.1  # the derivative at which the log noise takes half of its largest step
_MIN_LOG_NOISE = -20.0
_MAX_LOG_NOISE = 0.0

_MIN_SIGNAL_VARIANCE = 1e-30  # prevents division by zero


class Hyperparameters(NamedTuple):
    log_precisions: Tensor  # [D]: the logarithms of the inverse squared length scales
    log_noise: Tensor  # the logarithm of the noise variance, relative to the signal variance


class GaussianProcess(NamedTuple):
    """A model of K slots, in float64. The covariance is relative to `signal_variance`."""

    inverse_covariance: Tensor  # [K, K]: starts as the covariance, and is inverted one pivot at a time
    targets: Tensor  # [K]: y
    weights: Tensor  # [K]: α = inverse_covariance @ y
    signal_variance: Tensor
    hyperparameters: Hyperparameters


def compute_prior_log_precisions(run: Run) -> Tensor:
    """Returns the mode [D] of the prior, which is also the initial value."""
    return (_PRIOR_TOTAL_PRECISION / get_dimension(run).double()).log().expand(len(run.low))


def compute_squared_differences(run: Run, first_points: Tensor, second_points: Tensor) -> Tensor:
    """Returns the squared differences [A, B, D], in box widths, between points [A, D] and [B, D]."""
    width = get_box_width(run).double()
    inverse_width = (1 / width).where(width > 0, 0.0)
    squares = ((first_points[:, None] - second_points).double() * inverse_width).square()
    if run.kinds is None:
        return squares
    choice_squares = _CHOICE_SQUARED_DISTANCE * (squares > 0).double()
    return choice_squares.where(run.kinds == CHOICE, squares)


def compute_squared_distances(
    run: Run, first_points: Tensor, second_points: Tensor, hyperparameters: Hyperparameters
) -> Tensor:
    """Returns the squared distances [A, B], in length scales, between points [A, D] and [B, D]."""
    return (
        compute_squared_differences(run, first_points, second_points) @ hyperparameters.log_precisions.exp()
    )


def evaluate_matern_kernel(squared_distances: Tensor) -> Tensor:
    """The Matérn kernel with ν = 5/2 (eq. 4.17)."""
    scaled_distances = (5 * squared_distances).sqrt()
    return (1 + scaled_distances + 5 / 3 * squared_distances) * (-scaled_distances).exp()


def build_covariance(run: Run, points: Tensor, occupied: Tensor, hyperparameters: Hyperparameters) -> Tensor:
    """Returns the covariance matrix [K, K], in which empty slots are uncorrelated with all others."""
    squared_distances = compute_squared_distances(run, points, points, hyperparameters)
    correlations = evaluate_matern_kernel(squared_distances) * occupied * occupied[:, None]
    return (1 + hyperparameters.log_noise.exp()).where(make_diagonal_mask(occupied), correlations)


def fit_weights(model: GaussianProcess, point_count: Tensor) -> GaussianProcess:
    """Sets the weights and the maximum-likelihood signal variance, once the covariance is inverted."""
    weights = model.inverse_covariance @ model.targets
    signal_variance = (weights @ model.targets / point_count).clamp(min=_MIN_SIGNAL_VARIANCE)
    return model._replace(weights=weights, signal_variance=signal_variance)


def update_hyperparameters(
    run: Run, model: GaussianProcess, points: Tensor, occupied: Tensor, is_enabled: Tensor
) -> Hyperparameters:
    """Takes one bounded gradient ascent step on the log marginal likelihood plus the log prior.

    The step is zero unless `is_enabled`, and for any derivative that is not finite.
    """
    log_precisions, log_noise = model.hyperparameters

    # Eq. 5.9: each derivative is ½ tr((α αᵀ − K⁻¹) ∂K/∂θ).
    residual = model.weights[:, None] * model.weights / model.signal_variance - model.inverse_covariance
    residual = residual * occupied * occupied[:, None]
    # The kernel's derivative by the squared distance is −5/6 (1 + r) exp(−r), for the scaled distance r.
    scaled_distances = (5 * compute_squared_distances(run, points, points, model.hyperparameters)).sqrt()
    pair_derivatives = -5 / 12 * residual * (1 + scaled_distances) * (-scaled_distances).exp()
    variable_terms = pair_derivatives[:, :, None] * compute_squared_differences(run, points, points)
    gradient = variable_terms.sum(0).sum(0) * log_precisions.exp()
    gradient = gradient + _PRIOR_WEIGHT * (compute_prior_log_precisions(run) - log_precisions)
    noise_penalty = 0.0 if run.noisy else _NOISE_PENALTY
    noise_derivative = 0.5 * get_diagonal(residual).sum() * log_noise.exp() - noise_penalty

    precision_steps = (gradient / (1 + gradient.abs())).where(is_enabled & gradient.isfinite(), 0.0)
    noise_step = noise_derivative / (_NOISE_HALF_STEP_DERIVATIVE + noise_derivative.abs())
    noise_step = noise_step.where(is_enabled & noise_derivative.isfinite(), 0.0)
    return Hyperparameters(
        log_precisions=log_precisions + _MAX_LOG_PRECISION_STEP * precision_steps,
        log_noise=(log_noise + _MAX_LOG_NOISE_STEP * noise_step).clamp(_MIN_LOG_NOISE, _MAX_LOG_NOISE),
    )


def compute_posterior(
    model: GaussianProcess, squared_distances: Tensor, occupied: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the posterior mean [N], and the variance [N] relative to the signal variance (eqs. 2.25, 2.26).

    `squared_distances` [N, K] are from the query points to the training points.
    """
    correlations = evaluate_matern_kernel(squared_distances) * occupied
    explained_variance = ((correlations @ model.inverse_covariance) * correlations).sum(1)
    return correlations @ model.weights, (1 - explained_variance).clamp(min=0)
