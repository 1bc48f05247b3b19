"""Formulas for a batched line search, which evaluates a geometric series of step sizes in one iteration."""

from __future__ import annotations

import math

from torch import Tensor


def compute_log_step_ratio(step_count: Tensor, span: float, max_ratio: float) -> Tensor:
    """Returns the logarithm of the ratio of consecutive step sizes.

    Args:
        step_count: The length of the series, as a floating-point scalar.
        span: The factor that the whole series should cover.
        max_ratio: The upper limit of the ratio, which shortens the span of a short series.
    """
    return (math.log(span) / step_count).clamp(max=math.log(max_ratio))


def minimize_three_point_parabola(
    steps: tuple[Tensor, Tensor, Tensor], values: tuple[Tensor, Tensor, Tensor]
) -> Tensor:
    """Returns the vertex of the parabola through the `values` at three ascending step sizes `steps`."""
    left_step, middle_step, right_step = steps
    left_value, middle_value, right_value = values
    left_width = middle_step - left_step
    right_width = right_step - middle_step
    left_rise = left_value - middle_value
    right_rise = right_value - middle_value
    numerator = left_rise * right_width**2 - right_rise * left_width**2
    denominator = left_rise * right_width + right_rise * left_width
    return middle_step + 0.5 * numerator / denominator


def minimize_tangent_parabola(
    base_value: Tensor, descent_rate: Tensor, step: Tensor, value: Tensor
) -> Tensor:
    """Returns the minimizer of a parabola fitted to a slope and two values, or inf if it is not convex.

    The parabola has the value `base_value` and the slope −`descent_rate` at 0, and the value `value` at
    `step` (Nocedal and Wright, 2006, eq. 3.58).
    """
    quadratic_term = value - base_value + descent_rate * step
    return (0.5 * descent_rate * step**2 / quadratic_term).where(quadratic_term > 0, math.inf)
