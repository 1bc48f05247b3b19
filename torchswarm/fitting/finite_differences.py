"""Estimates a model's Jacobian from its values, with steps that adapt to each parameter's scale."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchswarm.fitting.covariance import get_ranges
from torchswarm.fitting.model import Predictor

# A parameter's size need not be the scale on which it acts, as for an offset near 0 or a peak far from 0. So
# its range and these multiples of its size are tried until one is accurate. The constants are empirical.
_RETRY_FACTORS = (1e-3, 1e3, 1e-6, 1e6)
_ACCURATE_ERROR_FACTOR = 10  # times the square root of the machine epsilon
_MAX_RETRY_ERROR = 0.01  # a retry that is less accurate never replaces the first estimate


def differentiate_by_differences(
    predict: Predictor, points: Tensor, inputs: Sequence[Tensor], lower: Tensor, upper: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the predictions and the Jacobian [n, P, samples]. No point outside the bounds is evaluated."""
    predictions = predict(points, inputs)
    epsilon = torch.finfo(points.dtype).eps
    lower = lower.expand_as(points)
    upper = upper.expand_as(points)
    widths = upper - lower
    scales = points.abs().where(points != 0, 1).minimum(widths)
    retry_scales = [get_ranges(points, widths), *(factor * scales for factor in _RETRY_FACTORS)]
    relative_step = epsilon ** (1 / 3)  # balances the errors of rounding and of truncation

    def estimate_rows(index: int, scale: Tensor, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        row_steps = (relative_step * scale[rows, index]).minimum(widths[rows, index] / 4)
        stencil = _build_stencil(points[rows, index], row_steps, lower[rows, index], upper[rows, index])
        row_inputs = [tensor[rows] for tensor in inputs]
        return _estimate_column(predict, points[rows], row_inputs, predictions[rows], index, stencil)

    columns = []
    for index in range(points.shape[1]):
        column, errors = estimate_rows(index, scales, slice(None))
        may_retry = (widths[:, index] > 0) & predictions.isfinite().any(1)
        for scale in retry_scales:
            rows = (may_retry & (errors > _ACCURATE_ERROR_FACTOR * math.sqrt(epsilon))).nonzero()[:, 0]
            if not len(rows):
                break
            new_column, new_errors = estimate_rows(index, scale, rows)
            is_better = new_errors < errors[rows].clamp_max(_MAX_RETRY_ERROR)
            column[rows] = new_column.where(is_better[:, None], column[rows])
            errors[rows] = new_errors.where(is_better, errors[rows])
        columns.append(column)
    return predictions, torch.stack(columns, 1)


def _build_stencil(values: Tensor, steps: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a value on each side of `values`, or near a bound two values on its other side."""
    ahead = values + steps
    behind = values - steps
    return ahead.where(ahead <= upper, behind - steps), behind.where(behind >= lower, ahead + steps)


def _estimate_column(
    predict: Predictor,
    points: Tensor,
    inputs: Sequence[Tensor],
    predictions: Tensor,
    index: int,
    stencil: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    """Returns the slope [n, samples] of the parabola through three points, and its relative error [n]."""
    slopes = []
    offsets = []
    for values in stencil:
        shifted = points.clone()
        shifted[:, index] = values
        offsets.append((values - points[:, index])[:, None])
        slopes.append((predict(shifted, inputs) - predictions) / offsets[-1])
    column = (slopes[0] * offsets[1] - slopes[1] * offsets[0]) / (offsets[1] - offsets[0])

    magnitudes = _get_largest_magnitude(column)
    truncation_errors = (_get_largest_magnitude(slopes[0] - slopes[1]) / magnitudes).square()
    noise = torch.finfo(points.dtype).eps * _get_largest_magnitude(predictions / offsets[0])
    return column, truncation_errors.maximum(noise / magnitudes).nan_to_num(math.inf, math.inf)


def _get_largest_magnitude(rows: Tensor) -> Tensor:
    """Ignores the NaN of a missing sample."""
    return rows.abs().nan_to_num(0).amax(1)
