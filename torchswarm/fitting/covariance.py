"""Inverts each fit's Hessian, and finds the parameters that the data do not determine."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchswarm.fitting.levenberg_marquardt import Layout

# By dtype; all were chosen empirically, above the rounding errors of the normal equations.
# A parameter is aliased if the others explain all but this fraction of its Jacobian column's squared norm.
_MIN_PIVOT = {torch.float64: 1e-12, torch.float32: 3e-6}
# A parameter takes part in an alias if its coefficient in that explanation exceeds this.
_MAX_ALIAS_COEFFICIENT = {torch.float64: 1e-5, torch.float32: 1e-2}
# A parameter has no effect if its whole range changes the predictions by less than this fraction.
_MIN_RELATIVE_EFFECT = {torch.float64: 1e-10, torch.float32: 1e-6}


class InverseHessian(NamedTuple):
    triangle: Tensor  # packed like `Sums.hessian`; valid for identifiable parameters, and 0 for fixed ones
    is_identifiable: Tensor  # [n, P]; true for a fixed parameter


def get_ranges(points: Tensor, widths: Tensor) -> Tensor:
    """Returns the `widths` of the bounds, with an infinite one replaced by the parameter's size or by 1."""
    return torch.where(widths < math.inf, widths, points.abs().clamp_min(1))


def invert_hessian(layout: Layout, hessian: Tensor, points: Tensor, widths: Tensor) -> InverseHessian:
    """Computes a generalized inverse with the sweep operator (Goodnight, 1979), which skips aliased columns.

    Every generalized inverse gives the same covariance for the parameters that are identifiable.

    Args:
        layout: Describes the packing of `hessian`.
        hessian: `Sums.hessian`.
        points: [n, P]: the parameters.
        widths: [n, P]: the distances between their bounds.
    """
    dtype = points.dtype
    indices = layout.hessian_indices
    rows = layout.triangle_rows
    columns = layout.triangle_columns
    norms = hessian[:, indices.diagonal()].sqrt()
    ranges = get_ranges(points, widths)
    has_effect = norms * ranges > _MIN_RELATIVE_EFFECT[dtype] * (norms * points.abs()).amax(1, keepdim=True)
    inverse_norms = torch.where(has_effect, norms.reciprocal(), 0)
    triangle = hessian * inverse_norms[:, rows] * inverse_norms[:, columns]

    swept_flags = []
    for k in range(layout.parameter_count):
        column = triangle[:, indices[k]]
        pivot = column[:, k, None]
        swept_flags.append(pivot > _MIN_PIVOT[dtype])
        inverse_pivot = torch.where(swept_flags[k], pivot.reciprocal(), 0)
        scaled_column = column * inverse_pivot
        eliminated = triangle - column[:, rows] * scaled_column[:, columns]
        candidates = [eliminated, torch.where(swept_flags[k], scaled_column, column), -inverse_pivot]
        triangle = torch.cat(candidates, 1)[:, _get_sweep_sources(layout, k)]

    # The swept block is now minus its inverse, and the other columns hold the coefficients of the aliases.
    is_swept = torch.cat(swept_flags, 1)
    alias_coefficients = torch.where(is_swept[:, None], 0, triangle[:, indices].abs()).amax(2)
    is_identifiable = (
        is_swept
        & (triangle[:, indices.diagonal()] > -1 / _MIN_PIVOT[dtype])
        & (alias_coefficients < _MAX_ALIAS_COEFFICIENT[dtype])
    )
    inverse = -triangle * inverse_norms[:, rows] * inverse_norms[:, columns]
    return InverseHessian(inverse, is_identifiable | (widths == 0))


def _get_sweep_sources(layout: Layout, k: int) -> Tensor:
    """Returns the indices that take row `k` of a triangle from the P + 1 columns that follow the triangle."""
    size = len(layout.triangle_rows)
    sources = torch.arange(size, device="cpu")
    sources[layout.hessian_indices[k]] = size + torch.arange(layout.parameter_count, device="cpu")
    sources[layout.hessian_indices[k, k]] = size + layout.parameter_count
    return sources
