"""The result of `curve_fit` and `least_squares`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm import memory
from torchswarm.fitting.covariance import invert_hessian
from torchswarm.fitting.levenberg_marquardt import Layout, Outcome, Sums
from torchswarm.fitting.observations import Shape
from torchswarm.status import Status


@dataclass(eq=False)
class FitResult:
    """The parameters of each fit, with their uncertainty.

    Every attribute has the leading axes of the data. For a single fit, a tensor without other axes is a
    Python value. With named parameters, `x`, `x_stderr`, `at_bound` and `identifiable` are dicts by name.

    Attributes:
        x: [..., P]: the parameters. They are NaN if a fit has no sample, or no finite cost.
        x_stderr: [..., P]: the standard errors. One is NaN if its parameter is on a bound or not
            identifiable, if the fit has not converged, or if no degree of freedom is left to estimate the
            noise. That of a fixed parameter is 0.
        covariance: [..., P, P]: the inverse of JᵀJ, scaled as in SciPy's `curve_fit`. The row and the column
            of a parameter without a standard error are NaN.
        fun: The sum of the squared residuals, each divided by its `sigma`. With a robust loss it is twice
            SciPy's `cost`, and with `loss="poisson"` it is the deviance.
        status: A `Status`, or a tensor of its codes: `CONVERGED`; `BUDGET_EXHAUSTED` after `max_nfev`;
            `STALLED` if the derivatives overflow; `NOT_FINITE`; or `UNDERDETERMINED`.
        at_bound: [..., P]: whether a parameter that is not fixed lies on one of its bounds.
        identifiable: [..., P]: false for a parameter that has no effect, or whose effect others can cancel.
        degrees_of_freedom: The number of samples that are not missing, minus that of the free parameters.
        nfev: The number of points at which the model and its derivatives were evaluated, over all starts.
    """

    x: Any
    x_stderr: Any
    covariance: Tensor = field(repr=False)
    fun: Any
    status: Any
    at_bound: Any
    identifiable: Any
    degrees_of_freedom: Any
    nfev: Any

    @property
    def converged(self) -> Any:
        """Whether each fit's status is `CONVERGED`."""
        return self.status == Status.CONVERGED

    @property
    def success(self) -> bool:
        """Whether every fit has converged."""
        return bool(torch.as_tensor(self.converged).all())


class ResultColumns(NamedTuple):
    """The attributes of `FitResult`, with one leading axis of fits."""

    x: Tensor
    x_stderr: Tensor
    covariance: Tensor
    fun: Tensor
    status: Tensor
    at_bound: Tensor
    identifiable: Tensor
    degrees_of_freedom: Tensor
    nfev: Tensor


def allocate_columns(
    fit_count: int, parameter_count: int, dtype: torch.dtype, device: torch.device
) -> ResultColumns:
    """Raises an error if the result would exceed the available memory."""
    vector = (fit_count, parameter_count)
    memory.require_memory(
        fit_count * (parameter_count + 2) ** 2 * dtype.itemsize, device, f"the result of {fit_count:,} fits"
    )
    return ResultColumns(
        x=torch.empty(vector, dtype=dtype, device=device),
        x_stderr=torch.empty(vector, dtype=dtype, device=device),
        covariance=torch.empty((*vector, parameter_count), dtype=dtype, device=device),
        fun=torch.empty(fit_count, dtype=dtype, device=device),
        status=torch.empty(fit_count, dtype=torch.int64, device=device),
        at_bound=torch.empty(vector, dtype=torch.bool, device=device),
        identifiable=torch.empty(vector, dtype=torch.bool, device=device),
        degrees_of_freedom=torch.empty(fit_count, dtype=torch.int64, device=device),
        nfev=torch.empty(fit_count, dtype=torch.int64, device=device),
    )


def summarize_outcomes(
    layout: Layout,
    outcomes: Tensor,
    lower: Tensor,
    upper: Tensor,
    sample_counts: Tensor,
    absolute_sigma: Tensor,
) -> ResultColumns:
    """A row function of each fit's final `Outcome`. `absolute_sigma` is 0 or 1."""
    outcome = layout.split_columns(Outcome, outcomes)
    sums = layout.split_columns(Sums, outcome.sums)
    is_free = lower < upper
    degrees_of_freedom = sample_counts - is_free.to(outcomes.dtype).sum(1, keepdim=True)
    has_result = (outcome.status != int(Status.NOT_FINITE)) & (sample_counts > 0)
    is_underdetermined = (degrees_of_freedom < 0) | (sample_counts == 0)
    status = torch.where(is_underdetermined, int(Status.UNDERDETERMINED), outcome.status)
    points = torch.where(has_result, outcome.point, math.nan)
    at_bound = is_free & ((points == lower) | (points == upper))

    inverse = invert_hessian(layout, sums.hessian, points, upper - lower)
    estimated_variances = torch.where(degrees_of_freedom > 0, sums.cost / degrees_of_freedom, math.nan)
    noise = torch.where(absolute_sigma > 0, 1, estimated_variances).sqrt()
    has_error = inverse.is_identifiable & ~at_bound & (status == int(Status.CONVERGED))
    factors = torch.where(is_free, torch.where(has_error, noise, math.nan), 0)
    covariance = inverse.triangle * factors[:, layout.triangle_rows] * factors[:, layout.triangle_columns]
    return ResultColumns(
        x=points,
        x_stderr=covariance[:, layout.hessian_indices.diagonal()].abs().sqrt(),
        covariance=covariance[:, layout.hessian_indices.flatten()],
        fun=torch.where(has_result, sums.cost, math.nan),
        status=status,
        at_bound=at_bound,
        identifiable=inverse.is_identifiable,
        degrees_of_freedom=degrees_of_freedom,
        nfev=outcome.evaluation_count,
    )


def build_result(columns: ResultColumns, batch_shape: Shape, names: tuple[str, ...] | None) -> FitResult:
    """Restores the batch's axes, and the parameters' names."""

    def unwrap_scalar(tensor: Tensor) -> Any:
        return tensor if tensor.ndim else tensor.item()

    attributes: dict[str, Any] = {}
    for attribute, column in columns._asdict().items():
        tensor = column.view((*batch_shape, *column.shape[1:]))
        if names is not None and column.ndim == 2:
            attributes[attribute] = dict(zip(names, map(unwrap_scalar, tensor.unbind(-1)), strict=True))
        else:
            attributes[attribute] = unwrap_scalar(tensor)
    if not batch_shape:
        attributes["status"] = Status(attributes["status"])
    return FitResult(**attributes)
